// What a person has typed or chosen. It outlives a visit to another view, and a reload.

/** @type {Map<string, string>} */
const drafts = new Map(Object.entries(sessionStorage));

/** @param {string} key */
export const draft = (key) => drafts.get(key) ?? "";

/** @param {string} key @param {string} value */
export function setDraft(key, value) {
  drafts.set(key, value);
  try {
    if (value) sessionStorage.setItem(key, value);
    else sessionStorage.removeItem(key);
  } catch {
    // It is too large to outlive a reload.
  }
}

/** The props of a field that keeps its text. @param {string} key @param {() => unknown} [then] */
export const kept = (key, then) => ({
  value: draft(key),
  oninput(/** @type {{target: HTMLInputElement}} */ { target }) {
    setDraft(key, target.value);
    then?.();
  },
});

/** The props of a checkbox that keeps its state. @param {string} key */
export const keptCheckbox = (key) => ({
  type: "checkbox",
  checked: draft(key) !== "",
  onchange: (/** @type {{target: HTMLInputElement}} */ { target }) => setDraft(key, target.checked ? "on" : ""),
});

/** Ctrl-Enter sends a form from its text area. @param {KeyboardEvent & {target: HTMLTextAreaElement}} event */
export function submitOnControlEnter(event) {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form?.requestSubmit();
}
