// Tracks the one request that the form is waiting for, with its progress bar and its Cancel button.

import { PageError } from "../api.js";
import { byId } from "../dom.js";
import { clearErrors } from "../errors.js";

let running = null;

export function showProgress(stage, done) {
  byId("stage").textContent = `${stage[0].toUpperCase()}${stage.slice(1)}…`;
  if (Number.isFinite(done)) byId("bar").value = done;
  else byId("bar").removeAttribute("value");
}

function setRunning(controller) {
  if (document.activeElement === byId("cancel")) byId("submit").focus();
  running = controller;
  byId("progress").hidden = !running;
  for (const button of byId("actions").children) button.ariaDisabled = running ? "true" : null;
}

/** Throws while a request runs. A button outside the form would otherwise change the form, and then start nothing. */
export function requireIdle() {
  if (running) throw new PageError("An earlier request was still running. Let it end or cancel it, and then try again.");
}

/** Runs `work(signal)` under the progress bar, and gives its result. It does nothing while other work is under way. */
export async function withProgress(work) {
  if (running) return;
  clearErrors();
  setRunning(new AbortController());
  showProgress("starting");
  byId("progress").scrollIntoView({ block: "nearest" });
  return work(running.signal).finally(() => setRunning(null));
}

byId("cancel").addEventListener("click", () => running?.abort());
