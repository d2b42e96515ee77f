// Shows the rows of a sweep. They are in its job, which the server keeps for some days.

import { getJson } from "../api.js";
import { element, joined, named, note, rowButton, table } from "../dom.js";
import { save } from "../downloads.js";
import { guarded, flagsAsLabels } from "../errors.js";
import { ASSUMED_TIMES, counted, duration, number, size } from "../figures.js";
import { withValues } from "../form/draft.js";
import { withSettings } from "../form/edits.js";
import { browserStorage } from "../storage.js";
import { route, showTables } from "../router.js";
import { partitionWith } from "../work/jobs.js";

const HEADINGS = ["Latency", "Period", "Subgraphs", "Instances used", "Result", ""];

const valueText = (name, value) => (/^(?!dim\.).*_bytes$/.test(name) ? size(value) : String(value));
const settingsText = (settings) =>
  Object.entries(settings).map(([name, value]) => `${name}=${valueText(name, value)}`).join(", ");

function verdict({ rows, least, has_gates }) {
  if (rows.every(({ error }) => error)) return ["No point has a plan."];
  if (!least.length) return ["No point meets the gates."];
  const points = least.map((settings) => element("strong", {}, named(settingsText(settings))));
  return [`The least hardware that ${has_gates ? "meets the gates" : "has a plan"}: `, ...joined(points, "; "), "."];
}

function figures({ error, latency_ms, period_ms, subgraphs, instances_used }) {
  return error ? Array(4).fill("–") : [duration(latency_ms), duration(period_ms), number(subgraphs), number(instances_used)];
}

function remark({ has_gates, least }, { settings, error, failed_gates, planned_at }) {
  if (error) return element("details", {}, element("summary", {}, "No plan"), note(flagsAsLabels(error)));
  const gates = failed_gates.length
    ? element("span", { className: "error" }, `Fails ${failed_gates.join(", ")}`)
    : has_gates && element("span", { className: "good" }, "Meets the gates");
  const isLeast = least.some((each) => JSON.stringify(each) === JSON.stringify(settings));
  const borrowed = planned_at && note("With the plan of ", named(settingsText(planned_at)));
  return element("div", {}, ...joined([gates, isLeast && element("strong", {}, "Least")], " · "), borrowed);
}

async function planAt(sent, { partitioner, objective }, row) {
  const next = await withSettings(withValues(sent, { partitioner, objective }), row.settings);
  await partitionWith(next, `The form now has ${settingsText(row.settings)}.`);
}

route(/^#sweep-([0-9a-f]+)$/, async (signal, id) => {
  const { sweep, model_name, state } = await getJson(`v1/jobs/${id}`);
  const sent = browserStorage.get(`made:sweep-${id}`)?.draft;
  const title = element("span", {}, "Sweep of ", named(model_name || "a model"));
  signal.throwIfAborted();
  if (!sweep) return showTables(title, note(`It has no rows. Its job's state is “${state}”.`));
  const rows = sweep.rows.map((row) => [
    ...Object.entries(row.settings).map(([name, value]) => valueText(name, value)),
    ...figures(row),
    remark(sweep, row),
    sent && !row.error && rowButton("Partition", `at ${settingsText(row.settings)}`, guarded(() => planAt(sent, sweep, row))),
  ]);
  const onclick = guarded(() => save(`v1/jobs/${id}/result`, "sweep.html", { Accept: "text/html" }), "result");
  showTables(
    title,
    element("p", {}, ...verdict(sweep)),
    note(`${counted(rows.length, "point")}, planned by ${sweep.partitioner} for ${sweep.objective}.`),
    sweep.basis === "assumed" && note(ASSUMED_TIMES),
    table([...sweep.varied.map(({ name }) => named(name)), ...HEADINGS], rows),
    element("p", {}, element("button", { onclick }, "Save with a plot")),
    ...sweep.warnings.map((warning) => note(flagsAsLabels(warning))),
  );
});
