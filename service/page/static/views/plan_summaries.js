// Fetches the summaries of stored plans, and puts into words what tells one plan from another.

import { getJson, remove } from "../api.js";
import { joined, named } from "../dom.js";
import { counted, duration, shortId } from "../figures.js";
import { browserStorage } from "../storage.js";

const MOST_NAMES = 4;
const seen = new Map();

const some = (names) => [...joined(names.slice(0, MOST_NAMES).map(named), ", "), names.length > MOST_NAMES ? ", …" : ""];
const settings = (values) => Object.entries(values).map(([name, value]) => `${name}=${value}`);

export async function fetchSummaries(page) {
  const { items, next } = await getJson(page);
  for (const plan of items) seen.set(plan.id, plan);
  return { items, next: next?.replace(/^\//, "") };
}

/** The plan's summary, or undefined if the plan is older than the pages of the list that have been read. */
export async function summaryOf(id) {
  if (!seen.has(id)) await fetchSummaries("v1/partitions?limit=50");
  return seen.get(id);
}

export const titleOf = (id, plan) => plan?.model_name || `Plan ${shortId(id)}`;

function sizesOf({ shapes, assume, up_to, values, variants }) {
  const varied = Object.entries(variants).map(([name, dims]) => `${name} (${settings(dims).join(", ")})`);
  const lists = {
    inputs: varied.length ? [] : shapes.map((shape) => shape.map((size) => size ?? "?").join("×")),
    variants: varied,
    "priced at": settings(assume),
    "up to": settings(up_to),
    with: settings(values),
  };
  return Object.entries(lists).filter(([, list]) => list.length).map(([label, list]) => [`${label} `, ...some(list)]);
}

export function detailsOf(plan) {
  const details = [["on ", ...some(plan.instances)], ...(plan.sizes ? sizesOf(plan.sizes) : [])];
  return joined([...details, `${plan.partitioner} for ${plan.objective}`], " · ").flat();
}

/** The plan's time and its number of subgraphs. A time from assumed speeds says nothing of a device, and is left out. */
export function resultOf({ objective, predicted, subgraphs }) {
  const time = objective === "latency" ? `latency ${duration(predicted.latency_ms)}` : `period ${duration(predicted.period_ms)}`;
  return [predicted.basis === "assumed" ? "" : time, counted(subgraphs, "subgraph")];
}

/** Asks the user, deletes the plan if they agree, and says whether they did. */
export async function deletePlan(id) {
  if (!confirm(`Delete the plan ${shortId(id)} and its bundle from the server? Its uploaded model stays.`)) return false;
  await remove(`v1/partitions/${id}`).catch((error) => {
    if (error.code !== "plan-not-found") throw error;
  });
  browserStorage.forget(`made:${id}`);
  return true;
}
