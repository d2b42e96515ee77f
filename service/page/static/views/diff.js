// Shows what changed from one stored plan to another.

import { getJson } from "../api.js";
import { element, named, note, table } from "../dom.js";
import { flagsAsLabels } from "../errors.js";
import { ASSUMED_TIMES, duration, number, reached, shortId, signed } from "../figures.js";
import { route, showTables } from "../router.js";
import { detailsOf, summaryOf, titleOf } from "./plan_summaries.js";

const TIMES = {
  latency_ms: "Latency",
  period_ms: "Period",
  node_ms: "Time in nodes",
  launch_ms: "Time in launches",
  transfer_ms: "Time in transfers",
};
const OPEN_ROWS = 200;

function totals({ before, after }) {
  const times = Object.entries(TIMES).map(([key, label]) =>
    [label, duration(before[key]), duration(after[key]), `${signed(after[key] - before[key])} ms`]);
  const subgraphs = ["Subgraphs", number(before.subgraphs), number(after.subgraphs), signed(after.subgraphs - before.subgraphs)];
  const accuracy = before.accuracy || after.accuracy ? [["Accuracy", reached(before.accuracy), reached(after.accuracy), ""]] : [];
  return table(["Figure", "Before", "After", "Change"], [...times, subgraphs, ...accuracy]);
}

function movedRow({ before, after, reason, earlier_reason }) {
  const clause = (when, why) => why && element("p", {}, `${when}, `, named(why.device), `: ${flagsAsLabels(why.message)}`);
  const name = before.name === after.name ? [named(after.name)] : [named(before.name), " → ", named(after.name)];
  const why = element("div", {}, clause("Before", earlier_reason), clause("After", reason));
  const move = [after.op, before.instance, after.instance].map(named);
  return [element("span", {}, ...name), ...move, `${signed(after.ms - before.ms)} ms`, why];
}

function nodeTable(verb, headings, rows) {
  const summary = element("summary", {}, `${verb} nodes (${number(rows.length)})`);
  return rows.length > 0 && element("details", { open: rows.length <= OPEN_ROWS }, summary, table(headings, rows));
}

function sections(difference) {
  const change = ({ before, after }) => Math.abs(after.ms - before.ms);
  const moved = difference.moved.sort((a, b) => change(b) - change(a)).map(movedRow);
  const placed = (nodes) => nodes.map(({ name, op, instance, ms }) => [named(name), named(op), named(instance), duration(ms)]);
  const counts = ["moved", "added", "removed"].map((verb) => `${number(difference[verb].length)} ${verb}`);
  return [
    (difference.before.assumed_times || difference.after.assumed_times) && note(ASSUMED_TIMES),
    totals(difference),
    element("p", {}, `Nodes: ${counts.join(", ")}, ${number(difference.stayed)} stayed.`),
    nodeTable("Moved", ["Node", "Operator", "From", "To", "Change", "Why not on the other"], moved),
    nodeTable("Added", ["Node", "Operator", "On", "Time"], placed(difference.added)),
    nodeTable("Removed", ["Node", "Operator", "Was on", "Time"], placed(difference.removed)),
  ];
}

async function side(label, id) {
  const plan = await summaryOf(id);
  const link = element("a", { href: `#${id}` }, named(titleOf(id, plan)));
  const details = element("span", { className: "muted" }, ` ${shortId(id)} `, ...(plan ? detailsOf(plan) : []));
  return element("p", {}, `${label}: `, link, details);
}

route(/^#([0-9a-f]+)\.\.([0-9a-f]+)$/, async (signal, before, after) => {
  const sides = element("div", {}, await side("Before", before), await side("After", after));
  const waiting = note("Matching the nodes…");
  sides.append(element("a", { href: `#${after}..${before}` }, "Swap them"));
  signal.throwIfAborted();
  showTables("What changed between two plans", sides, waiting);
  const difference = await getJson(`v1/partitions/${before}/diff/${after}`).catch((error) => {
    waiting.remove();
    throw error;
  });
  const variants = Object.entries(difference.variants ?? {});
  const byVariant = variants.flatMap(([name, each]) => [element("h3", {}, "Variant ", named(name)), ...sections(each)]);
  waiting.replaceWith(...(variants.length ? byVariant : sections(difference)).filter(Boolean));
});
