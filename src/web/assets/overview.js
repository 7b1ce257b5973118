// The first view: what was done, what it cost and what waits.

import * as api from "./api.js";
import { age, count, duration, empty, gist, h, number, panel, since, table } from "./dom.js";
import { draft, kept, keptCheckbox, setDraft, submitOnControlEnter } from "./drafts.js";
import { graph, selectedAgent } from "./graph.js";
import { waitOf } from "./session.js";
import { cost, gauges, tokens } from "./spend.js";
import { noTasks, periodName, periodPicker, periodStart, taskTable } from "./tasks.js";

/** @typedef {import("./main.js").Page} Page */

const FEW_REQUESTS = 3;
const FEW_SESSIONS = 8;
const FEW_TASKS = 12;
const MOST_NAMED_ROOTS = 100;

let showsAllSessions = false;
const sending = { isBusy: false, problem: "" };

/** @param {api.Overview} overview @returns {Promise<import("./main.js").Screen>} */
export async function overviewView(overview) {
  const start = periodStart(overview);
  const [totals, latest, open] = await Promise.all([
    api.totals(start),
    api.tasks({ since: start, limit: FEW_TASKS }),
    api.tasks({ state: "open", limit: MOST_NAMED_ROOTS }),
  ]);
  return {
    key: "overview",
    render: (page) => [
      h("div.heading", null, h("h1", null, "Overview"), periodPicker(page)),
      headlines(page.overview, totals),
      h("div.columns", null,
        h("div.stack.side.first", null, requests(page.overview), !page.overview.simulation && sendForm(page),
          schedules(page.overview), failingHooks(page.overview), statuses(page.overview), limits(page.overview)),
        h("div.stack", null, graph(page), sessions(page, open))),
      panel("Tasks", latest.length > 0 && h("a", { href: "#/tasks" }, "All tasks, and search"),
        latest.length ? taskTable(latest, page.overview) : noTasks(page.overview)),
    ],
  };
}

/** @param {api.Overview} overview @param {api.Totals} totals */
function headlines(overview, { open, completed, failed, cancelled, usage }) {
  const { approvals, agents, now } = overview;
  /** @param {string} title @param {string} value @param {string} note @param {string} route @param {string | false} [state] */
  const tile = (title, value, note, route, state) =>
    h("a.tile", { key: title, href: `#/${route}`, "data-state": state }, h("span", null, title), h("strong", null, value), h("small", null, note));
  const ofAll = `of ${count(open + completed + failed + cancelled, "task")}, ${periodName(overview).toLowerCase()}`;
  const longest = since(Math.min(...approvals.map((it) => it.asked_at)), now);
  return h("div.tiles", null,
    tile("Waits for you", number(approvals.length), approvals.length ? `the oldest for ${longest}` : "nothing to decide",
      "inbox", approvals.length > 0 && "waiting"),
    tile("Open", number(open), `on ${agents.filter((it) => it.open).length} of ${count(agents.length, "agent")}`, "tasks/open"),
    tile("Completed", number(completed), ofAll, "tasks/completed"),
    tile("Failed", number(failed), ofAll, "tasks/failed", failed > 0 && "failed"),
    tile("Cost", cost(usage), usage.cost_usd === null ? `${tokens(usage)}, some without a price` : ofAll, "spend"));
}

/** @param {api.Overview} overview */
function requests({ approvals, now }) {
  const item = (/** @type {api.Approval} */ { id, kind, chain, wish, review, asked_at }) =>
    h("li", { key: id },
      h("a", { href: "#/inbox" },
        h("span", null, h("strong", null, chain.at(-1)), ` ${wish}`),
        h(kind === "notice" ? "div.clip" : "code.clip", null, review[0]?.[1]),
        h("small", null, age(asked_at, now, " ago"))));
  const more = approvals.length - FEW_REQUESTS;
  return panel("Waits for you", approvals.length > 0 && h("a", { href: "#/inbox" }, more > 0 ? `Review all ${approvals.length}` : "Review"),
    approvals.length ? h("ul.requests", null, approvals.slice(0, FEW_REQUESTS).map(item)) : empty("Nothing waits for you."));
}

/** @param {api.Overview} overview */
function schedules({ schedules, running, now }) {
  const isRunning = running?.role === "service" || running?.role === "embedded";
  const when = (/** @type {number | null} */ next) => {
    if (next === null) return "never again";
    if (!isRunning) return "waits for the service";
    return h("time", { title: new Date(next).toLocaleString() }, `in ${duration(next - now)}`);
  };
  const item = (/** @type {api.Schedule} */ { name, timing, to, next, last_task, last_outcome }) =>
    h("li", { key: name }, h("strong.clip", null, name), h("small", null, when(next)),
      h("span", null, `${to}, ${timing}`, last_task && [" · ", h("a", { href: `#/task/${last_task}` }, `last run ${last_outcome ?? "open"}`)]));
  return schedules.length > 0 && panel("Schedules", null, h("ul.statuses", null, schedules.map(item)));
}

