// The HTTP API. Addresses are relative, so the page also works behind a proxy's prefix.

const TOKEN_KEY = "partita-token";
const UNREACHABLE = "The server can't be reached. Check that it is running, and try again.";

/** A failure, with the request's field at fault if there is one. */
export class PageError extends Error {
  constructor(message, field, code, status) {
    super(message);
    Object.assign(this, { field, code, status });
  }

  /** Whether the same call may work later. */
  get isTemporary() {
    return this.code === "unreachable" || this.status >= 500;
  }
}

export const token = () => sessionStorage.getItem(TOKEN_KEY) ?? "";
export const setToken = (value) => sessionStorage.setItem(TOKEN_KEY, value);

function credentials() {
  // A header takes bytes, and the server compares them with its token in UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(token()));
  return bytes ? { Authorization: `Bearer ${bytes}` } : {};
}

function errorFromReply(status, body) {
  if (status === 401) return new PageError("The token is wrong. Use the server's PARTITA_TOKEN.", "token");
  try {
    const problem = JSON.parse(body);
    if (problem.detail) return new PageError(problem.detail, problem.field, problem.code, status);
  } catch {
    // A proxy's own error page isn't JSON.
  }
  return new PageError(`The server answered with status ${status}.`, null, null, status);
}

/** Sends a request, and reads the reply with its method named `as`. The connection may also break while it does. */
async function call(path, as, method = "GET", headers = {}) {
  try {
    const reply = await fetch(path, { method, headers: { ...credentials(), ...headers } });
    if (!reply.ok) throw errorFromReply(reply.status, await reply.text());
    return await reply[as]();
  } catch (error) {
    throw error instanceof PageError ? error : new PageError(UNREACHABLE, null, "unreachable");
  }
}

export const getJson = (path) => call(path, "json");
export const getText = (path) => call(path, "text");
export const getBlob = (path, headers) => call(path, "blob", "GET", headers);
export const remove = (path) => call(path, "text", "DELETE");

/** Posts [name, text or File] pairs, and gives the reply's JSON. fetch() can't tell how far an upload has come. */
export function post(path, fields, { signal, onProgress, headers } = {}) {
  const form = new FormData();
  for (const [name, value] of fields) form.append(name, value);
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    signal?.throwIfAborted();
    signal?.addEventListener("abort", () => request.abort());
    request.open("POST", path);
    request.responseType = "json";
    for (const header of Object.entries({ ...credentials(), ...headers })) request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress?.(event.loaded / event.total);
    request.onabort = () => reject(signal.reason);
    request.onerror = () => reject(new PageError(UNREACHABLE, null, "unreachable"));
    request.onload = () =>
      request.status < 300
        ? resolve(request.response)
        : reject(errorFromReply(request.status, JSON.stringify(request.response)));
    request.send(form);
  });
}
