// The graph of agents and delegations. It is laid out as a tree from whoever sends first. Crowds are packed into one
// frame with one edge, so that 200 agents take little more room than ten.

import { code, count, empty, h, panel } from "./dom.js";

/**
 * @typedef {import("./api.js").Overview} Overview
 * @typedef {{name: string, children: Branch[]}} Branch
 * @typedef {{names: string[], isPack: boolean, x: number, y: number, width: number, height: number, parent?: Box}} Box
 * @typedef {{state: string, words: string, description: string}} Status
 */

const OPERATOR = "operator";
const NODE = { width: 136, height: 44 };
const GAP = { x: 44, y: 10, indent: 28 };
const PACK = { padding: 10, caption: 26, least: 200 };
const CHIP = { width: 116, height: 28 };
const DOT = { width: 16, height: 16 };
/** Beyond these: the leaves of one sender are packed, then all below it, and packs show dots for names. */
const MOST = { leaves: 5, branches: 12, depth: 5, named: 40 };
const LEGEND = [["running", "at work"], ["waiting", "needs you"], ["queued", "idle"]];

let selected = "";

/** The agent that the person picked, if any. */
export const selectedAgent = () => selected;

/** Each name hangs under the nearest that sends to it. @param {Overview} overview */
function forest({ agents, edges }) {
  const byName = new Intl.Collator("en", { numeric: true }).compare;
  /** @type {Map<string, string[]>} */
  const targets = new Map();
  for (const { from, to } of edges) targets.set(from, [...(targets.get(from) ?? []), to]);
  const received = new Set(edges.map((edge) => edge.to));
  const rank = (/** @type {string} */ name) => (name === OPERATOR ? 0 : received.has(name) ? 2 : 1);
  const placed = new Set();
  /** @type {Branch[]} */
  const roots = [];
  for (const name of [...targets.keys()].sort((a, b) => rank(a) - rank(b) || byName(a, b))) {
    if (placed.has(name)) continue;
    placed.add(name);
    /** @type {Branch[]} */
    const queue = [{ name, children: [] }];
    roots.push(queue[0]);
    for (const branch of queue) {
      const fresh = [...new Set(targets.get(branch.name))].filter((to) => !placed.has(to)).sort(byName);
      fresh.forEach((to) => placed.add(to));
      branch.children = fresh.map((to) => ({ name: to, children: [] }));
      queue.push(...branch.children);
    }
  }
  const apart = agents.map((agent) => agent.name).filter((name) => !placed.has(name)).sort(byName);
  return { roots, apart, size: placed.size + apart.length };
}

/** @param {Branch} branch @returns {string[]} */
const namesIn = (branch) => [branch.name, ...branch.children.flatMap(namesIn)];

/** @param {number} width @param {typeof CHIP} cell */
const cellsInARow = (width, cell) => Math.max(1, Math.floor((width - 2 * PACK.padding) / cell.width));

/**
 * In columns from left to right, or else as an indented list.
 * @param {ReturnType<typeof forest>} forest @param {number} room @param {typeof CHIP} cell @param {boolean} isList
 */
function layOut({ roots, apart }, room, cell, isList) {
  /** @type {Box[]} */
  const boxes = [];
  let bottom = 0;
  /** @param {string[]} names @param {number} x @param {Box} [parent] */
  function pack(names, x, parent) {
    const width = Math.max(PACK.least, room - x);
    const height = PACK.caption + Math.ceil(names.length / cellsInARow(width, cell)) * cell.height + PACK.padding / 2;
    const box = { names, isPack: true, x, y: bottom, width, height, parent };
    boxes.push(box);
    bottom += height + GAP.y;
    return box;
  }
  /** @param {Branch} branch @param {number} depth @param {Box} [parent] @returns {Box} */
  function place({ name, children }, depth, parent) {
    const [step, top] = [isList ? GAP.indent : NODE.width + GAP.x, bottom];
    const box = { names: [name], isPack: false, x: depth * step, y: top, ...NODE, parent };
    boxes.push(box);
    if (isList) bottom += NODE.height + GAP.y;
    const leaves = children.filter((child) => !child.children.length);
    const isThicket = depth >= MOST.depth || children.length - leaves.length > MOST.branches;
    const packed = isThicket ? children : leaves.length > MOST.leaves ? leaves : [];
    const below = children.filter((child) => !packed.includes(child)).map((child) => place(child, depth + 1, box));
    if (packed.length) below.push(pack(packed.flatMap(namesIn), box.x + step, box));
    if (!isList && below.length) box.y = (middle(below[0]) + middle(below[below.length - 1]) - NODE.height) / 2;
    bottom = Math.max(bottom, top + NODE.height + GAP.y);
    return box;
  }
  roots.forEach((root) => place(root, 0));
  if (apart.length) pack(apart, 0);
  return { boxes, isList, width: Math.max(...boxes.map((box) => box.x + box.width)), height: bottom - GAP.y };
}

