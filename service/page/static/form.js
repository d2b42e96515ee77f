// The form: its choices, its files, and the fields that it stands for.

import { Fault, getBlob, getJson, getText } from "./api.js";
import { clearErrors, guarded } from "./errors.js";

const EXAMPLE = { model: "two-branches.onnx", devices: "two-branches.devices.yaml", partitioner: "branch-parallel" };
// By preference: a model's folder often holds a config.json too.
const MODEL_NAMES = [/\.(onnx|onnxtxt|onnxtext)$/i, /\.json$/i];
const DATA_NAME = /[._](data|bin|weights)(_\d+)?$/i;
const DEVICES_NAME = /(\.ya?ml|devices\.json)$/i;
const LARGEST_DEVICES_BYTES = 16 << 20;

const byId = (id) => document.getElementById(id);
const chosen = { model: null, data: [], isExample: false };
let summaries = new Map();

export const exampleInUse = () => (chosen.isExample ? EXAMPLE.model : null);

/** [name, text or File] pairs: what is sent, and what the curl line shows. */
export function fields() {
  const all = (selector) => [...document.querySelectorAll(selector)];
  return [
    ["model", chosen.model],
    ...chosen.data.map((file) => ["data", file]),
    ...[...byId("costs").files].map((file) => ["costs", file]),
    ...all("[data-option]").map((control) => [control.id, control.value.trim()]),
    ...all("[data-lines]").flatMap((control) => control.value.split("\n").map((line) => [control.id, line.trim()])),
    ...all("[data-switch]:checked").map((control) => [control.id, "true"]),
    ["devices", byId("preset").value || byId("devices").value.trimEnd()],
  ].filter(([, value]) => value);
}

export async function loadChoices() {
  const [presets, strategies] = await Promise.all([getJson("v1/presets"), getJson("v1/partitioners")]);
  if (summaries.size) return;
  summaries = new Map(strategies.map(({ name, summary, error }) => [name, error ?? summary]));
  byId("partitioner").append(...strategies.map(({ name }) => new Option(name)));
  byId("preset").prepend(...presets.map(({ name }) => new Option(`Preset: ${name}`, name)));
  byId("preset").value = "nnapi";
  describeStrategy();
  await loadPreset();
}

export async function useExample() {
  const [model, devices] = await Promise.all([
    getBlob(`v1/examples/${EXAMPLE.model}`),
    getText(`v1/examples/${EXAMPLE.devices}`),
  ]);
  clearErrors();
  byId("request").reset();
  byId("partitioner").value = EXAMPLE.partitioner;
  describeStrategy();
  setDevices(devices);
  setModel(new File([model], EXAMPLE.model), [], true);
}

function changed(id) {
  byId(id).dispatchEvent(new Event("input", { bubbles: true }));
}

function describeStrategy() {
  byId("partitioner-note").textContent = summaries.get(byId("partitioner").value);
}

async function loadPreset() {
  const name = byId("preset").value;
  const text = name && (await getText(`v1/presets/${name}`));
  if (name && byId("preset").value === name) byId("devices").value = text;
}

function setDevices(text) {
  byId("devices").value = text;
  changed("devices");
}

async function openDevices(file) {
  if (file.size > LARGEST_DEVICES_BYTES) {
    throw new Fault(`${file.name} is too large to be a devices file.`, "devices");
  }
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2).join()] ?? "utf-8";
  try {
    setDevices(new TextDecoder(encoding, { fatal: true }).decode(bytes));
  } catch {
    throw new Fault(`${file.name} isn't UTF-8 text. Save it as UTF-8.`, "devices");
  }
}

function setModel(model, data, isExample = false) {
  Object.assign(chosen, { model, data, isExample });
  const kibibytes = [model, ...data].reduce((sum, file) => sum + file.size, 0) / 1024;
  const size = kibibytes < 1024 ? `${kibibytes.toFixed(1)} KiB` : `${(kibibytes / 1024).toFixed(1)} MiB`;
  const dataFiles = data.length === 1 ? data[0].name : `${data.length} data files`;
  byId("drop").classList.add("filled");
  byId("model-name").textContent = model.name;
  byId("model-note").textContent = data.length ? `${size}, with ${dataFiles}` : size;
  changed("model");
}

/** Sorts what was dropped into the devices, the model and its external data. */
async function takeFiles(files) {
  const devices = files.find((file) => DEVICES_NAME.test(file.name));
  const rest = files.filter((file) => file !== devices);
  const model = MODEL_NAMES.flatMap((name) => rest.filter((file) => name.test(file.name)))[0];
  if (!model && chosen.model && rest.length && rest.every((file) => DATA_NAME.test(file.name))) {
    const kept = chosen.data.filter((old) => !rest.some((file) => file.name === old.name));
    setModel(chosen.model, [...kept, ...rest], chosen.isExample);
  } else if (rest.length) {
    setModel(model ?? rest[0], rest.filter((file) => file !== (model ?? rest[0])));
  }
  if (devices) await openDevices(devices);
}

function onFilesChosen(input, take) {
  input.addEventListener("change", guarded(() => {
    const files = [...input.files];
    // Otherwise, choosing the same file again would do nothing.
    input.value = "";
    return files.length && take(files);
  }));
}

onFilesChosen(byId("model"), takeFiles);
onFilesChosen(byId("devices-file"), ([file]) => openDevices(file));
byId("open-devices").addEventListener("click", () => byId("devices-file").click());
byId("example").addEventListener("click", guarded(useExample));
byId("preset").addEventListener("change", guarded(loadPreset));
byId("partitioner").addEventListener("change", describeStrategy);
byId("devices").addEventListener("input", () => (byId("preset").value = ""));
byId("request").addEventListener("input", (event) => clearErrors(event.target.closest(".field")));

addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files") || event.target === byId("costs")) return;
  event.preventDefault();
  document.body.classList.add("dragging");
});
addEventListener("dragleave", () => document.body.classList.remove("dragging"));
addEventListener("drop", guarded((event) => {
  const files = [...event.dataTransfer.files];
  document.body.classList.remove("dragging");
  // The field for cost tables takes its own files.
  if (!files.length || event.target === byId("costs")) return;
  event.preventDefault();
  return event.target === byId("devices") ? openDevices(files[0]) : takeFiles(files);
}));
