// Root tasks of a period: filtered by how they stand, and searched.

import * as api from "./api.js";
import { age, badge, code, duration, empty, gist, h, number, panel, table } from "./dom.js";
import { draft, kept, setDraft } from "./drafts.js";
import { cost } from "./spend.js";

/** @typedef {import("./main.js").Page} Page */

const PAGE = 50;
const HOUR_MS = 3_600_000;
const STATES = /** @type {const} */ (["open", "completed", "failed", "cancelled"]);

/** Each period, by its name, with when it begins. @type {Record<string, (now: number) => number | undefined>} */
const PERIODS = {
  "Last hour": (now) => now - HOUR_MS,
  "Last 12 hours": (now) => now - 12 * HOUR_MS,
  "Today": (now) => new Date(now).setHours(0, 0, 0, 0),
  "Last 24 hours": (now) => now - 24 * HOUR_MS,
  "Last 7 days": (now) => now - 7 * 24 * HOUR_MS,
  "All time": () => undefined,
};

/** How many pages of each list were asked for. @type {Map<string, number>} */
const pages = new Map();

/** @param {api.Overview} overview */
export const periodName = ({ simulation }) => (simulation ? "All time" : draft("period") || "Last 24 hours");

/** @param {api.Overview} overview */
export const periodStart = (overview) => PERIODS[periodName(overview)]?.(overview.now);

/** @param {Page} page */
export function periodPicker({ overview, refresh }) {
  /** @param {{target: HTMLSelectElement}} event */
  function onchange({ target }) {
    setDraft("period", target.value);
    refresh();
  }
  const option = (/** @type {string} */ name) => h("option", { value: name, selected: name === periodName(overview) }, name);
  return !overview.simulation && h("label.picker", null, "Period", h("select", { onchange }, Object.keys(PERIODS).map(option)));
}

/** @param {api.Task[]} tasks @param {api.Overview} overview */
export function taskTable(tasks, { approvals, now }) {
  /** @param {api.Task} task */
  function standing(task) {
    if (approvals.some(({ root, kind }) => root === task.task && kind !== "notice")) return badge("waiting", "needs you");
    return task.at_work ? badge("running", "at work") : badge(task.state);
  }
  const row = (/** @type {api.Task} */ it) =>
    h("tr", { key: it.task },
      h("td", null, standing(it)),
      h("td", null,
        h("a.clip", { href: `#/task/${it.task}` }, gist(it.preview)),
        it.error && it.state !== "cancelled" && h("small.clip.problem", null, it.error.message)),
      h("td.clip.wide", null, it.to),
      h("td.figure.wide", null, age(it.opened, now, " ago")),
      h("td.figure.wide", null, duration((it.ended ?? now) - it.opened)),
      h("td.figure", null, cost(it.usage)));
  return table("tasks", ["State.state", "Input", "To.name.wide", "Sent.figure.wide", "Took.figure.wide", "Cost.figure"], tasks.map(row));
}

/** @param {api.Overview} overview */
export function noTasks({ simulation, last_event, edges }) {
  if (simulation) return empty("No task reached this node.");
  return last_event && edges.length ? empty("No task in this period.") : empty("No task yet. Send one from the overview, or with ", code("rhizo run"), ".");
}

/** @param {{state: string, since: number | undefined, search: string}} filter @param {number} wanted how many pages */
async function loadPages(filter, wanted) {
  /** @type {api.Task[]} */
  const tasks = [];
  while (tasks.length < wanted * PAGE) {
    const limit = Math.min(10 * PAGE, wanted * PAGE - tasks.length);
    const more = await api.tasks({ ...filter, limit, before: tasks.at(-1)?.task });
    tasks.push(...more);
    if (more.length < limit) break;
  }
  return tasks;
}

/** @param {string} state empty for all @param {api.Overview} overview @returns {Promise<import("./main.js").Screen>} */
export async function tasksView(state, overview) {
  const since = periodStart(overview);
  const search = draft("search").trim();
  const wanted = pages.get(state) ?? 1;
  const [tasks, totals] = await Promise.all([loadPages({ state, since, search }, wanted), api.totals(since)]);
  /** @param {string} name @param {number} many */
  const choice = (name, many) =>
    h("a", { href: `#/tasks/${name}`, "aria-current": name === state && "true" }, `${name || "all"} ${number(many)}`);
  /** @param {Page} page */
  function showMore(page) {
    pages.set(state, wanted + 1);
    page.refresh();
  }
  const nothing = search || state ? empty(`No task matches. The period is: ${periodName(overview).toLowerCase()}.`) : noTasks(overview);
  return {
    key: `tasks ${state}`,
    render: (page) => [
      h("div.heading", null, h("h1", null, "Tasks"), periodPicker(page)),
      h("div.controls.filters", null,
        h("div.choices", { role: "group", "aria-label": "State" },
          choice("", STATES.reduce((sum, name) => sum + totals[name], 0)), STATES.map((name) => choice(name, totals[name]))),
        h("input", { type: "search", "aria-label": "Search", placeholder: "Search inputs, results, errors and keys", ...kept("search", page.refresh) })),
      panel("Tasks", search && `${tasks.length} found`,
        tasks.length ? taskTable(tasks, page.overview) : nothing,
        tasks.length >= wanted * PAGE && h("p.footnote", null, h("button.plain", { onclick: () => showMore(page) }, "Show more"))),
    ],
  };
}
