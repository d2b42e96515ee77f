// Runs every strategy on the form's request, and shows the results as a table.

import { post } from "../api.js";
import { element, named, note, rowButton, table } from "../dom.js";
import { guarded, flagsAsLabels } from "../errors.js";
import { ASSUMED_TIMES, duration, number, reached, size } from "../figures.js";
import { draft, withValues } from "../form/draft.js";
import { tabStorage } from "../storage.js";
import { go, route, showTables } from "../router.js";
import { partitionWith } from "../work/jobs.js";
import { showProgress, withProgress } from "../work/progress.js";
import { send } from "../work/requests.js";

const HEADINGS = ["Strategy", "Latency", "Period", "Subgraphs", "Fallback nodes", "Handed over", "Planning", ""];

export async function compare() {
  const sent = draft();
  const comparison = await withProgress((signal) => send(sent, ["gates", "sweep"], signal, (fields) => {
    showProgress("trying every strategy");
    return post("v1/comparisons", fields, { signal });
  }));
  if (!comparison) return;
  tabStorage.set("comparison", { comparison, sent });
  await go("comparison");
}

function cells(figures) {
  if (!figures) return Array(5).fill("–");
  const { latency_ms, period_ms, subgraphs, fallback_nodes, moved_bytes } = figures;
  return [duration(latency_ms), duration(period_ms), number(subgraphs), number(fallback_nodes), size(moved_bytes)];
}

function planWith(sent, partitioner) {
  // A plug-in's options are for the strategy that the form named.
  const own = partitioner === sent.values.partitioner ? {} : { partitioner_option: "" };
  return partitionWith(withValues(sent, { partitioner, ...own }), `The strategy is now ${partitioner}.`);
}

route(/^#comparison$/, () => {
  const { comparison, sent } = tabStorage.get("comparison") ?? {};
  if (!comparison) return showTables("Strategies", note("“Compare strategies” tries each one on the form's request."));
  const rows = comparison.results.map(({ partitioner, figures, planning_s }) => [
    element(partitioner === comparison.best ? "strong" : "span", {}, partitioner),
    ...cells(figures),
    `${planning_s.toFixed(2)} s`,
    figures && rowButton("Partition", `with ${partitioner}`, guarded(() => planWith(sent, partitioner))),
  ]);
  if (comparison.fallback_alone) rows.push(["The fallback alone", ...cells(comparison.fallback_alone), "", ""]);
  const { objective, best, lower_bound_ms } = comparison;
  showTables(
    element("span", {}, "Strategies for ", named(sent.files.find(({ role }) => role === "model").name)),
    element("p", {}, `Best for ${objective}: ${best}. No plan is below ${duration(lower_bound_ms)}.`),
    comparison.basis === "assumed" && note(ASSUMED_TIMES),
    table(HEADINGS, rows),
    ...comparison.results.map(({ partitioner, accuracy }) => accuracy && note(`Accuracy with ${partitioner}: ${reached(accuracy)}.`)),
    ...comparison.results.map(({ partitioner, error }) => error && note(`${partitioner}: ${flagsAsLabels(error)}`)),
  );
});
