// One tree of tasks: its timeline, its changes, its spend, and the session that is selected in it.

import * as api from "./api.js";
import { changesPanel, loadChanges } from "./changes.js";
import { age, badge, count, duration, empty, gist, h, panel } from "./dom.js";
import { sessionPanel } from "./session.js";
import { cost, estimateNote, gauges, tokens } from "./spend.js";
import { followEnd } from "./transcript.js";

/** @typedef {import("./main.js").Page} Page */

const DEEPEST_INDENT = 8;

/** What came of the latest cancel, if that needs saying. */
let remark = { root: "", text: "", lastsWhileIdle: false };
/** The row that was last brought into view. */
let revealed = "";

/** @param {string} id of any task in the tree @returns {Promise<import("./main.js").Screen>} */
export async function taskView(id) {
  const [tree, transcript, events] = await Promise.all([api.tree(id), api.transcript(id), api.events(id)]);
  const { root, rows, task } = tree;
  const [costs, changes] = await Promise.all([api.cost(root), loadChanges(tree)]);
  const warnings = new Set(rows.flatMap((row) => row.warnings ?? []));
  return {
    key: `task ${root}`,
    render: (page) => [
      rows.length > 0 && heading(tree, page),
      remarkOn(root, page.overview),
      [...warnings].map((text) => h("p.notice", { key: text, "data-state": "waiting" }, text)),
      requests(root, page.overview),
      timeline(tree, page.overview),
      changes && changesPanel(tree, changes, page),
      h("div.columns", { key: "details" },
        sessionPanel(rows.find((row) => row.task === task), transcript, events, page),
        h("div.stack.side", null,
          panel("Spend", `${cost(costs.total)} · ${tokens(costs.total)}`,
            costs.limits.length ? gauges(costs.limits) : empty("No limit applies."), estimateNote(costs.total)))),
    ],
    drawn() {
      followEnd();
      const row = document.querySelector(".timeline [aria-current]");
      if (revealed !== task && row instanceof HTMLElement && row.parentElement) {
        const list = row.parentElement;
        const offset = row.offsetTop - list.scrollTop;
        if (offset < 0 || offset > list.clientHeight - row.offsetHeight) list.scrollTop = row.offsetTop - list.clientHeight / 2;
      }
      revealed = task;
    },
  };
}

/** @param {string} root @param {api.Overview} overview */
function remarkOn(root, { running }) {
  if (running && remark.lastsWhileIdle) remark.text = "";
  return remark.root === root && remark.text && h("p.notice", { key: "remark", role: "alert", "data-state": "waiting" }, remark.text);
}

/** A root that has ended may have left notes at work. @param {api.Tree} tree @param {Page} page */
function heading({ root, rows }, page) {
  const { now, simulation } = page.overview;
  const [top] = rows;
  const isAtWork = rows.some((row) => row.ended === null);
  const standing = isAtWork && top.ended !== null ? badge("running", `${top.state}, still at work`) : badge(top.state);
  return h("div.heading.task", { key: "heading" },
    h("div", null,
      h("h1", null, gist(top.preview)),
      h("p", null, standing, ` ${top.from} → ${top.to} · sent `, age(top.opened, now, " ago"), " · ", h("code", null, root)),
      top.error && top.state !== "cancelled" && h("p", null, h("span.problem", null, top.error.message.split("\n")[0]))),
    !simulation && isAtWork && cancelControls(root, page));
}

/** @param {string} root @param {Page} page */
function cancelControls(root, page) {
  const dialog = () => /** @type {HTMLDialogElement | null} */ (document.getElementById("cancel"));
  async function cancel() {
    dialog()?.close();
    remark = await api.cancel(root).then(
      ({ running }) => ({ root, text: running ? "" : "The cancel is recorded. Nothing is running.", lastsWhileIdle: true }),
      (error) => ({ root, text: api.messageOf(error), lastsWhileIdle: false }));
    await page.refresh();
  }
  return [
    h("button.danger", { disabled: page.isGone, onclick: () => dialog()?.showModal() }, "Cancel task"),
    h("dialog", { id: "cancel", "aria-labelledby": "cancel-title" },
      h("h2", { id: "cancel-title" }, "Cancel this task?"),
      h("p", null, "It ends for good, with all that it delegated. What it has already done is not undone."),
      h("div.controls", null,
        h("button", { onclick: () => dialog()?.close() }, "Keep it"),
        h("button.danger", { onclick: cancel }, "Yes, cancel it"))),
  ];
}

/** @param {string} root @param {api.Overview} overview */
function requests(root, { approvals }) {
  const [first, ...more] = approvals.filter((it) => it.root === root);
  return first && h("p.notice", { key: "requests", "data-state": "waiting" },
    h("strong", null, first.chain.at(-1)), ` ${first.wish}${first.kind === "question" ? " you a question" : ""}`,
    more.length > 0 && `, and ${more.length} more waiting`, ". ", h("a", { href: "#/inbox" }, "Review in the inbox"));
}

/** The arrow keys move between rows, so that a large tree is one tab stop. @param {KeyboardEvent & {target: Element}} event */
function onkeydown(event) {
  const next = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[event.key];
  if (!(next instanceof HTMLElement)) return;
  event.preventDefault();
  next.focus();
}

/** @param {api.Tree} tree @param {api.Overview} overview */
function timeline({ rows, task, omitted }, { now, approvals }) {
  if (!rows.length) return null;
  const start = Math.min(...rows.map((row) => row.opened));
  const span = Math.max(1, ...rows.map((row) => (row.ended ?? now) - start));
  const asking = new Set(approvals.filter((it) => it.kind !== "notice").map((it) => it.task));
  const tabStop = rows.find((row) => row.task === task) ?? rows[0];
  /** @type {Map<string | null, number>} */
  const depths = new Map();
  /** @type {Map<string, number>} */
  const tally = new Map();
  const lines = rows.map((row) => {
    const [depth, took] = [(depths.get(row.parent) ?? -1) + 1, (row.ended ?? now) - row.opened];
    const [state, words] = asking.has(row.task) ? ["waiting", "needs you"] : [row.state, row.state];
    depths.set(row.task, depth);
    tally.set(state, (tally.get(state) ?? 0) + 1);
    return h("a.row", {
      key: row.task, href: `#/task/${row.task}`, "aria-current": row.task === task, "data-state": state, tabindex: row === tabStop ? 0 : -1,
    },
    h("span.clip.who", { "--depth": Math.min(depth, DEEPEST_INDENT) }, h("strong", null, row.to), row.note && " (note)", " ", gist(row.preview)),
    h("span.lane", null, h("span", { "--from": ((row.opened - start) / span).toFixed(3), "--share": (took / span).toFixed(3) })),
    h("span.word", null, words),
    h("span.figure", null, duration(took)));
  });
  return panel("Timeline", [...tally].map(([state, many]) => `${many} ${state === "waiting" ? "waiting for you" : state}`).join(", "),
    h("div.row.axis", { key: "axis", "aria-hidden": "true" },
      h("span"), h("span.ticks", null, ["0", duration(span / 2), duration(span)].map((tick) => h("span", null, tick)))),
    h("div.timeline", { onkeydown }, lines),
    omitted > 0 && h("p.footnote", null, `${count(omitted, "more task")} not shown. `, h("code", null, "rhizo trace"), " lists all."));
}
