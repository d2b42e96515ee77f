// Follows a piece of advice when its button in the report's frame is pressed.

import { guarded } from "../errors.js";
import { draft } from "../form/draft.js";
import { withAdvice } from "../form/edits.js";
import { replaceDraft } from "../form/undo.js";
import { partitionWith } from "../work/jobs.js";
import { openPlanRequest, reportWindow } from "./plan.js";

const ELSEWHERE = "This plan was made elsewhere, so only the form has changed. Check it, and then partition.";

addEventListener("message", guarded(async ({ source, data: advice }) => {
  if (source !== reportWindow()) return;
  const made = openPlanRequest();
  const next = await withAdvice(made?.draft ?? draft(), advice);
  return made ? partitionWith(next, `Applied: ${advice.title}.`) : replaceDraft(next, ELSEWHERE);
}));
