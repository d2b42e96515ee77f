// Tells from a file's content what it is for. A role is the name of the request's field that takes the file.

import { byId } from "../dom.js";

export const ROLES = [
  { name: "model", label: "Model" },
  { name: "data", label: "Weight data", repeated: true },
  { name: "devices", label: "Devices", typed: true },
  // The server lists the options that take a file.
  ...JSON.parse(byId("files").dataset.roles),
  { name: "unused", label: "Not used", repeated: true },
];
const LARGEST_TEXT_BYTES = 64 << 20;
const SNIFFED_BYTES = 4096;
// An ONNX file opens with the tag of its IR version, that version, and the tag of one of ModelProto's other fields.
const ONNX_TAGS = [0x12, 0x1a, 0x22, 0x28, 0x32, 0x3a, 0x42, 0x72];
// In this order, since in malformed JSON inner keys count too, and a plan or a cost table has `nodes` inside.
const ROLE_BY_KEY = { kinds: "costs", predicted: "baseline", devices: "devices", nodes: "model" };

async function decoded(blob, stream) {
  const bytes = new Uint8Array(await blob.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2).join()] ?? "utf-8";
  try {
    const text = new TextDecoder(encoding, { fatal: true }).decode(bytes, { stream });
    return /[\0-\x08\x0e-\x19]/.test(text) ? null : text.replace(/\r\n?/g, "\n");
  } catch {
    return null;
  }
}

function keysOf(text) {
  try {
    const parsed = JSON.parse(text);
    return Array.isArray(parsed) && parsed[0].name ? ["devices"] : Object.keys(parsed);
  } catch {
    const keys = [...text.matchAll(/(?:^[ \t]*|[{,]\s*)["']?(\w+)["']?\s*:/gm)].map((found) => found[1]);
    return /^[-[].{0,4}\bname["']?\s*:|^-[^]*^ +name\s*:/m.test(text.slice(0, SNIFFED_BYTES)) ? ["devices"] : keys;
  }
}

/** The file's role, and its text unless it is binary or huge. */
export async function detectRole(file) {
  const [tag, version, next] = new Uint8Array(await file.slice(0, 3).arrayBuffer());
  if (tag === 8 && version < 32 && ONNX_TAGS.includes(next)) return { role: "model" };
  const isWhole = file.size <= LARGEST_TEXT_BYTES;
  const text = await decoded(isWhole ? file : file.slice(0, SNIFFED_BYTES), !isWhole);
  if (!isWhole && text?.trimStart().startsWith("{")) return { role: "model" };
  const keys = text ? keysOf(text) : [];
  const role = Object.entries(ROLE_BY_KEY).find(([key]) => keys.includes(key))?.[1] ?? roleByName(file.name, text);
  return { role, text: isWhole ? text : null };
}

/** Guesses the role of a sample, or of a damaged file: that is sent too, so that the user hears what is wrong. */
function roleByName(name, text) {
  if (/\.onnx(te?xt)?$/i.test(name)) return "model";
  if (/\.npz$/i.test(name)) return "samples";
  if (/\.ya?ml$/i.test(name) && text === null) return "devices";
  return text === null ? "data" : "unused";
}
