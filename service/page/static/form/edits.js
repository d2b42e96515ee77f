// Applies a piece of advice, or the settings of a sweep's row, to a draft.

import { post } from "../api.js";
import { linesOf, withValues } from "./draft.js";
import { contentOf, optionEntries } from "./files.js";

const asTyped = (value) => (Array.isArray(value) ? value.join("\n") : String(value || ""));

async function withEditedDevices(old, query, more = []) {
  return withValues(old, { devices: await post(`page/devices${query}`, [["devices", old.values.devices ?? ""], ...more]) });
}

/** Adds NAME=VALUE lines to a field. Each replaces the line that has the same name, if there is one. */
function withLines(old, field, added) {
  const nameOf = (line) => line.replace(/\s*=[^=]*$/, "");
  const kept = linesOf(old.values[field]).filter((line) => !added.map(nameOf).includes(nameOf(line)));
  return withValues(old, { [field]: asTyped([...kept, ...added]) });
}

export function withAdvice(old, { change, add_options, set_options }) {
  let next = withValues(old, Object.fromEntries(Object.entries(set_options).map(([field, value]) => [field, asTyped(value)])));
  for (const [field, added] of Object.entries(add_options)) next = withLines(next, field, added);
  return change ? withEditedDevices(next, `?${new URLSearchParams({ change: JSON.stringify(change) })}`) : next;
}

export function withSettings(old, settings) {
  const lines = Object.entries(settings).map(([name, value]) => `${name}=${value}`);
  const dims = lines.filter((line) => line.startsWith("dim."));
  const next = withLines(old, "dim", dims.map((line) => line.slice("dim.".length)));
  // A link's other figure may come from a cost table.
  const tables = optionEntries(old.files).map((entry) => [entry.role, contentOf(entry)]);
  return dims.length === lines.length ? next : withEditedDevices(next, "", [...lines.map((line) => ["vary", line]), ...tables]);
}
