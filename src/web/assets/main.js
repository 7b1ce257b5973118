// The frame around the views: routes, polling and banners.

import * as api from "./api.js";
import { age, code, count, empty, h, patch } from "./dom.js";
import { inboxView } from "./inbox.js";
import { overviewView } from "./overview.js";
import { spendView } from "./spend.js";
import { taskView } from "./task.js";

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
 */

const POLL_MS = 1000;
const TABS = [["", "Overview"], ["inbox", "Inbox"], ["spend", "Spend"]];

/** @type {{route: string, overview: api.Overview, screen: Screen} | undefined} */
let loaded;
/** @type {unknown} */
let failure;
let turn = 0;
let timer = 0;

/** @param {string} route @returns {Promise<Screen>} */
async function load(route) {
  const [name, id] = route.split("/");
  if (name === "inbox") return inboxView(loaded?.route !== route);
  if (name === "spend") return spendView();
  if (name === "task" && id) return taskView(id);
  return overviewView(name === "before" ? id : undefined);
}

/** @param {unknown} error @returns {Screen} */
const refusal = (error) => ({
  key: "refusal",
  render: () => h("section.panel", null, empty(api.messageOf(error), " ", h("a", { href: "#/" }, "Back to the overview"))),
});

async function refresh() {
  const [mine, started, route] = [++turn, performance.now(), location.hash.replace(/^#\/?/, "")];
  clearTimeout(timer);
  const [overview, screen] = await Promise.allSettled([api.overview(), load(route)]);
  if (mine !== turn) return;
  const before = loaded?.screen.key;
  if (overview.status === "rejected") failure = overview.reason;
  else if (screen.status === "rejected" && screen.reason instanceof api.Gone) failure = screen.reason;
  else {
    failure = undefined;
    loaded = { route, overview: overview.value, screen: screen.status === "fulfilled" ? screen.value : refusal(screen.reason) };
  }
  // A slow answer is asked for less often, so that a large ledger does not keep the server busy.
  timer = setTimeout(() => document.hidden || refresh(), Math.max(POLL_MS, 3 * (performance.now() - started)));
  draw();
  if (before && before !== loaded?.screen.key) {
    scrollTo(0, 0);
    document.querySelector("main")?.focus({ preventScroll: true });
  }
}

function draw() {
  const page = loaded && { overview: loaded.overview, isGone: failure instanceof api.Gone, draw, refresh };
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
  const current = loaded?.route.replace(/^before\/.*/, "");
  const tab = (/** @type {string[]} */ [route, title]) =>
    h("a", { href: `#/${route}`, "aria-current": route === current && "page" },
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
      h("details", null, h("summary", null, "Timeline of all nodes"), h("pre.unwrapped", null, timeline)));
  }
  if (running?.problem) {
    return h("p.notice", { "data-state": "failed", role: "alert" },
      h("strong", null, "The service keeps its old settings. "), running.problem.message);
  }
  return !running && sessions.length > 0 && h("p.notice", { "data-state": "waiting" },
    h("strong", null, `Nothing is running, with ${count(sessions.length, "session")} open. `),
    code("rhizo up -d"), " goes on with all work that is not paused.");
}

addEventListener("hashchange", refresh);
addEventListener("resize", draw);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
