// The work of a task's worktrees: its files, their diff, and landing it.

import * as api from "./api.js";
import { badge, block, code, count, h, panel } from "./dom.js";
import { draft, kept, keptCheckbox } from "./drafts.js";

/**
 * @typedef {import("./main.js").Page} Page
 * @typedef {import("./dom.js").Child} Child
 * @typedef {{path: string, branch: string, lines: string[]}} FileDiff
 */

/** git is asked again after so long, or once the tree has changed. */
const FRESH_MS = 10_000;
/** Files are unfolded at first up to so many lines in all. */
const MOST_OPEN_LINES = 600;

/** @type {{stamp: string, at: number, changes: api.Changes | Error, files: FileDiff[]} | undefined} */
let latest;
/** `reviewed` is the fingerprint of what was on the page when the dialog opened. */
const merging = { root: "", reviewed: "", isBusy: false, verdict: /** @type {Child} */ (null) };
/** The files that a person has unfolded or folded. @type {Map<string, boolean>} */
const unfolded = new Map();

/** @param {api.Tree} tree @returns {Promise<typeof latest>} nothing for a tree without a worktree */
export async function loadChanges({ root, rows }) {
  if (!rows.some((row) => row.branch)) return undefined;
  const stamp = `${root} ${rows.map((row) => row.state)}`;
  if (latest?.stamp !== stamp || performance.now() - latest.at > FRESH_MS) {
    const changes = await api.changes(root).catch((/** @type {Error} */ error) => error);
    latest = { stamp, at: performance.now(), changes, files: changes instanceof Error ? [] : filesOf(changes.diff) };
  }
  return latest;
}