/** @param {api.Overview} overview */
function failingHooks({ failing_hooks }) {
  const item = (/** @type {api.FailingHook} */ { problem, waiting }) =>
    h("li", null, h("span", null, `${problem}. It has yet to take ${count(waiting, "notification")}.`));
  return failing_hooks.length > 0 && panel("Failing hooks", null, h("ul.statuses", null, failing_hooks.map(item)));
}

/** @param {api.Overview} overview */
function statuses({ extensions, now }) {
  const item = (/** @type {api.ExtensionStatus} */ { extension, text, at }) =>
    h("li", { key: extension }, h("strong.clip", null, extension), h("small", null, age(at, now, " ago")), h("span", null, text));
  return extensions.length > 0 && panel("Extensions", null, h("ul.statuses", null, extensions.map(item)));
}

/** @param {api.Overview} overview */
function limits({ limits }) {
  const nearest = [...limits].sort((a, b) => b.used / b.most - a.used / a.most).slice(0, 2);
  return limits.length > 0 && panel("Nearest limits", h("a", { href: "#/spend" }, "All spend"), gauges(nearest));
}

/** @param {Page} page */
function sendForm(page) {
  const { agents, entry } = page.overview;
  if (!agents.length) return null;
  /** @param {SubmitEvent & {target: HTMLFormElement}} event */
  async function onsubmit(event) {
    event.preventDefault();
    if (sending.isBusy) return;
    const to = String(new FormData(event.target).get("to"));
    Object.assign(sending, { isBusy: true, problem: "" });
    page.draw();
    try {
      if (draft("task is JSON")) JSON.parse(draft("task"));
      const { task } = await api.send(to, draft("task is JSON") ? draft("task") : JSON.stringify(draft("task")));
      setDraft("task", "");
      location.hash = `#/task/${task}`;
    } catch (error) {
      sending.problem = `${error instanceof SyntaxError ? "That is not JSON: " : ""}${api.messageOf(error)}`;
    }
    sending.isBusy = false;
    page.draw();
  }
  const onchange = (/** @type {{target: HTMLSelectElement}} */ { target }) => setDraft("to", target.value);
  const option = (/** @type {api.Agent} */ { name }) => h("option", { key: name, value: name, selected: name === (draft("to") || entry) }, name);
  return panel("Send a task", null,
    h("form.send", { onsubmit },
      h("textarea", { rows: 2, required: true, "aria-label": "Task", placeholder: "What should be done?", onkeydown: submitOnControlEnter, ...kept("task") }),
      h("div.controls", null,
        h("label.to", null, "To", h("select", { name: "to", onchange }, agents.map(option))),
        h("label", null, h("input", keptCheckbox("task is JSON")), "JSON"),
        h("button.primary", { disabled: page.isGone, "aria-disabled": sending.isBusy }, "Send")),
      sending.problem && h("p.problem", { role: "alert" }, sending.problem)));
}

/** @param {Page} page @param {api.Task[]} open */
function sessions({ overview, draw }, open) {
  const agent = selectedAgent();
  const needsPerson = (/** @type {api.Activity} */ it) => Number(["approval", "resume", "agent", "rollback"].includes(it.waits_for));
  const all = overview.sessions.filter((it) => !agent || it.agent === agent).sort((a, b) => needsPerson(b) - needsPerson(a));
  const roots = new Map(open.map((it) => [it.task, gist(it.preview)]));
  const row = (/** @type {api.Activity} */ it) =>
    h("tr", { key: it.task },
      h("td.clip", null, h("a", { href: `#/task/${it.task}` }, it.agent)),
      h("td.clip.wide.muted", null, roots.get(it.root) ?? it.root),
      h("td.clip", null, waitOf(it, overview)),
      h("td.figure", null, age(it.since, overview.now)));
  function onclick() {
    showsAllSessions = !showsAllSessions;
    draw();
  }
  return panel("Open sessions",
    [agent && `of ${agent}`, all.length > FEW_SESSIONS && h("button.plain", { onclick }, showsAllSessions ? "Show fewer" : `Show ${all.length}`)],
    all.length
      ? table("sessions", ["Agent.name", "Part of.wide", "Waits for", "For.figure.short"], all.slice(0, showsAllSessions ? undefined : FEW_SESSIONS).map(row))
      : empty("No session is open."));
}
