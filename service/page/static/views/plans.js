// The list of stored plans, newest first.

import { byId, element, named, note, rowButton } from "../dom.js";
import { guarded } from "../errors.js";
import { moment, shortId } from "../figures.js";
import { focusHeading, go, route } from "../router.js";
import { deletePlan, detailsOf, fetchSummaries, resultOf, titleOf } from "./plan_summaries.js";
import { listJobs } from "./running.js";

const FIRST_PAGE = "v1/partitions?limit=20";
let olderPage = null;

const ticked = () => [...byId("plans").querySelectorAll(":checked")].map(({ value }) => value);

function row(plan, checked) {
  const about = `${titleOf(plan.id, plan)}, ${shortId(plan.id)}`;
  const [time, subgraphs] = resultOf(plan);
  const link = element("a", { href: `#${plan.id}` }, named(titleOf(plan.id, plan)));
  const made = element("small", { className: "muted" }, `${shortId(plan.id)} · ${moment(plan.created)}`);
  const removal = rowButton("Delete", about, guarded(async () => {
    if (!(await deletePlan(plan.id))) return;
    byId(`plan-${plan.id}`)?.remove();
    byId("plans-title").focus();
    return byId("plans").children.length ? showControls() : listPlans(FIRST_PAGE);
  }, "result"));
  return element(
    "li",
    { id: `plan-${plan.id}` },
    element("input", { type: "checkbox", value: plan.id, checked, ariaLabel: `Diff ${about}` }),
    element("div", {}, link, " ", made, note(...detailsOf(plan))),
    element("div", { className: "result" }, time, note(subgraphs)),
    removal,
  );
}

function showControls() {
  const ready = ticked().length === 2;
  byId("older").hidden = !olderPage;
  byId("stored").hidden = !byId("plans").children.length;
  byId("blank").hidden = !byId("stored").hidden;
  byId("diff").ariaDisabled = ready ? null : "true";
  byId("diff").textContent = ready ? "Diff the two plans" : "Tick two plans to diff them";
}

async function listPlans(page) {
  const { items, next } = await fetchSummaries(page);
  const kept = ticked();
  if (page === FIRST_PAGE) byId("plans").replaceChildren();
  byId("plans").append(...items.filter(({ id }) => !byId(`plan-${id}`)).map((plan) => row(plan, kept.includes(plan.id))));
  olderPage = next;
  showControls();
}

route(/^$/, async (signal) => {
  await listPlans(FIRST_PAGE);
  signal.throwIfAborted();
  byId("plans-view").hidden = false;
  await listJobs();
});
byId("home").addEventListener("click", async (event) => {
  event.preventDefault();
  await go("");
  focusHeading(byId("plans-title"));
});
byId("plans").addEventListener("change", showControls);
byId("diff").addEventListener("click", () => ticked().length === 2 && go(ticked().reverse().join("..")));
byId("older").addEventListener("click", guarded(() => listPlans(olderPage), "result"));
addEventListener("jobsended", guarded(() => listPlans(FIRST_PAGE), "result"));