/** git writes a name that is not plain ASCII in quotes, with its bytes in octal. @param {string} name */
function unquote(name) {
  if (!name.startsWith('"')) return name.replace(/\t$/, "");
  const bytes = name.slice(1, -1).replace(/\\([0-7]{3}|["\\])/g, (_, it) => (it.length === 3 ? String.fromCharCode(parseInt(it, 8)) : it));
  return new TextDecoder().decode(Uint8Array.from(bytes, (byte) => byte.charCodeAt(0)));
}

/** @param {string} patch @returns {FileDiff[]} */
function filesOf(patch) {
  /** @type {FileDiff[]} */
  const files = [];
  let branch = "";
  let part = "head";
  for (const line of patch.replace(/\n$/, "").split("\n")) {
    const file = files[files.length - 1];
    if (line.startsWith("# ")) branch = line.slice(2);
    else if (line.startsWith("diff --git ")) {
      // The two names are the same, unless a line below says that the file was renamed.
      const names = line.slice("diff --git ".length);
      files.push({ path: unquote(names.slice(Math.ceil(names.length / 2))).slice(2), branch, lines: [] });
      part = "head";
    } else if (!file || part === "binary") continue;
    else if (part === "hunks" || line.startsWith("@@")) {
      part = "hunks";
      file.lines.push(line);
    } else if (line === "GIT binary patch") {
      part = "binary";
      file.lines.push("a binary file");
    } else if (line.startsWith("rename to ")) file.path = unquote(line.slice("rename to ".length));
    else if (!/^(index|similarity|---|\+\+\+) |^new file mode 100644/.test(line)) file.lines.push(line);
  }
  return files;
}

/** @param {string[]} lines of a unified diff */
export function diffBlock(lines) {
  const kinds = /** @type {Record<string, string>} */ ({ "+": "ins", "-": "del", "@": "span.hunk" });
  return h("pre.diff", null, lines.map((line) => h(kinds[line[0]] ?? "span", null, line.replace(/\r$/, "") || " ")));
}

/** The risky files come first, and are never folded at first. @param {FileDiff[]} files @param {api.Changes} changes @param {Page} page */
function fileList(files, { runs_later, branches }, page) {
  const isRisky = (/** @type {FileDiff} */ file) => runs_later.includes(file.path);
  let shown = 0;
  return [...files].sort((a, b) => Number(isRisky(b)) - Number(isRisky(a))).map((file) => {
    const key = `${file.branch || branches[0]?.name} ${file.path}`;
    shown += file.lines.length;
    const isOpen = unfolded.get(key) ?? (isRisky(file) || shown <= MOST_OPEN_LINES);
    /** @param {{target: HTMLDetailsElement}} event */
    function ontoggle({ target }) {
      if (target.open === isOpen) return;
      unfolded.set(key, target.open);
      page.draw();
    }
    const counted = (/** @type {string} */ sign) => `${sign}${file.lines.filter((line) => line[0] === sign).length}`;
    return h("details.fold", { key, open: isOpen, ontoggle },
      h("summary", null, h("code.clip", null, file.path), h("span.clip", null, `${counted("+")} ${counted("-")} ${file.branch}`),
        isRisky(file) && badge("waiting", "runs unasked")),
      isOpen && diffBlock(file.lines));
  });
}

/** @param {api.Merged} merged @returns {Child} */
function verdictOf({ outcome, commit, conflicts, check }) {
  const untouched = "Nothing was merged, and your tree is as it was.";
  if (outcome === "merged") return h("p.notice", { "data-state": "completed" }, "Merged. HEAD is now ", code(commit?.slice(0, 10) ?? ""), ".");
  if (outcome === "unchanged") return h("p.notice", { "data-state": "completed" }, "There was nothing to merge.");
  if (outcome === "conflict") {
    return h("p.notice", { "data-state": "failed" }, `It conflicts in ${conflicts?.join(", ")}. ${untouched} A follow-up can have the agents settle that.`);
  }
  const said = ["stdout", "stdout_tail", "stderr", "stderr_tail"].map((name) => check?.[name] ?? "").join("");
  return h("div.notice", { "data-state": "failed" }, `The check ended with code ${check?.exit_code}. ${untouched}`, said && block(said));
}

/** @param {string} root @param {api.Changes} changes @param {boolean} isAtWork @param {Page} page */
function mergeControls(root, changes, isAtWork, page) {
  const dialog = () => /** @type {HTMLDialogElement} */ (document.getElementById("merge"));
  function open() {
    merging.reviewed = changes.fingerprint;
    dialog().showModal();
  }
  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    dialog().close();
    Object.assign(merging, { root, isBusy: true, verdict: h("p.notice", { "data-state": "running" }, "Merging…") });
    page.draw();
    const options = { fingerprint: merging.reviewed, squash: draft("squash") !== "", check: draft("check").trim() || undefined };
    const refused = (/** @type {unknown} */ error) => h("p.notice", { "data-state": "failed" }, api.messageOf(error));
    merging.verdict = await api.merge(root, options).then(verdictOf, refused);
    merging.isBusy = false;
    latest = undefined;
    await page.refresh();
  }
  const risks = changes.runs_later;
  return [
    h("button.primary", { disabled: page.isGone || merging.isBusy || isAtWork, title: isAtWork && "The task is still at work", onclick: open }, "Merge"),
    h("dialog", { id: "merge", "aria-labelledby": "merge-title" },
      h("form.stack", { onsubmit },
        h("h2", { id: "merge-title" }, "Merge this work into your branch?"),
        risks.length > 0 && h("p.notice", { "data-state": "waiting" }, `It changes what runs unasked: ${risks.join(", ")}.`),
        h("input", { "aria-label": "Check", placeholder: "A command that must pass first, such as npm test", ...kept("check") }),
        h("label", null, h("input", keptCheckbox("squash")), "As one commit"),
        h("div.controls", null,
          h("button", { type: "button", onclick: () => dialog().close() }, "Not now"),
          h("button.primary", null, "Yes, merge it")))),
  ];
}

/** @param {api.Tree} tree @param {NonNullable<typeof latest>} loaded @param {Page} page */
export function changesPanel({ root, rows }, { changes, files }, page) {
  if (changes instanceof Error) return panel("Changes", null, h("p.empty.problem", null, changes.message));
  const remarks = changes.branches.flatMap(({ name, obstacle, doubt }) => [obstacle, doubt].filter(Boolean).map((text) => `${name}: ${text}`));
  const names = changes.branches.filter((branch) => !branch.discarded).map((branch) => branch.name);
  const isAtWork = rows.some((row) => row.ended === null);
  return panel("Changes",
    files.length > 0 && [h("span.clip", null, `${count(files.length, "file")} on ${names.join(", ")}`), mergeControls(root, changes, isAtWork, page)],
    h("div.changes", null,
      merging.root === root && h("div", { role: "status" }, merging.verdict),
      [...changes.warnings, ...remarks].map((text) => h("p.notice", { key: text, "data-state": "waiting" }, text)),
      files.length ? fileList(files, changes, page) : h("p.muted", null, isAtWork ? "Nothing is changed yet." : "No change is left to land."),
      changes.truncated && h("p.notice", { "data-state": "waiting" }, "This is only the first 2 MiB. ", code(`rhizo diff ${root.slice(0, 16)}`), " prints all.")));
}
