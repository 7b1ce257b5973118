// How values get onto the page. Views describe it, and `patch` changes only what differs, so that scrolling, focus,
// selections, open <details> and typed text outlive a redraw. A string can only ever become a text node.

/**
 * @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Props
 *   Attributes, but for `key` (identity among siblings), `onevent` (a handler) and `--name` (a CSS variable).
 * @typedef {{tag: string, props: Props, children: (View | string)[]}} View
 * @typedef {View | string | false | null | undefined | Children} Child
 * @typedef {Child[]} Children
 */

const SVG = "http://www.w3.org/2000/svg";

/** The first group is what may stay: line ends, tabs, and the joiners inside an emoji. */
const UNSEEN =
  /(\r?\n|\t|\p{Extended_Pictographic}\ufe0f?(?:\u200d\p{Extended_Pictographic}\ufe0f?)*)|[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{DI}]/gu;

/** Shows control, bidi and zero-width characters as escapes. @param {string} text */
const visible = (text) => text.replace(UNSEEN, (found, kept) => kept ?? `\\u{${found.codePointAt(0)?.toString(16)}}`);

/** @param {Child} child @returns {(View | string)[]} */
const flatten = (child) => (Array.isArray(child) ? child.flatMap(flatten) : child ? [child] : []);

/** @param {string} name such as `p.muted.small` @param {Props | null} [props] @param {Children} children @returns {View} */
export function h(name, props, ...children) {
  const [tag, ...classes] = name.split(".");
  const all = [...classes, props?.class].filter(Boolean).join(" ");
  return { tag, props: { ...props, class: all || null }, children: flatten(children) };
}

/** What each node was last made to show. @type {WeakMap<Node, {key: string, view: View | string}>} */
const shown = new WeakMap();

/** @param {Element} parent @param {Child} content */
export function patch(parent, content) {
  /** @type {Map<string, number>} */
  const seen = new Map();
  const wanted = new Map(
    flatten(content).map((view) => {
      const kind = typeof view === "string" ? "#text" : `${view.tag} ${view.props.key ?? ""}`;
      seen.set(kind, (seen.get(kind) ?? 0) + 1);
      return [`${kind} ${seen.get(kind)}`, view];
    }),
  );
  // Removing first means that what stays need not move, which would cost it its focus.
  /** @type {Map<string, Node>} */
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const key = shown.get(node)?.key;
    if (key && wanted.has(key)) kept.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, view] of wanted) {
    const node = kept.get(key) ?? create(parent, view);
    update(node, shown.get(node)?.view, view);
    shown.set(node, { key, view });
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @param {Element} parent @param {View | string} view */
function create(parent, view) {
  if (typeof view === "string") return document.createTextNode("");
  const isSvg = view.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, view.tag) : document.createElement(view.tag);
}

/** @param {Node} node @param {View | string | undefined} old @param {View | string} view */
function update(node, old, view) {
  if (typeof view === "string") {
    if (view !== old) node.nodeValue = visible(view);
    return;
  }
  const element = /** @type {HTMLElement} */ (node);
  const before = typeof old === "object" ? old.props : {};
  for (const name of Object.keys({ ...before, ...view.props })) {
    const value = view.props[name];
    const isTyped = (name === "value" && view.tag !== "option") || name === "checked";
    if (isTyped && Reflect.get(element, name) !== value) Reflect.set(element, name, value);
    if (isTyped || name === "key" || value === before[name]) continue;
    if (name.startsWith("on")) Reflect.set(element, name, typeof value === "function" ? value : null);
    else if (name.startsWith("--")) element.style.setProperty(name, String(value ?? ""));
    else if (value === false || value === null || value === undefined) element.removeAttribute(name);
    else element.setAttribute(name, visible(String(value)));
  }
  patch(element, view.children);
}

/** @param {number} value */
export const number = (value) => value.toLocaleString("en-US");

/** @param {number} many @param {string} noun */
export const count = (many, noun) => `${number(many)} ${noun}${many === 1 ? "" : "s"}`;

/** @param {number} ms */
export function duration(ms) {
  const seconds = Math.floor(Math.max(0, ms) / 1000);
  if (ms < 1000) return `${Math.max(0, Math.round(ms))}ms`;
  if (seconds < 10) return `${(ms / 1000).toFixed(1)}s`;
  if (seconds < 120) return `${seconds}s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)}m`;
  if (seconds < 172_800) return `${Math.floor(seconds / 3600)}h ${Math.floor((seconds % 3600) / 60)}m`;
  return `${Math.floor(seconds / 86_400)}d`;
}

/** In whole seconds at the least, so that it does not flicker. @param {number} at @param {number} now */
export const since = (at, now) => (now - at < 10_000 ? `${Math.floor(Math.max(0, now - at) / 1000)}s` : duration(now - at));

/** The time since `at`, with the date as its tooltip. @param {number} at @param {number} now */
export const age = (at, now, suffix = "") =>
  h("time", { title: new Date(at).toLocaleString() }, since(at, now) + suffix);

/** A preview is the start of some JSON. Of a string, this is its words. @param {string} preview */
export function gist(preview) {
  if (!preview.startsWith('"')) return preview || "(no input)";
  const words = preview.slice(1).replace(/\\(["\\nrt])|"$/g, (_, letter = "") => (/[nrt]/.test(letter) ? " " : letter));
  return words.trim() || "(no input)";
}

/** @param {string} state */
export const badge = (state, label = state) => h("span.badge", { "data-state": state }, label);

/** @param {Children} words */
export const empty = (...words) => h("p.empty", { key: "empty" }, words);

/** @param {string} text */
export const code = (text) => h("code", null, text);

/** Long text scrolls inside it. @param {string} text */
export const block = (text) => h("pre", null, text);

/** @param {string} title @param {Child} aside @param {Children} content */
export const panel = (title, aside, ...content) =>
  h("section.panel", { key: title, "aria-label": title },
    h("header", null, h("h2", null, title), h("div.aside", null, aside)),
    content);

/** @param {string} kind @param {string[]} columns each a title, or `title.class` @param {Child} rows */
export function table(kind, columns, rows) {
  const heading = columns.map((it) => it.split(".")).map(([title, ...classes]) =>
    h("th", { scope: "col", class: classes.join(" ") }, title));
  return h("table", { class: kind }, h("thead", null, h("tr", null, heading)), h("tbody", null, rows));
}
