// Ties the form, the request and the plans together.

import { Fault, partition, setToken, token } from "./api.js";
import { curlCommand } from "./curl.js";
import { clearErrors, guarded } from "./errors.js";
import { exampleInUse, fields, loadChoices, useExample } from "./form.js";
import { listPlans, showOpenPlan } from "./plans.js";

const byId = (id) => document.getElementById(id);
const signIn = byId("sign-in");
const hasModel = () => fields().some(([name]) => name === "model");
let running = null;

function showProgress(stage, done) {
  byId("stage").textContent = `${stage[0].toUpperCase()}${stage.slice(1)}…`;
  if (Number.isFinite(done)) byId("bar").value = done;
  else byId("bar").removeAttribute("value");
}

function setRunning(controller) {
  running = controller;
  byId("progress").hidden = !running;
  byId("submit").ariaDisabled = running ? "true" : null;
}

async function submit() {
  if (running) return;
  clearErrors();
  if (!hasModel()) throw new Fault("Choose a model, or use the example.", "model");
  if (!byId("devices").value.trim()) throw new Fault("Pick a preset, or describe your devices.", "devices");
  setRunning(new AbortController());
  showProgress("uploading");
  const id = await partition(fields(), showProgress, running.signal).finally(() => setRunning(null));
  if (!id) return byId("submit").focus();
  await listPlans();
  if (location.hash !== `#${id}`) history.pushState(null, "", `#${id}`);
  await guarded(showOpenPlan, "result")();
}

function showCommand() {
  byId("command").hidden = !hasModel();
  byId("curl").textContent = curlCommand(fields(), exampleInUse(), Boolean(signIn));
  byId("copy").textContent = "Copy";
}

async function copyCommand() {
  // Plain HTTP has no clipboard API, except on localhost.
  const copied = await navigator.clipboard?.writeText(byId("curl").textContent).then(() => true, () => false);
  if (!copied) getSelection().selectAllChildren(byId("curl"));
  byId("copy").textContent = copied || document.execCommand("copy") ? "Copied" : "Selected: copy it now";
}

async function start() {
  await Promise.all([loadChoices(), listPlans()]);
  byId("fields").disabled = byId("try").disabled = false;
  await guarded(showOpenPlan, "result")();
}

byId("request").addEventListener("input", showCommand);
byId("request").addEventListener("submit", guarded((event) => {
  event.preventDefault();
  return submit();
}));
byId("try").addEventListener("click", guarded(() => useExample().then(submit)));
byId("cancel").addEventListener("click", () => running?.abort());
byId("copy").addEventListener("click", copyCommand);
signIn?.addEventListener("submit", guarded((event) => {
  event.preventDefault();
  clearErrors();
  setToken(byId("token").value.trim());
  return start();
}));

if (signIn) byId("token").value = token();
if (signIn && !token()) byId("token").focus();
else guarded(start)();
