// The list of stored plans, and the one that is open. The address's fragment holds its id.

import { getBlob, getJson, getText, token } from "./api.js";
import { clearErrors, guarded } from "./errors.js";

const FIRST_PAGE = "v1/partitions?limit=10";
const BLOB_LIFE_MS = 60_000;

const byId = (id) => document.getElementById(id);
const names = new Map();
const milliseconds = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
let olderPage = null;
let openings = 0;

const openId = () => /^#([0-9a-f]+)$/.exec(location.hash)?.[1];

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function listItem(plan) {
  const time = plan.objective === "latency" ? plan.predicted.latency_ms : plan.predicted.period_ms;
  const timed = plan.predicted.basis === "assumed" ? "" : `${milliseconds.format(time)} ms · `;
  const subgraphs = `${plan.subgraphs} subgraph${plan.subgraphs === 1 ? "" : "s"}`;
  names.set(plan.id, plan.model_name);
  const link = element(
    "a",
    { href: `#${plan.id}` },
    element("bdi", {}, plan.model_name || `Plan ${plan.id.slice(0, 8)}`),
    element("span", {}, `${timed}${subgraphs} · ${plan.partitioner}`),
    element("span", {}, `${dates.format(new Date(plan.created))} · ${plan.instances.slice(0, 4).join(", ")}`),
  );
  if (plan.instances.length > 4) link.lastChild.append("…");
  return element("li", {}, link);
}

export async function listPlans(page = FIRST_PAGE) {
  const { items, next } = await getJson(page);
  if (page === FIRST_PAGE) byId("plans").replaceChildren();
  byId("plans").append(...items.map(listItem));
  olderPage = next?.replace(/^\//, "");
  byId("older").hidden = !next;
  byId("history").hidden = !byId("plans").children.length;
  markOpenPlan();
}

function markOpenPlan() {
  for (const link of byId("plans").querySelectorAll("a")) link.setAttribute("aria-current", link.hash === location.hash);
}

export async function showOpenPlan() {
  const id = openId();
  const opening = ++openings;
  clearErrors(document.querySelector("main"));
  markOpenPlan();
  byId("blank").hidden = Boolean(id);
  byId("toolbar").hidden = byId("waiting").hidden = !id;
  byId("frame").hidden = true;
  if (!id) return;
  byId("plan-title").textContent = names.get(id) || `Plan ${id.slice(0, 8)}`;
  byId("plan-title").focus();
  for (const link of byId("toolbar").querySelectorAll("a")) {
    link.href = `v1/partitions/${id}${link.dataset.path}`;
    link.download = { "/bundle": `${id}.zip`, "/report": `${id}.html` }[link.dataset.path] ?? "plan.json";
  }
  try {
    const report = await getText(`v1/partitions/${id}/report`);
    if (opening !== openings) return;
    // The sandbox gives the report an origin of its own, from which the token is out of reach.
    const frame = element("iframe", { title: "Report", sandbox: "allow-scripts", srcdoc: report });
    byId("frame").replaceChildren(frame);
    byId("frame").hidden = false;
    byId("waiting").hidden = true;
    byId("toolbar").scrollIntoView();
  } catch (error) {
    if (opening !== openings) return;
    byId("waiting").hidden = true;
    // After any other failure of the report, the bundle can still be had.
    byId("toolbar").hidden = error.code === "plan-not-found";
    throw error;
  }
}

// A link can't send a token. Without one, the browser streams the file to disk by itself.
async function downloadWithToken(event) {
  const link = event.target.closest("a");
  if (!link || !token()) return;
  event.preventDefault();
  if (link.ariaDisabled) return;
  link.ariaDisabled = "true";
  try {
    const { href, download } = link;
    const address = URL.createObjectURL(await getBlob(href));
    element("a", { href: address, download }).click();
    setTimeout(() => URL.revokeObjectURL(address), BLOB_LIFE_MS);
  } finally {
    link.ariaDisabled = null;
  }
}

byId("toolbar").addEventListener("click", guarded(downloadWithToken, "result"));
byId("older").addEventListener("click", guarded(() => listPlans(olderPage)));
addEventListener("hashchange", guarded(showOpenPlan, "result"));
