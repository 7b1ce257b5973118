// One session: what it was given, what it said and did, and what came of it.

import { age, asText, badge, block, count, duration, h, panel } from "./dom.js";
import { cost, tokens } from "./spend.js";

/**
 * @import * as api from "./api.js"
 * @typedef {import("./dom.js").Child} Child
 */

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp"];

/** What an open session waits for, in words. @param {api.Activity} activity @param {api.Overview} overview @returns {Child} */
export function waitOf({ waits_for, detail, until }, { running, simulation }) {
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

/** @param {api.Failure} error @returns {Child} */
const failure = ({ code, message, cause, may_have_run }) =>
  h("div.failure", null,
    h("p", null, h("strong", null, `${code}: `), message, may_have_run && " (It may have had effects.)"),
    cause && failure(cause));

/** A model writes its arguments itself, so they may be anything. @param {api.ToolCall} call */
function argumentsOf(call) {
  try {
    const input = JSON.parse(call.arguments);
    return asText(call.name === "execute" && typeof input.code === "string" ? input.code : input);
  } catch {
    return call.arguments;
  }
}

/** @param {api.ToolCall} call @param {api.ToolResult} [result] */
function toolCall(call, result) {
  const images = result?.images?.filter((image) => IMAGE_TYPES.includes(image.media_type));
  return h("details.fold", { key: call.id, open: call.name === "execute" },
    h("summary", null, h("code", null, call.name), h("span.clip", null, call.name !== "execute" && call.arguments),
      result ? result.failed && badge("failed") : badge("queued", "no result yet")),
    block(argumentsOf(call)),
    result && [h("h4", null, result.failed ? "Error" : "Returned"), block(result.text)],
    images?.map((image) => h("img", { src: `data:${image.media_type};base64,${image.base64}`, alt: "An image that the model was shown" })));
}

/** Each result is shown with its call. @param {api.Message[]} messages */
function transcript(messages) {
  const resultOf = (/** @type {string} */ id, /** @type {number} */ after) =>
    /** @type {api.ToolResult | undefined} */ (messages.find((it, place) => place > after && it.role === "tool" && it.call === id));
  return messages.map((message, place) => message.role !== "tool" &&
    h("div.message", { key: place, class: message.role },
      h("h4", null, message.role === "user" ? "Mail" : "Model"),
      message.text && h("p.prose", null, message.text),
      message.role === "assistant" && message.calls.map((call) => toolCall(call, resultOf(call.id, place)))));
}

/** @param {api.Pass} report @param {number} place */
function pass({ status, error, logs, calls, calls_omitted }, place) {
  const call = (/** @type {api.Call} */ it) =>
    h("li", { class: it.error && "problem" }, it.operation, it.verdict === "deny" && " denied", it.error && ` (${it.error})`);
  return h("details.fold", { open: place === 0 },
    h("summary", null, h("strong", null, `Pass ${place + 1}`),
      h("span.clip", null, `${count(calls.length + calls_omitted, "call")}, ${count(logs.length, "log line")}`),
      badge(status === "completed" ? status : "failed", error ? `${status}: ${error}` : status)),
    logs.length > 0 && block(logs.join("\n")),
    calls.length > 0 && h("ol.calls", null, calls.map(call), calls_omitted > 0 && h("li", null, `and ${calls_omitted} more`)));
}

/** @param {api.Output} output */
const processOutput = ({ command, exit_code, stdout, stderr }) =>
  h("details.fold", { open: true },
    h("summary", null, h("code.clip", null, command), badge(exit_code ? "failed" : "completed", `exit ${exit_code}`)),
    stdout && block(stdout),
    stderr && [h("h4", null, "Standard error"), block(stderr)]);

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

/**
 * @param {string} task @param {api.Row | undefined} row missing in a tree too large to show
 * @param {api.Session} session @param {api.Overview} overview
 */
export function sessionPanel(task, row, { input, result, transcript: messages, events }, overview) {
  const ofKind = (/** @type {string} */ kind) => /** @type {any[]} */ (events.filter((it) => it.event === kind));
  const [passes, outputs, said] = [ofKind("pass_ended"), ofKind("process_output"), ofKind("outside_output")];
  const activity = overview.sessions.find((it) => it.task === task);
  const facts = row && [
    `from ${row.from}`,
    row.calls > 0 && count(row.calls, "call"),
    row.usage.input_tokens + row.usage.output_tokens > 0 && `${tokens(row.usage)}, ${cost(row.usage)}`,
    row.restarts > 0 && count(row.restarts, "restart"),
    row.branch && `branch ${row.branch}`,
  ];
  return panel(row ? `Session of ${row.to}` : "Session", [facts?.filter(Boolean).join(" · "), row && badge(row.state)],
    h("div.session", { key: task },
      activity && part("Waits for", h("p", null, waitOf(activity, overview), " · ", age(activity.since, overview.now))),
      part("Input", block(asText(input))),
      row?.error && part("Error", failure(row.error)),
      (result !== null || (row?.state === "completed" && !row.note && !ofKind("work_ended").length)) && part("Result", block(asText(result))),
      messages.length > 0 && part("Transcript", transcript(messages)),
      said.length > 0 && part("Output", block(said.map((it) => it.text).join("\n"))),
      passes.length > 0 && part("Passes", passes.map(pass)),
      outputs.length > 0 && part("Process output", outputs.map(processOutput)),
      eventLog(events)));
}
