// The first view: what was done, what it cost and what waits.

import * as api from "./api.js";
import { age, badge, code, count, duration, empty, gist, h, number, panel, since, table } from "./dom.js";
import { graph, selectedAgent } from "./graph.js";
import { waitOf } from "./session.js";
import { cost, gauges, sum, tokens } from "./spend.js";

/** @typedef {import("./main.js").Page} Page */

const FEW_REQUESTS = 3;
const FEW_SESSIONS = 8;

let showsAllSessions = false;
const sending = { isBusy: false, problem: "" };

/** @param {string} [before] @returns {Promise<import("./main.js").Screen>} */
export async function overviewView(before) {
  const older = before ? (await api.overview(before)).tasks : undefined;
  return {
    key: "overview",
    render: (page) => [
      h("h1.unseen", null, "Overview"),
      headlines(page.overview),
      h("div.columns", null,
        h("div.stack.side.first", null, requests(page.overview), !page.overview.simulation && sendForm(page),
          statuses(page.overview), limits(page.overview)),
        h("div.stack", null, graph(page), sessions(page))),
      tasks(page.overview, older),
    ],
  };
}

/** @param {api.Overview} overview */
function headlines({ approvals, agents, sessions, tasks, now }) {
  /** @param {string} title @param {string} value @param {string} note @param {import("./dom.js").Props} [props] */
  const tile = (title, value, note, props) =>
    h(props?.href ? "a.tile" : "div.tile", { key: title, ...props }, h("span", null, title), h("strong", null, value), h("small", null, note));
  const inState = (/** @type {string[]} */ ...states) => tasks.filter((task) => states.includes(task.state)).length;
  // The server describes only so many sessions, but counts them all for each agent.
  const open = Math.max(sessions.length, agents.reduce((total, agent) => total + agent.open, 0));
  const [failed, spent] = [inState("failed", "undeliverable"), sum(tasks.map((task) => task.usage))];
  const span = `${tasks.length < api.TASKS_IN_A_PAGE ? "" : "the latest "}${count(tasks.length, "task")}`;
  const longest = since(Math.min(...approvals.map((it) => it.asked_at)), now);
  return h("div.tiles", null,
    tile("Waits for you", number(approvals.length), approvals.length ? `the oldest for ${longest}` : "nothing to decide",
      { href: "#/inbox", "data-state": approvals.length > 0 && "waiting" }),
    tile("Open sessions", number(open), `on ${agents.filter((it) => it.open).length} of ${count(agents.length, "agent")}`),
    tile("Completed", number(inState("completed")), `of ${span}`),
    tile("Failed", number(failed), `of ${span}`, { "data-state": failed > 0 && "failed" }),
    tile("Cost", cost(spent), `${spent.cost_usd === null ? `${tokens(spent)} ` : ""}of ${span}`, { href: "#/spend" }));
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
    const fields = new FormData(event.target);
    const text = String(fields.get("input"));
    Object.assign(sending, { isBusy: true, problem: "" });
    page.draw();
    try {
      const { task } = await api.send(String(fields.get("to")), fields.has("json") ? JSON.parse(text) : text);
      location.hash = `#/task/${task}`;
    } catch (error) {
      sending.problem = `${error instanceof SyntaxError ? "That is not JSON: " : ""}${api.messageOf(error)}`;
    }
    sending.isBusy = false;
    page.draw();
  }
  /** @param {KeyboardEvent & {target: HTMLTextAreaElement}} event */
  function onkeydown(event) {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form?.requestSubmit();
  }
  const option = (/** @type {api.Agent} */ { name }) => h("option", { key: name, value: name, selected: name === entry }, name);
  return panel("Send a task", null,
    h("form.send", { onsubmit },
      h("textarea", { name: "input", rows: 2, required: true, "aria-label": "Task", placeholder: "What should be done?", onkeydown }),
      h("div.controls", null,
        h("label.to", null, "To", h("select", { name: "to" }, agents.map(option))),
        h("label", null, h("input", { type: "checkbox", name: "json" }), "JSON"),
        h("button.primary", { disabled: page.isGone, "aria-disabled": sending.isBusy }, "Send")),
      sending.problem && h("p.problem", { role: "alert" }, sending.problem)));
}

/** @param {Page} page */
function sessions({ overview, draw }) {
  const agent = selectedAgent();
  const needsPerson = (/** @type {api.Activity} */ it) => Number(["approval", "resume", "agent", "rollback"].includes(it.waits_for));
  const all = overview.sessions.filter((it) => !agent || it.agent === agent).sort((a, b) => needsPerson(b) - needsPerson(a));
  const roots = new Map(overview.tasks.map((it) => [it.task, gist(it.preview)]));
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

/** @param {api.Overview} overview @param {api.Task[]} [older] */
function tasks({ tasks: latest, approvals, now, simulation }, older) {
  const shown = older ?? latest;
  const row = (/** @type {api.Task} */ it) =>
    h("tr", { key: it.task },
      h("td", null, approvals.some(({ root }) => root === it.task) ? badge("waiting", "needs you") : badge(it.state)),
      h("td", null,
        h("a.clip", { href: `#/task/${it.task}` }, gist(it.preview)),
        it.error && it.state !== "cancelled" && h("small.clip.problem", null, it.error.message)),
      h("td.clip.wide", null, it.to),
      h("td.figure.wide", null, age(it.opened, now, " ago")),
      h("td.figure.wide", null, duration((it.ended ?? now) - it.opened)),
      h("td.figure", null, cost(it.usage)));
  const hint = simulation ? "No task reached this node." : ["No task yet. Send one from here, or with ", code("rhizo run"), "."];
  return panel("Tasks",
    [
      older && h("a", { key: "latest", href: "#/" }, "Latest"),
      shown.length >= api.TASKS_IN_A_PAGE && h("a", { key: "older", href: `#/before/${shown.at(-1)?.task}` }, "Older"),
    ],
    shown.length
      ? table("tasks", ["State.state", "Input", "To.name.wide", "Sent.figure.wide", "Took.figure.wide", "Cost.figure"], shown.map(row))
      : empty(older ? "There are no older tasks." : hint));
}