/** @param {Box} box */
const middle = (box) => box.y + box.height / 2;

/** @param {Overview} overview @returns {(name: string) => Status} */
function statuses({ agents, approvals, edges, sessions }) {
  const known = new Map(agents.map((agent) => [agent.name, agent]));
  const asking = new Set(approvals.filter((approval) => approval.kind !== "notice").map((approval) => approval.chain.at(-1)));
  return (name) => {
    const [agent, received] = [known.get(name), edges.filter((edge) => edge.to === name)];
    const total = (/** @type {"open" | "tasks"} */ field) => received.reduce((sum, edge) => sum + edge[field], 0);
    // An agent of another node has no sessions here, only what was sent to it.
    const open = Math.max(agent?.open ?? 0, total("open"));
    const description = [agent?.description, agent?.template && `A copy of ${agent.template}`].filter(Boolean).join(". ");
    if (name === OPERATOR) return { state: "operator", words: "you", description };
    if (asking.has(name)) return { state: "waiting", words: "needs you", description };
    const own = sessions.filter((it) => it.agent === name);
    if (own.length && own.every((it) => ["resume", "rollback"].includes(it.waits_for))) return { state: "queued", words: "paused", description };
    if (open) return { state: "running", words: `${open} open`, description };
    return { state: "queued", words: total("tasks") ? `idle · ${total("tasks")} ended` : "idle", description };
  };
}

/** @param {Box} from @param {Box} to @param {boolean} isList */
function route(from, to, isList) {
  const [x, y, endY] = [from.x + from.width, middle(from), middle(to)];
  if (isList && to.parent === from) return `M${from.x + 12} ${from.y + from.height}V${to.y + 16}q0 6 6 6H${to.x - 1}`;
  if (to.x > x) return `M${x} ${y}C${x + GAP.x / 2} ${y} ${to.x - GAP.x / 2} ${endY} ${to.x - 8} ${endY}h7`;
  // Back or sideways: round the right-hand side.
  const endX = to.x + to.width;
  const bend = Math.max(x, endX) + GAP.x * 0.7;
  return `M${x} ${y + 8}C${bend} ${y + 8} ${bend} ${endY - 8} ${endX + 1} ${endY - 8}`;
}

/** One line for all that goes from one box to another. @param {Overview} overview @param {ReturnType<typeof layOut>} layout */
function lines({ edges }, { boxes, isList }) {
  const boxOf = new Map(boxes.flatMap((box) => box.names.map((name) => [name, box])));
  /** @type {Map<string, {from: Box, to: Box, tasks: number, open: number, isSelected: boolean}>} */
  const merged = new Map();
  for (const edge of edges) {
    const [from, to] = [boxOf.get(edge.from), boxOf.get(edge.to)];
    if (!from || !to || from === to) continue;
    const key = `${from.names[0]} ${to.names[0]}`;
    const line = merged.get(key) ?? { from, to, tasks: 0, open: 0, isSelected: false };
    line.tasks += edge.tasks;
    line.open += edge.open;
    line.isSelected ||= edge.from === selected || edge.to === selected;
    merged.set(key, line);
  }
  const isTangled = merged.size > 2 * boxes.length;
  return [...merged]
    .filter(([, line]) => !isTangled || line.to.parent === line.from || line.isSelected)
    .sort(([, a], [, b]) => Math.sign(a.open) - Math.sign(b.open))
    .map(([key, { from, to, tasks, open, isSelected }]) =>
      h("path.edge", { key, d: route(from, to, isList), "marker-end": "url(#arrow)", class: `${open ? "open" : ""} ${isSelected ? "selected" : ""}` },
        h("title", null, `${count(tasks, "task")}, ${open} open`)));
}

/** Cuts out the middle, since names in a crowd differ at their ends. @param {string} name @param {number} most */
const shorten = (name, most) => (name.length > most ? `${name.slice(0, most - 6)}…${name.slice(-5)}` : name);

