// The files of a draft. An entry only describes its file: the content is here, under the entry's id.

import { PageError } from "../api.js";
import { browserStorage } from "../storage.js";
import { withValues } from "./draft.js";
import { ROLES, detectRole } from "./roles.js";

const MODEL_ROLES = ["model", "data"];
/** The text of a file with one of these roles goes into the field of the same name, where it can be edited. */
export const TYPED_ROLES = ROLES.filter(({ typed }) => typed).map(({ name }) => name);
const REPEATED_ROLES = ROLES.filter(({ repeated }) => repeated).map(({ name }) => name);
const chosen = new Map();

export const modelEntries = (files) => files.filter(({ role }) => MODEL_ROLES.includes(role));
/** The files that are sent as options, such as cost tables. */
export const optionEntries = (files) => files.filter(({ role }) => ![...MODEL_ROLES, ...TYPED_ROLES, "unused"].includes(role));
export const textOf = (entry) => chosen.get(entry.id)?.text ?? browserStorage.get(`text:${entry.id}`);
export const fileOf = (entry) => chosen.get(entry.id)?.file;
export const contentOf = (entry) => fileOf(entry) ?? new File([textOf(entry)], entry.name);
/** The storage key under which the digest of the uploaded model is kept. */
export const digestKey = (files) => `digest:${modelEntries(files).map(({ id, role }) => role + id)}`;

/** Whether a reload has dropped the file's content, and neither the server nor the browser's storage has a copy. */
export const isLost = (entry, files) =>
  MODEL_ROLES.includes(entry.role)
    ? !fileOf(entry) && !browserStorage.get(digestKey(files))
    : optionEntries([entry]).length > 0 && !fileOf(entry) && textOf(entry) == null;

export const lostFileError = ({ name }) => new PageError(`The page no longer has ${name}. Choose it again.`, "model");

export async function entryOf(file) {
  const { role, text } = await detectRole(file).catch(() => {
    throw new PageError(`${file.name} can't be read. If it is a folder, choose the files in it.`, "model");
  });
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  chosen.set(id, { file, text });
  return { id, name: file.name, size: file.size, role };
}

/** The draft with `entry` in it. The file that had the same role, if only one can, is no longer used. */
export function withEntry(old, entry) {
  const text = textOf(entry);
  const displaced = (other) => other.role === entry.role && !REPEATED_ROLES.includes(entry.role);
  const files = old.files.map((other) => (other.id === entry.id ? entry : displaced(other) ? { ...other, role: "unused" } : other));
  const next = { ...old, files: files.includes(entry) ? files : [...files, entry] };
  // An unused file, such as a tokenizer's, would push the requests of earlier plans out of the storage.
  if (text != null && ![...MODEL_ROLES, "unused"].includes(entry.role)) browserStorage.set(`text:${entry.id}`, text);
  if (!TYPED_ROLES.includes(entry.role)) return next;
  if (text == null && !fileOf(entry)) throw lostFileError(entry);
  if (text == null) throw new PageError(`${entry.name} isn't UTF-8 text of up to 64 MiB. Save it as UTF-8.`, entry.role);
  return withValues(next, { [entry.role]: text });
}

/** Adds files. Each replaces one of the same name or single role, and a model also replaces the old model's weight data. */
export function withNewEntries(old, entries) {
  const model = old.files.find(({ role }) => role === "model");
  const newModel = model && !isLost(model, old.files) && entries.some(({ role }) => role === "model");
  const replaced = ({ name, role }) =>
    (newModel && role === "data") ||
    entries.some((entry) => entry.name === name || (entry.role === role && !REPEATED_ROLES.includes(role)));
  return entries.reduce(withEntry, { ...old, files: old.files.filter((entry) => !replaced(entry)) });
}
