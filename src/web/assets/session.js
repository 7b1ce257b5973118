// One session: what it was given, what it said and did, and what came of it.

import * as api from "./api.js";
import { age, badge, block, count, duration, h, panel } from "./dom.js";
import { draft, kept, setDraft, submitOnControlEnter } from "./drafts.js";
import { doing } from "./live.js";
import { cost, tokens } from "./spend.js";
import { transcriptOf } from "./transcript.js";

/**
 * @typedef {import("./dom.js").Child} Child
 * @typedef {import("./main.js").Page} Page
 */

/** What came of the latest message to a session. */
const messaging = { task: "", isBusy: false, remark: "", isProblem: false };

/** What an open session waits for, in words. @param {api.Activity} activity @param {api.Overview} overview @returns {Child} */
export function waitOf({ task, waits_for, detail, until }, { running, simulation }) {
  const call = doing.get(task)?.calls.at(-1);
  if (call && ["call", "nothing"].includes(waits_for)) return h("code", null, `${call.operation} ${call.summary}`);
  switch (waits_for) {
    case "signal": return `the signal ${detail}`;
    case "session": return `task ${detail.slice(0, 16)}, of the same session`;
    case "rollback": return h("code", null, "rhizo state accept");
    case "resume": return h("code", null, "rhizo resume");
    case "agent": return "its agent to be back in the fleet";
    case "approval": return h("a.yours", { href: "#/inbox" }, `you: ${detail.replace(/^\S+ /, "")}`);
    case "call": return `the call ${detail}`;
    case "reply": return `a reply from ${detail}`;
    case "model": return "its model";
  }
  if (!running && !simulation) return "a node to run it";
  if (waits_for === "timer") return `a timer, until ${new Date(until ?? 0).toLocaleString()}`;
  if (waits_for === "provider") return `its provider, until ${new Date(until ?? 0).toLocaleTimeString()}: ${detail}`;
  return waits_for === "slot" ? "its turn" : "nothing; it is at work";
}

/** @param {string} title @param {Child} content */
const part = (title, content) => h("section.part", { key: title, "aria-label": title }, h("h3", null, title), content);

/** @param {api.Pass} report @param {number} place */
function pass({ status, error, logs, calls, calls_omitted }, place) {
  const call = (/** @type {api.Call} */ it) =>
    h("li", { class: it.error && "problem" }, it.operation, it.verdict === "deny" && " denied", it.error && ` (${it.error})`);
  return h("details.fold", { key: `pass ${place}` },
    h("summary", null, h("strong", null, `Pass ${place + 1}`),
      h("span.clip", null, `${count(calls.length + calls_omitted, "call")}, ${count(logs.length, "log line")}`),
      badge(status === "completed" ? status : "failed", error ? `${status}: ${error}` : status)),
    logs.length > 0 && block(logs.join("\n")),
    calls.length > 0 && h("ol.calls", null, calls.map(call), calls_omitted > 0 && h("li", null, `and ${calls_omitted} more`)));
}

/** Any kind of event, also of a later release. @param {api.LogEvent[]} events */
function eventLog(events) {
  const common = ["seq", "at", "root", "task", "event"];
  const facts = (/** @type {api.LogEvent} */ event) =>
    Object.entries(event).filter(([name, value]) => !common.includes(name) && value !== null)
      .map(([name, value]) => `${name}=${JSON.stringify(value)}`).join(" ");
  return h("details.fold", { key: "events" },
    h("summary", null, count(events.length, "event")),
    h("pre.unwrapped", null, events.map((event) =>
      h("div", { key: event.seq }, `${`+${duration(event.at - events[0].at)}`.padStart(8)}  ${event.event}  ${facts(event)}`))));
}

/** Steers an open task, or follows up one that has ended. @param {string} task @param {boolean} isOpen @param {Page} page */
function messageForm(task, isOpen, page) {
  const key = `message ${task}`;
  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    if (messaging.isBusy) return;
    Object.assign(messaging, { task, isBusy: true, remark: "", isProblem: false });
    try {
      const sent = await api.message(task, draft(key));
      setDraft(key, "");
      if (sent.steered) messaging.remark = "The model reads that before its next step.";
      else location.hash = `#/task/${sent.task}`;
    } catch (error) {
      Object.assign(messaging, { remark: api.messageOf(error), isProblem: true });
    }
    messaging.isBusy = false;
    page.draw();
  }
  const placeholder = isOpen ? "Tell the model something while it works" : "Ask for more, in the same conversation";
  return h("form.message-form", { onsubmit },
    h("textarea", { rows: 2, required: true, "aria-label": "Message", placeholder, onkeydown: submitOnControlEnter, ...kept(key) }),
    h("button", { disabled: page.isGone }, isOpen ? "Steer" : "Follow up"),
    messaging.task === task && messaging.remark && h(messaging.isProblem ? "p.problem" : "p.muted", { role: "status" }, messaging.remark));
}

/**
 * @param {api.Row | undefined} row missing in a tree too large to show
 * @param {api.Transcript} transcript @param {api.LogEvent[]} events @param {Page} page
 */
export function sessionPanel(row, transcript, events, page) {
  const { task } = transcript;
  const { overview } = page;
  const passes = /** @type {any[]} */ (events.filter((it) => it.event === "pass_ended"));
  const activity = overview.sessions.find((it) => it.task === task);
  const isOpen = row ? row.ended === null : Boolean(activity);
  const hasUsedModel = Boolean(row && row.usage.input_tokens + row.usage.output_tokens > 0);
  const facts = row && [
    `from ${row.from}`,
    row.calls > 0 && count(row.calls, "call"),
    hasUsedModel && `${tokens(row.usage)}, ${cost(row.usage)}`,
    row.restarts > 0 && count(row.restarts, "restart"),
    row.branch && `branch ${row.branch}`,
  ];
  const converses = activity?.waits_for === "model" || events.some((it) => ["model_responded", "model_charged"].includes(it.event));
  return panel(row ? `Session of ${row.to}` : "Session", [facts?.filter(Boolean).join(" · "), row && badge(row.state)],
    h("div.session", { key: task },
      h("section.transcript", { "aria-label": "Transcript" }, transcriptOf(transcript, isOpen, page.draw)),
      activity && part("Waits for", h("p", null, waitOf(activity, overview), " · ", age(activity.since, overview.now))),
      converses && !overview.simulation && messageForm(task, isOpen, page),
      h("section.part", { key: "records", "aria-label": "Passes and events" }, passes.map(pass), eventLog(events))));
}
