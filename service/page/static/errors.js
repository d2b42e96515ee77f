// Shows each error beside the field at fault, in the form's own words.

import { byId } from "./dom.js";
import { ROLES } from "./form/roles.js";

/** A flag of the command line. Quoted text matches too, so that a user's name which looks like a flag is left alone. */
export const FLAG = /"(?:[^"\\]|\\.)*"|(?<![\w'=-])--[a-z][a-z-]*/g;
const labelled = [...byId("request").querySelectorAll("[name]")].map(({ name, labels }) => [name, labels[0].textContent]);
/** What the form calls each flag. The server's own flags, such as --max-effort, have no field. */
export const LABELS = Object.fromEntries(
  [...ROLES.map(({ name, label }) => [name, label]), ...labelled].map(([name, label]) => [`--${name.replaceAll("_", "-")}`, `“${label}”`]),
);

export const flagsAsLabels = (text) => text.replace(FLAG, (found) => LABELS[found] ?? found);

export function clearErrors(scope = document) {
  for (const note of scope.querySelectorAll(".error[id]")) note.hidden = true;
  for (const control of scope.querySelectorAll("[aria-invalid]")) control.removeAttribute("aria-invalid");
}

function showError(error, otherwise = "request") {
  const isAboutFile = !byId(`${error.field}-error`) && ROLES.some(({ name }) => name === error.field);
  const name = isAboutFile ? "model" : error.field;
  const beside = byId(`${name}-error`);
  const note = beside ?? byId(`${otherwise}-error`);
  const control = beside && byId(name);
  note.textContent = flagsAsLabels(error.message);
  note.hidden = false;
  note.closest("details")?.setAttribute("open", "");
  control?.setAttribute("aria-invalid", "true");
  control?.focus();
  note.scrollIntoView({ block: "nearest" });
}

/** Wraps `action` as an event handler whose failure the user sees: beside its field, or else beside `otherwise`. */
export const guarded = (action, otherwise) => async (event) => {
  try {
    await action(event);
  } catch (error) {
    if (error.name !== "AbortError") showError(error, otherwise);
  }
};
