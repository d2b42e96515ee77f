// What the form holds: `values` by field, and `files`. A draft is plain JSON, and is replaced, never changed.

import { byId } from "../dom.js";
import { clearErrors } from "../errors.js";
import { browserStorage, tabStorage } from "../storage.js";

const form = byId("request");
const controls = [...form.querySelectorAll("[name]")];
const watchers = [];
// Each tab keeps its own draft. A new tab starts from the latest of any.
let current = tabStorage.get("draft") ?? browserStorage.get("draft") ?? { values: { devices: "nnapi" }, files: [] };

export const draft = () => current;
export const onDraft = (watcher) => watchers.push(watcher);
export const withValues = (old, values) => ({ ...old, values: { ...old.values, ...values } });
export const linesOf = (text = "") => text.split("\n").map((line) => line.trim()).filter(Boolean);

/** Saves the draft and shows it in the form. `typedIn` is the control being typed in, which already shows its value. */
export function setDraft(next, typedIn = null) {
  current = next;
  for (const storage of [tabStorage, browserStorage]) storage.set("draft", next);
  for (const control of typedIn ? [] : controls) {
    control.type === "checkbox"
      ? (control.checked = Boolean(next.values[control.name]))
      : (control.value = next.values[control.name] ?? "");
    if (control.selectedIndex === -1) control.selectedIndex = 0;
  }
  for (const group of form.querySelectorAll("details")) {
    const count = [...group.querySelectorAll("[name]")].filter(({ name }) => next.values[name]?.trim()).length;
    group.querySelector(".tally").textContent = count ? `${count} set` : "";
  }
  for (const watcher of watchers) watcher(typedIn);
}

/** The typed fields as [name, text] pairs, without the `groups` that a request has no use for. */
export function typedFields({ values }, groups) {
  return controls
    .filter((control) => !groups.some((group) => control.closest(`#${group}-group`)))
    .flatMap(({ name, classList }) =>
      (classList.contains("lines") ? linesOf(values[name]) : [values[name]?.trimEnd()]).map((text) => [name, text]))
    .filter(([, text]) => text);
}

form.addEventListener("input", ({ target }) => {
  clearErrors(target.closest(".field"));
  if (!target.name) return;
  const value = target.type === "checkbox" ? (target.checked ? "true" : "") : target.value;
  setDraft(withValues(current, { [target.name]: value }), target);
});
