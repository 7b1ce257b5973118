// The frame around the views: routes, loading and banners.

import * as api from "./api.js";
import { age, code, count, empty, h, patch } from "./dom.js";
import { inboxView } from "./inbox.js";
import { follow } from "./live.js";
import { overviewView } from "./overview.js";
import { spendView } from "./spend.js";
import { taskView } from "./task.js";
import { tasksView } from "./tasks.js";

/**
 * @typedef {import("./dom.js").Child} Child
 * @typedef {object} Page
 * @property {api.Overview} overview
 * @property {boolean} isGone Whether the server has stopped answering.
 * @property {() => void} draw Draws again from what is loaded.
 * @property {() => Promise<void>} refresh Loads again, and draws.
 * @typedef {object} Screen A view with its data.
 * @property {string} key The same key keeps the same elements.
 * @property {(page: Page) => Child} render
 * @property {(page: Page) => void} [drawn]
 * @typedef {{route: string, overview: api.Overview, screen: Screen, at: number}} Loaded
 */

/** The least time between two loads, and the most: a few things, such as broken settings, leave no event. */
const PACE_MS = { least: 150, most: 5000 };
const TABS = [["", "Overview"], ["tasks", "Tasks"], ["inbox", "Inbox"], ["spend", "Spend"]];

/** @type {Loaded | undefined} */
let loaded;
/** @type {unknown} */
let failure;
let turn = 0;
let timer = 0;
let frame = 0;
const loading = { isBusy: false, isWanted: false, notBefore: 0 };
/** How far each view was scrolled when it was left. @type {Map<string, number>} */
const places = new Map();

/** @param {string} route @param {api.Overview} overview @returns {Promise<Screen>} */
async function load(route, overview) {
  const [name, id] = route.split("/");
  if (name === "inbox") return inboxView(loaded?.route !== route);
  if (name === "spend") return spendView();
  if (name === "tasks") return tasksView(id ?? "", overview);
  if (name === "task" && id) return taskView(id);
  return overviewView(overview);
}

/** @param {unknown} error @returns {Screen} */
const refusal = (error) => ({
  key: "refusal",
  render: () => h("section.panel", null, empty(api.messageOf(error), " ", h("a", { href: "#/" }, "Back to the overview"))),
});

/** Loads soon, but not while a load is under way. */
function reload() {
  loading.isWanted = true;
  if (!loading.isBusy) refreshIn(loading.notBefore - performance.now());
}

/** @param {number} ms */
function refreshIn(ms) {
  clearTimeout(timer);
  timer = setTimeout(() => document.hidden || refresh(), ms);
}

async function refresh() {
  const mine = ++turn;
  const started = performance.now();
  const route = location.hash.replace(/^#\/?/, "");
  Object.assign(loading, { isBusy: true, isWanted: false });
  clearTimeout(timer);
  try {
    const overview = await api.overview();
    const screen = await load(route, overview).catch((error) => (error instanceof api.Gone ? Promise.reject(error) : refusal(error)));
    if (mine !== turn) return;
    failure = undefined;
    show({ route, overview, screen, at: started });
    if (!overview.simulation) follow(overview.last_event, { reload, redraw });
  } catch (error) {
    if (mine !== turn) return;
    failure = error;
    draw();
  }
  // A slow answer is asked for less often, so that a large ledger does not keep the server busy.
  const pause = Math.max(PACE_MS.least, 2 * (performance.now() - started));
  Object.assign(loading, { isBusy: false, notBefore: performance.now() + pause });
  refreshIn(loading.isWanted ? pause : Math.max(pause, PACE_MS.most));
}

/** @param {Loaded} next */
function show(next) {
  const before = loaded?.screen.key;
  if (before) places.set(before, scrollY);
  loaded = next;
  draw();
  if (before && before !== next.screen.key) {
    scrollTo(0, places.get(next.screen.key) ?? 0);
    document.querySelector("main")?.focus({ preventScroll: true });
  }
}

/** Draws with the next frame, however often it is asked. */
function redraw() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(draw);
}

