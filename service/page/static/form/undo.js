// Whenever the page itself changes the form, the user can take that back, after a reload too.

import { byId } from "../dom.js";
import { clearErrors } from "../errors.js";
import { tabStorage } from "../storage.js";
import { draft, setDraft } from "./draft.js";

const MOST_STEPS = 30;
const steps = tabStorage.get("steps") ?? { undo: [], redo: [] };

function show(notice) {
  byId("changes").hidden = !steps.undo.length && !steps.redo.length;
  byId("notice").textContent = notice;
  for (const way of ["undo", "redo"]) byId(way).ariaDisabled = steps[way].length ? null : "true";
}

function moveTo(next, notice) {
  tabStorage.set("steps", steps);
  clearErrors(byId("request"));
  setDraft(next);
  show(notice);
}

export function replaceDraft(next, notice) {
  // What was typed after an undo waits among the steps to redo, so they are kept too.
  steps.undo = [...steps.undo, ...steps.redo.splice(0), draft()].slice(-MOST_STEPS);
  moveTo(next, notice);
}

function step(way, back, notice) {
  if (!steps[way].length) return;
  steps[back].push(draft());
  moveTo(steps[way].pop(), notice);
}

byId("undo").addEventListener("click", () => step("undo", "redo", "The last change was undone."));
byId("redo").addEventListener("click", () => step("redo", "undo", "The change was made again."));
show("");
