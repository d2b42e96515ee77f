// Sends a draft. The model is uploaded once and then named by its digest, which also outlives a reload.

import { PageError, post } from "../api.js";
import { typedFields } from "../form/draft.js";
import { listFiles } from "../form/file_list.js";
import { contentOf, digestKey, fileOf, isLost, lostFileError, modelEntries, optionEntries } from "../form/files.js";
import { ROLES } from "../form/roles.js";
import { browserStorage } from "../storage.js";
import { showProgress } from "./progress.js";

async function check({ files, values }) {
  if (!files.some(({ role }) => role === "model")) {
    throw new PageError(`Choose a model, or ${files.length ? "give a file that role" : "use the example"}.`, "model");
  }
  if (!values.devices?.trim()) throw new PageError("Pick a preset, or describe your devices.", "devices");
  for (const entry of [...modelEntries(files), ...optionEntries(files)]) {
    if (isLost(entry, files)) throw lostFileError(entry);
    // Chromium refuses to read a file that has changed, and the server's copy of it would be out of date.
    await fileOf(entry)?.slice(0, 1).arrayBuffer().catch(() => {
      throw new PageError(`${entry.name} has changed on disk, or is gone. Choose it again.`, "model");
    });
  }
}

async function upload(files, signal) {
  const fields = modelEntries(files).map((entry) => [entry.role, fileOf(entry)]);
  const { digest } = await post("v1/models", fields, { signal, onProgress: (done) => showProgress("uploading", done) });
  browserStorage.set(digestKey(files), digest);
  return digest;
}

/** Uploads the model if need be, and calls `submit` with the request's fields, but for the groups in `without`. */
export async function send(sent, without, signal, submit) {
  await check(sent);
  const known = browserStorage.get(digestKey(sent.files));
  const optionFiles = optionEntries(sent.files)
    .filter(({ role }) => !without.includes(ROLES.find(({ name }) => name === role).group))
    .map((entry) => [entry.role, contentOf(entry)]);
  try {
    return await submit([["model", known ?? (await upload(sent.files, signal))], ...optionFiles, ...typedFields(sent, without)]);
  } catch (error) {
    if (!known || error.code !== "model-not-found") throw error;
    browserStorage.forget(digestKey(sent.files));
    listFiles();
    return send(sent, without, signal, submit);
  }
}
