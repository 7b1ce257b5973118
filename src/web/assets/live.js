// Following the fleet by the API's stream. Words and output that are under way are kept here, and all else is read again.

import * as api from "./api.js";

const RETRY_MS = 1000;

/** The latest response of each task, as far as it has come. @type {Map<string, {turn: number, text: string}>} */
export const words = new Map();

/** @type {Map<string, {thinking: boolean, calls: api.OpenCall[]}>} */
export const doing = new Map();

/** @type {AbortController | undefined} */
let following;

/** Keeps what an event says. Returns whether the ledger may hold something new. @param {string} name @param {any} data */
function keep(name, data) {
  if (name === "text") {
    words.set(data.task, { turn: data.turn, text: (data.restart ? "" : (words.get(data.task)?.text ?? "")) + data.text });
    return data.restart;
  }
  if (name === "doing") {
    const ids = () => doing.get(data.task)?.calls.map((call) => call.id).join() ?? "";
    const before = ids();
    if (data.thinking || data.calls.length) doing.set(data.task, data);
    else doing.delete(data.task);
    return ids() !== before;
  }
  if (name === "event" && ["task_ended", "model_retried"].includes(data.event)) words.delete(data.task);
  return true;
}

/** Begins to follow, unless that is under way. @param {number} after @param {{reload: () => void, redraw: () => void}} page */
export async function follow(after, { reload, redraw }) {
  if (following || document.hidden) return;
  following = new AbortController();
  try {
    for await (const { name, data } of api.stream(after, following.signal)) {
      if (keep(name, data)) reload();
      redraw();
    }
  } catch {
    // The next load says what is wrong, and follows again.
  }
  words.clear();
  doing.clear();
  await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  following = undefined;
  reload();
}

// A browser has six connections to a server, so a tab that nobody sees holds none.
document.addEventListener("visibilitychange", () => document.hidden && following?.abort());
