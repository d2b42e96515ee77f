// The open plan: its report in a frame, its gates' results, and its downloads.

import { getText, token } from "../api.js";
import { byId, element, named } from "../dom.js";
import { save } from "../downloads.js";
import { FLAG, LABELS, guarded, flagsAsLabels } from "../errors.js";
import { replaceDraft } from "../form/undo.js";
import { browserStorage } from "../storage.js";
import { focusHeading, go, route } from "../router.js";
import { deletePlan, detailsOf, summaryOf, titleOf } from "./plan_summaries.js";

let openId = null;

/** The draft that made the open plan, and its gates' results, if this browser made it. */
export const openPlanRequest = () => browserStorage.get(`made:${openId}`);
export const reportWindow = () => byId("frame").firstChild?.contentWindow;

function verdict({ gate, passed, message }) {
  const word = element("strong", { className: passed ? "good" : "error" }, `${passed ? "Passed" : "Failed"} ${gate}: `);
  return element("li", {}, word, flagsAsLabels(message));
}

function showToolbar(id, plan) {
  byId("plan-title").replaceChildren(named(titleOf(id, plan)));
  byId("plan-facts").replaceChildren(...(plan ? detailsOf(plan) : []));
  byId("edit").hidden = !openPlanRequest();
  byId("verdicts").replaceChildren(...(openPlanRequest()?.gates ?? []).map(verdict));
  for (const link of byId("toolbar").querySelectorAll("a")) {
    link.href = `v1/partitions/${id}${link.dataset.path}`;
    link.download = { "/bundle": `${id}.zip`, "/report": `${id}.html` }[link.dataset.path] ?? "plan.json";
  }
}

route(/^#([0-9a-f]+)$/, async (signal, id) => {
  byId("frame").replaceChildren();
  const plan = await summaryOf(id);
  signal.throwIfAborted();
  openId = id;
  showToolbar(id, plan);
  byId("plan-view").hidden = byId("waiting").hidden = false;
  focusHeading(byId("plan-title"));
  const report = await getText(`v1/partitions/${id}/report`).catch((error) => {
    signal.throwIfAborted();
    byId("waiting").hidden = true;
    // After any other failure of the report, the bundle can still be had.
    byId("plan-view").hidden = error.code === "plan-not-found";
    throw error;
  });
  signal.throwIfAborted();
  // The sandbox gives the report an origin of its own, from which the token is out of reach. Printing is a modal.
  const frame = element("iframe", { title: "Report", sandbox: "allow-scripts allow-modals", srcdoc: report });
  frame.addEventListener("load", () => frame.contentWindow.postMessage({ flag: FLAG, labels: LABELS }, "*"));
  byId("frame").replaceChildren(frame);
  byId("waiting").hidden = true;
});

// Without a token, the browser streams the file to disk by itself.
async function downloadWithToken(event) {
  const link = event.target.closest("a");
  if (!link || !token()) return;
  event.preventDefault();
  if (link.ariaDisabled) return;
  link.ariaDisabled = "true";
  await save(link.href, link.download).finally(() => (link.ariaDisabled = null));
}

byId("toolbar").addEventListener("click", guarded(downloadWithToken, "result"));
byId("print").addEventListener("click", () => reportWindow()?.postMessage("print", "*"));
byId("delete").addEventListener("click", guarded(async () => (await deletePlan(openId)) && go(""), "result"));
byId("edit").addEventListener("click", guarded(() => {
  replaceDraft(openPlanRequest().draft, "The plan's request replaced the form.");
  byId("model").focus();
}));
