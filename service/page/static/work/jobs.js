// Starts a job, and follows it to its result through reloads, lost replies and restarts of the server.

import { PageError, getJson, post, remove } from "../api.js";
import { draft } from "../form/draft.js";
import { replaceDraft } from "../form/undo.js";
import { browserStorage, tabStorage } from "../storage.js";
import { go } from "../router.js";
import { listJobs } from "../views/running.js";
import { requireIdle, showProgress, withProgress } from "./progress.js";
import { send } from "./requests.js";

const POLL_MS = { first: 40, longest: 500 };

async function ended(id, signal) {
  for (let pause = POLL_MS.first; ; pause = Math.min(pause * 1.5, POLL_MS.longest)) {
    await new Promise((resume) => setTimeout(resume, pause));
    try {
      if (signal.aborted) await remove(`v1/jobs/${id}`);
      const job = await getJson(`v1/jobs/${id}`);
      if (job.ended) return job;
      showProgress(job.stage ?? job.state, job.done);
    } catch (error) {
      if (error.code === "job-not-found") tabStorage.forget("job");
      if (!error.isTemporary || signal.aborted) throw error;
      showProgress("waiting for the server");
    }
  }
}

/** Waits for the job, and gives the address of its result unless it was cancelled. A plan that fails a gate has one too. */
async function follow(signal) {
  const { id, sent } = tabStorage.get("job");
  const job = await ended(id, signal);
  const address = job.sweep ? `sweep-${id}` : job.plan_id;
  tabStorage.forget("job");
  if (address) browserStorage.set(`made:${address}`, { draft: sent, gates: job.gates });
  else if (job.problem) throw new PageError(job.problem.detail, job.problem.field);
  return address;
}

async function openResult(work) {
  const address = await withProgress(work);
  if (address) await go(address);
}

const startJob = (path, without) => openResult(async (signal) => {
  const sent = draft();
  // Without the signal: once the request has left, only the job's id can cancel it.
  const submit = (fields) => post(path, fields, { headers: { Prefer: "respond-async" } });
  tabStorage.set("job", { id: (await send(sent, without, signal, submit)).id, sent });
  listJobs();
  return follow(signal);
});

export const partition = () => startJob("v1/partitions", ["sweep"]);
export const resumeJob = () => tabStorage.get("job") && openResult(follow);

export function partitionWith(next, notice) {
  requireIdle();
  replaceDraft(next, notice);
  return partition();
}

export function sweep() {
  if (!draft().values.vary?.trim()) throw new PageError("Say what to vary, such as npu.count=1,2,4.", "vary");
  return startJob("v1/sweeps", []);
}
