// A session as a conversation: words as they come, edits as diffs, and commands with their output, in place.

import { diffBlock } from "./changes.js";
import { badge, block, code, count, h } from "./dom.js";
import { doing, words } from "./live.js";

/**
 * @import * as api from "./api.js"
 * @typedef {import("./dom.js").Child} Child
 */

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp"];
/** So many of the last steps are unfolded at first. */
const LATEST = 3;

/** The transcript on the page. Whether a step is unfolded is decided once, so that none folds under its reader. */
let shown = { task: "", isAtEnd: true, unfolded: /** @type {Map<string, boolean>} */ (new Map()) };

/** @param {api.Failure} error @returns {Child} */
const failure = ({ code, message, cause, may_have_run }) =>
  h("div.failure", null,
    h("p", null, h("strong", null, `${code}: `), message, may_have_run && " (It may have had effects.)"),
    cause && failure(cause));

/** @param {api.Command} command */
const exitOf = ({ exit_code }) => (exit_code === null ? badge("cancelled", "stopped") : badge(exit_code ? "failed" : "completed", `exit ${exit_code}`));

/** Long output shows its end. @param {string} text */
const output = (text) => text && h("pre.output", null, h("span", null, text));

/** A command that its summary line may have cut. @param {string} text */
const inFull = (text) => (text.length > 50 || text.includes("\n")) && h("p.command", null, code(`$ ${text}`));

/** @param {api.Command} command */
const command = (command) => [h("p.command", null, code(`$ ${command.command}`), exitOf(command)), output(command.output)];

/** @param {api.OpenCall} call */
const running = (call) => [h("p.command", null, code(`${call.operation === "shell.run" ? "$" : call.operation} ${call.summary}`), badge("running")), output(call.output)];

/** @param {api.ModelCall} call @param {api.OpenCall[]} open its calls that are running @param {boolean} isUnfolded */
function modelCall(call, open, isUnfolded) {
  const isScript = call.operation === "execute";
  const [only] = isScript ? [] : call.commands;
  let standing = call.failed && badge("failed");
  if (open.length) standing = badge("running");
  else if (only) standing = exitOf(only);
  else if (call.result === null) standing = badge("queued", "no result yet");
  const images = call.images.filter((image) => IMAGE_TYPES.includes(image.media_type));
  const result = call.result !== null && [h("h4", null, call.failed ? "Error" : "Returned"), block(call.result)];
  /** @type {Child} */
  let body = [block(call.input), call.commands.map(command), open.map(running), result];
  if (call.diff !== null) body = diffBlock(call.diff.replace(/\n$/, "").split("\n"));
  else if (only) body = [inFull(only.command), output(only.output)];
  else if (!isScript && open.length && call.operation === "shell.run") body = open.map((it) => [inFull(it.summary), output(it.output)]);
  return h("details.fold", { open: isUnfolded },
    h("summary", null, code(call.operation), h("span.clip", null, call.summary), standing),
    body,
    call.task && h("p", null, h("a", { href: `#/task/${call.task}` }, "Open the task that this has sent")),
    images.map((image) => h("img", { src: `data:${image.media_type};base64,${image.base64}`, alt: "An image that the model was shown" })));
}

/** @param {api.Entry} entry @param {api.OpenCall[]} open @param {boolean} isUnfolded @returns {Child} */
function step(entry, open, isUnfolded) {
  switch (entry.kind) {
    case "mail": return h("div.message.mail", null, h("h4", null, entry.from === "operator" ? "You" : entry.from), h("p.prose", null, entry.text || "(no input)"));
    case "notice": return h("details.fold", null, h("summary", null, "Note to the model", h("span.clip", null, entry.text)), block(entry.text));
    case "words": return h("p.prose.words", null, entry.text.trim());
    case "call": return modelCall(entry, open.filter((call) => call.model_call === entry.id), isUnfolded);
    case "log": return output(entry.text);
    case "result": return h("section.message", { "aria-label": "Result" }, h("h4", null, "Result"), block(entry.text));
    case "failure": return failure(entry.error);
    case "command":
      return h("details.fold", { open: isUnfolded }, h("summary", null, h("code.clip", null, `$ ${entry.command}`), exitOf(entry)), output(entry.output));
  }
}

/** @param {api.Entry} entry @param {string} key @param {boolean} isLate */
function isUnfolded(entry, key, isLate) {
  const standsOut = entry.kind === "call" && (entry.diff !== null || entry.failed || entry.result === null);
  if (!shown.unfolded.has(key)) shown.unfolded.set(key, isLate || standsOut);
  return shown.unfolded.get(key) ?? false;
}

const scroller = () => document.querySelector(".steps");

/** @param {() => void} draw */
function noticePlace(draw) {
  const steps = scroller();
  const isAtEnd = !steps || steps.scrollHeight - steps.scrollTop - steps.clientHeight < 8;
  if (isAtEnd === shown.isAtEnd) return;
  shown.isAtEnd = isAtEnd;
  draw();
}

/** Keeps the latest step in view, unless the reader has scrolled away from it. */
export function followEnd() {
  const steps = scroller();
  if (steps && shown.isAtEnd) steps.scrollTop = steps.scrollHeight;
}

/** @param {api.Transcript} transcript @param {boolean} isOpen whether its task is @param {() => void} draw */
export function transcriptOf({ task, earlier, entries }, isOpen, draw) {
  if (shown.task !== task) shown = { task, isAtEnd: true, unfolded: new Map() };
  const { calls = [], thinking = false } = (isOpen && doing.get(task)) || {};
  const coming = words.get(task);
  const isComing = isOpen && coming && !entries.some((entry) => "turn" in entry && entry.turn >= coming.turn);
  const steps = entries.map((entry, place) =>
    h("div", { key: place }, step(entry, calls, isUnfolded(entry, String(place), place >= entries.length - LATEST))));
  const apart = calls.filter((call) => !entries.some((entry) => entry.kind === "call" && entry.id === call.model_call));
  function jump() {
    shown.isAtEnd = true;
    draw();
  }
  return [
    // A click may unfold a step, and that moves the end away without a scroll.
    h("div.steps", { tabindex: 0, onscroll: () => noticePlace(draw), onclick: () => void setTimeout(noticePlace, 0, draw) },
      earlier.length > 0 && h("details.fold.earlier", null,
        h("summary", null, `Earlier in this conversation: ${count(earlier.length, "step")}`),
        earlier.map((entry) => h("div", null, step(entry, [], false)))),
      steps,
      apart.map((call) => h("div.running", { key: `call ${call.id}` }, running(call))),
      isComing && h("p.prose.words", { key: "coming" }, coming.text.trimStart()),
      thinking && h("p.muted", { key: "thinking" }, "Thinking…")),
    h("button.jump", { onclick: jump, class: shown.isAtEnd && "absent" }, "Jump to the latest"),
  ];
}