/** The overview, with its clock moved on. @param {Loaded} loaded */
const current = ({ overview, at }) => (overview.simulation ? overview : { ...overview, now: overview.now + performance.now() - at });

function draw() {
  const page = loaded && { overview: current(loaded), isGone: failure instanceof api.Gone, draw, refresh };
  const waiting = page?.overview.approvals.length;
  document.title = `${waiting ? `(${waiting}) ` : ""}${page ? `${page.overview.project} · ` : ""}Rhizo`;
  patch(/** @type {Element} */ (document.getElementById("page")), [
    h("div.top", null, h("header.bar", null, h("a.brand", { href: "#/" }, "Rhizo"), page && bar(page)), failureBanner()),
    h("main", { tabindex: -1, class: Boolean(failure) && "stale" },
      page && [notices(page.overview), h("div.stack", { key: loaded?.screen.key }, loaded?.screen.render(page))]),
  ]);
  if (page) loaded?.screen.drawn?.(page);
}

/** @param {Page} page */
function bar({ overview, isGone }) {
  const shown = loaded?.route.split("/")[0];
  const tab = (/** @type {string[]} */ [route, title]) =>
    h("a", { href: `#/${route}`, "aria-current": route === shown && "page" },
      title,
      route === "inbox" && overview.approvals.length > 0 && h("span.pill", null, String(overview.approvals.length)));
  return [
    h("span.project", null, overview.project),
    h("nav", { "aria-label": "Views" }, TABS.map(tab)),
    isGone ? h("span.standing", { "data-state": "failed" }, "Disconnected") : standing(overview),
  ];
}

/** @param {api.Overview} overview */
function standing({ running, simulation, now }) {
  if (simulation) {
    /** @param {{target: HTMLSelectElement}} event */
    const onchange = ({ target }) => (location.search = new URLSearchParams({ node: target.value }).toString());
    const option = (/** @type {string} */ name) => h("option", { value: name, selected: name === api.node }, name);
    return h("label.picker", null, "Node", h("select", { onchange }, simulation.nodes.map(option)));
  }
  if (!running) return h("span.standing", { "data-state": "queued" }, "Not running");
  return h("span.standing", { "data-state": "completed", title: `Process ${running.pid}` },
    h("span", null, running.role === "service" ? "Service up " : "One command running ", age(running.since, now)));
}

function failureBanner() {
  if (!failure) return null;
  const words = failure instanceof api.Gone
    ? [h("strong", null, "The dashboard's server is gone. "), "What you see is out of date. Run ", code("rhizo ui"),
      " and open the address that it prints. The fleet does not depend on it."]
    : [h("strong", null, "Cannot read the fleet: "), api.messageOf(failure)];
  return h("p.banner", { role: "alert" }, words);
}

/** @param {api.Overview} overview */
function notices({ running, simulation, sessions }) {
  if (simulation) {
    const { seed, violation, timeline } = simulation;
    return h("section.notice", { "data-state": violation ? "failed" : "completed", "aria-label": "Simulation" },
      h("p", null, h("strong", null, `Simulation, seed ${seed}. `), violation ? `Violation: ${violation}` : "No violation."),
      h("details", null, h("summary", null, "Timeline of all nodes"),
        h("pre.unwrapped", null, timeline.map(({ text, is_fault, is_offending }) =>
          h(is_offending ? "mark.step" : "span.step", { class: is_fault && "fault" }, text)))));
  }
  if (running?.problem) {
    return h("p.notice", { "data-state": "failed", role: "alert" },
      h("strong", null, "The service keeps its old settings. "), running.problem.message);
  }
  return !running && sessions.length > 0 && h("p.notice", { "data-state": "waiting" },
    h("strong", null, `Nothing is running, with ${count(sessions.length, "session")} open. `),
    code("rhizo up -d"), " goes on with all work that is not paused.");
}

history.scrollRestoration = "manual";
addEventListener("hashchange", refresh);
addEventListener("resize", draw);
setInterval(() => document.hidden || draw(), 1000);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
