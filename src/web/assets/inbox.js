// What waits for a person. No button may take another's place under the pointer: new requests join at the end, ended
// ones keep their room, and buttons that appear or move all the same are held for a moment.

import * as api from "./api.js";
import { age, code, count, empty, h } from "./dom.js";
import { draft, kept, setDraft, submitOnControlEnter } from "./drafts.js";

/**
 * @typedef {import("./main.js").Page} Page
 * @typedef {object} Card
 * @property {api.Approval} request
 * @property {boolean} isWaiting
 * @property {boolean} [isBusy]
 * @property {number} [hold] The timer that will release its buttons.
 * @property {number} [top] Where its buttons were last drawn.
 * @property {import("./dom.js").Child} [verdict]
 * @property {string} [problem]
 */

const HOLD_MS = 1000;
const VERDICTS = { allow: "Approved.", allow_for_task: "Approved for this task.", allow_always: "Approved, and a rule is saved.", deny: "Denied.", answer: "Answered." };

/** By fingerprint, so that one that changes is a new card. @type {Map<string, Card>} */
const cards = new Map();

/** @param {boolean} isFresh whether the person has just come here @returns {import("./main.js").Screen} */
export function inboxView(isFresh) {
  if (isFresh) cards.clear();
  return { key: "inbox", render, drawn: holdWhatMoved };
}

/** @param {Page} page */
function render(page) {
  const { approvals } = page.overview;
  const waiting = new Map(approvals.map((request) => [request.fingerprint, request]));
  for (const [key, request] of waiting) if (!cards.has(key)) cards.set(key, { request, isWaiting: true });
  for (const [key, card] of cards) card.isWaiting = waiting.has(key);
  function clear() {
    for (const [key, card] of cards) if (!card.isWaiting) cards.delete(key);
    page.draw();
  }
  return h("div.stack.inbox", null,
    h("div.heading", null,
      h("h1", null, "Inbox"),
      h("p", { role: "status" }, `${count(approvals.length, "request")} waiting`),
      h("button.plain", { onclick: clear, class: cards.size === waiting.size && "absent" }, "Clear ended")),
    !cards.size && h("section.panel", null, empty("Nothing waits for you. Approvals, questions, notes and notices appear here.")),
    [...cards].map(([key, card]) => drawCard(key, card, page)));
}

/** @param {Page} page */
function holdWhatMoved(page) {
  const rows = document.querySelectorAll(".request .decision");
  let isAnyNewlyHeld = false;
  [...cards.values()].forEach((card, place) => {
    const top = Math.round(rows[place].getBoundingClientRect().top + scrollY);
    if (card.top !== undefined && Math.abs(top - card.top) < 2) return;
    isAnyNewlyHeld ||= !card.hold;
    clearTimeout(card.hold);
    card.top = top;
    card.hold = setTimeout(() => {
      card.hold = undefined;
      page.draw();
    }, HOLD_MS);
  });
  if (isAnyNewlyHeld) page.draw();
}

/** @param {Card} card @param {api.Decision} decision @param {Page} page */
async function decide(card, decision, page) {
  if (card.hold || card.isBusy || !card.isWaiting || page.isGone) return;
  const element = document.activeElement?.closest("article");
  Object.assign(card, { isBusy: true, problem: "" });
  page.draw();
  try {
    const text = ["deny", "answer"].includes(decision) ? draft(card.request.id) : undefined;
    const { running } = await api.decide(card.request, decision, text);
    setDraft(card.request.id, "");
    const later = !running && [" Nothing is running; ", code("rhizo up -d"), " goes on with it."];
    card.verdict = card.request.kind === "notice" ? "Dismissed." : [VERDICTS[decision], later];
    // Its buttons are about to go, and Tab should go on from here.
    element?.focus({ preventScroll: true });
  } catch (error) {
    card.problem = api.messageOf(error);
  }
  await page.refresh();
  card.isBusy = false;
  page.draw();
}

/** @param {Card} card @param {Page} page */
function controls(card, page) {
  const held = { "aria-disabled": Boolean(card.hold || card.isBusy || page.isGone) };
  /** @param {string} name @param {string} label @param {api.Decision} decision @param {string} [title] */
  const button = (name, label, decision, title) =>
    h(name, { ...held, type: "button", title, onclick: () => decide(card, decision, page) }, label);
  const deny = button("button.danger", "Deny", "deny");
  if (card.request.kind === "notice") return h("div.controls", null, button("button", "Dismiss", "allow"));
  if (card.request.kind !== "question") {
    return h("div.controls", null,
      button("button.primary", "Approve", "allow", "Run this one call"),
      card.request.kind !== "install" && button("button", "For this task", "allow_for_task", "Also allow the same for the rest of its root task"),
      card.request.always && button("button", "Always", "allow_always", "Also save the rule that the review names"),
      h("input.reason", { "aria-label": "Reason for a denial", placeholder: "If you deny it: why, or what to do instead", ...kept(card.request.id) }),
      deny);
  }
  /** @param {SubmitEvent} event */
  function onsubmit(event) {
    event.preventDefault();
    decide(card, "answer", page);
  }
  return h("form.controls", { onsubmit },
    h("textarea", { rows: 2, required: true, "aria-label": "Your answer", placeholder: "Your answer", onkeydown: submitOnControlEnter, ...kept(card.request.id) }),
    h("button.primary", held, "Answer"),
    deny);
}

/** @param {string} key @param {Card} card @param {Page} page */
function drawCard(key, card, page) {
  const { id, kind, operation, chain, wish, review, task, asked_at } = card.request;
  const { approvals, now, simulation } = page.overview;
  const ending = approvals.some((it) => it.id === id) ? "This request has changed. Review it again below." : "This no longer waits.";
  const state = card.isWaiting ? card.hold && "held" : "ended";
  return h("article.panel.request", { key, tabindex: -1, class: state, "aria-label": `${chain.at(-1)} ${wish}` },
    h("header", null, h("h2", null, `${chain.at(-1)} ${wish}`), h("div.aside", null, age(asked_at, now, " ago"))),
    h("dl", null,
      review.map(([name, text], place) => [h("dt", null, review[place - 1]?.[0] !== name && name), h("dd", { class: ["command", "folder", "input"].includes(name) && "literal" }, text)]),
      // An extension's notice is of no task.
      (kind !== "notice" || operation === "note") && [h("dt", null, "chain"), h("dd", null, h("a", { href: `#/task/${task}` }, chain.join(" → ")))]),
    h("div.decision", null,
      !simulation && controls(card, page),
      h("p.verdict", { role: "status" }, !card.isWaiting && (card.verdict ?? ending))),
    card.problem && h("p.footnote.problem", { role: "alert" }, card.problem));
}
