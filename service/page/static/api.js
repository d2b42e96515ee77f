// The HTTP API. Addresses are relative, so the page also works behind a proxy's prefix.

const TOKEN_KEY = "partita-token";
const POLL_MS = { first: 40, longest: 500 };
const UNREACHABLE = "The server can't be reached. Check that it is running, and try again.";

/** A failure, with the request's field at fault if there is one. */
export class Fault extends Error {
  constructor(message, field, code) {
    super(message);
    this.field = field;
    this.code = code;
  }
}

export const token = () => sessionStorage.getItem(TOKEN_KEY) ?? "";
export const setToken = (value) => sessionStorage.setItem(TOKEN_KEY, value);

function credentials() {
  // A header takes bytes, and the server compares them with its token in UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(token()));
  return bytes ? { Authorization: `Bearer ${bytes}` } : {};
}

function faultOf(status, body) {
  if (status === 401) return new Fault("The token is wrong. Use the server's PARTITA_TOKEN.", "token");
  try {
    const problem = JSON.parse(body);
    if (problem.detail) return new Fault(problem.detail, problem.field, problem.code);
  } catch {
    // A proxy's own error page isn't JSON.
  }
  return new Fault(`The server answered with status ${status}.`);
}

export async function call(path, method = "GET") {
  const reply = await fetch(path, { method, headers: credentials() }).catch(() => {
    throw new Fault(UNREACHABLE);
  });
  if (!reply.ok) throw faultOf(reply.status, await reply.text());
  return reply;
}

export const getJson = async (path) => (await call(path)).json();
export const getText = async (path) => (await call(path)).text();
export const getBlob = async (path) => (await call(path)).blob();

/** The plan's id, or null if `signal` cancelled it. `fields` are [name, text or File] pairs. */
export async function partition(fields, onProgress, signal) {
  let job = await upload(fields, onProgress, signal);
  for (let pause = POLL_MS.first; job && !job.ended; pause = Math.min(pause * 1.5, POLL_MS.longest)) {
    onProgress(job.stage ?? job.state, job.done);
    await new Promise((resume) => setTimeout(resume, pause));
    job = await (await call(`v1/jobs/${job.id}`, signal.aborted ? "DELETE" : "GET")).json();
  }
  if (job?.problem && job.state !== "cancelled") throw new Fault(job.problem.detail, job.problem.field);
  return job?.plan_id ?? null;
}

// fetch() can't tell how far an upload has come.
function upload(fields, onProgress, signal) {
  const form = new FormData();
  for (const [name, value] of fields) form.append(name, value);
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    const abort = () => request.abort();
    request.open("POST", "v1/partitions");
    for (const header of Object.entries({ ...credentials(), Prefer: "respond-async" })) {
      request.setRequestHeader(...header);
    }
    request.upload.onprogress = (event) => onProgress("uploading", event.loaded / event.total);
    // Once the body is sent a job may exist, and only its id can cancel it.
    request.upload.onload = () => signal.removeEventListener("abort", abort);
    request.onabort = () => resolve(null);
    request.onerror = () => reject(new Fault(`${UNREACHABLE} If a file has changed on disk, choose it again.`));
    request.onload = () =>
      request.status === 202
        ? resolve(JSON.parse(request.responseText))
        : reject(faultOf(request.status, request.responseText));
    signal.addEventListener("abort", abort);
    request.send(form);
  });
}