/** @param {Box} box @param {typeof CHIP} cell @param {(name: string) => Status} statusOf @param {(name: string) => void} select */
function drawBox({ names, isPack, x, y, width, height, parent }, cell, statusOf, select) {
  /** @param {string} name @param {number} left @param {number} top @param {import("./dom.js").Children} shapes */
  const agent = (name, left, top, ...shapes) =>
    h("g.agent", {
      key: name, id: `agent-${name}`, role: "option", "aria-selected": String(name === selected),
      "data-state": statusOf(name).state, transform: `translate(${left} ${top})`, onclick: () => select(name === selected ? "" : name),
    }, h("title", null, `${name}: ${statusOf(name).words}`), shapes);
  if (!isPack) {
    return agent(names[0], x, y,
      h("rect", { width, height, rx: 8 }),
      h("circle", { cx: 14, cy: 15, r: 4 }),
      h("text.name", { x: 25, y: 19 }, shorten(names[0], 14)),
      h("text.note", { x: 25, y: 35 }, statusOf(names[0]).words));
  }
  const across = cellsInARow(width, cell);
  const member = (/** @type {string} */ name, /** @type {number} */ place) =>
    agent(name, x + PACK.padding + (place % across) * cell.width, y + PACK.caption + Math.floor(place / across) * cell.height,
      cell === DOT
        ? h("rect.dot", { width: 12, height: 12, rx: 3 })
        : [h("rect", { width: cell.width - 5, height: cell.height - 5, rx: 6 }), h("text", { x: 8, y: 16 }, shorten(name, 14))]);
  const busy = names.filter((name) => statusOf(name).state !== "queued").length;
  const caption = `${count(names.length, "agent")}${parent ? "" : " with no recent task"}${busy ? ` · ${busy} busy` : ""}`;
  return h("g", { key: `under ${parent?.names[0]}`, role: "group" },
    h("rect.pack", { x, y, width, height, rx: 8 }),
    h("text.note", { x: x + PACK.padding, y: y + 17 }, caption),
    names.map(member));
}

/** @param {import("./main.js").Page} page */
export function graph({ overview, draw }) {
  const all = forest(overview);
  if (!all.size) return panel("Agents", null, empty("There is no agent yet. ", code("rhizo init"), " writes a fleet."));
  const measured = document.getElementById("graph")?.clientWidth;
  if (measured === undefined) requestAnimationFrame(draw);
  const [room, cell] = [(measured ?? 760) - 4, all.size > MOST.named ? DOT : CHIP];
  const columns = layOut(all, room, cell, false);
  const layout = columns.width > room ? layOut(all, room, cell, true) : columns;
  const [names, statusOf] = [layout.boxes.flatMap((box) => box.names), statuses(overview)];
  if (!names.includes(selected)) selected = "";
  function select(/** @type {string} */ name) {
    selected = name;
    draw();
    document.getElementById(`agent-${name}`)?.scrollIntoView({ block: "nearest" });
  }
  /** The whole graph is one tab stop. @param {KeyboardEvent} event */
  function onkeydown(event) {
    const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
    if (!step && event.key !== "Escape") return;
    event.preventDefault();
    select(step ? names[(names.indexOf(selected) + step + names.length) % names.length] : "");
  }
  const [width, status] = [Math.max(room, layout.width) + 4, selected && statusOf(selected)];
  const left = 2 + (layout.isList ? 0 : Math.floor((room - layout.width) / 2));
  return panel("Agents", LEGEND.map(([state, words]) => h("span.standing", { "data-state": state }, words)),
    h("div.graph", null,
      h("div", { id: "graph" },
        h("svg", {
          width, height: layout.height + 4, viewBox: `${-left} -2 ${width} ${layout.height + 4}`, tabindex: 0, onkeydown,
          role: "listbox", "aria-label": "Agents and delegations", "aria-activedescendant": selected ? `agent-${selected}` : null,
        },
        h("marker", { id: "arrow", markerUnits: "userSpaceOnUse", markerWidth: 7, markerHeight: 8, refX: 6, refY: 4, orient: "auto" },
          h("path", { d: "M0 0 7 4 0 8z" })),
        h("g", { key: "edges", "aria-hidden": "true" }, lines(overview, layout)),
        layout.boxes.map((box) => drawBox(box, cell, statusOf, select))))),
    h("p.footnote.clip", null, status
      ? [h("strong", null, selected), ` · ${[status.words, status.description].filter(Boolean).join(" · ")}`]
      : "Select an agent to see its sessions."));
}
