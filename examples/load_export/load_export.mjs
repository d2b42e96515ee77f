// Opens what `partita export` wrote, with onnxruntime-node alone. Copy it into your app.

import { readFile } from "node:fs/promises";
import path from "node:path";
import * as ort from "onnxruntime-node";

// Other keys of the second argument are more session options. Without a variant's name, it is the first model.
export async function openExport(sessionFile, { variant, ...more } = {}) {
  const file = JSON.parse(await readFile(sessionFile, "utf8"));
  // An older onnxruntime would ignore the settings that it doesn't know, and with them the plan.
  if (ort.env.versions.node.localeCompare(file.min_onnxruntime, "en", { numeric: true }) < 0) {
    throw new Error(`The model needs onnxruntime ${file.min_onnxruntime} or later.`);
  }
  const model = file.models.find((each) => variant === undefined || each.variant === variant);
  if (!model) throw new Error(`${sessionFile} has no variant ${variant}.`);
  return ort.InferenceSession.create(path.join(path.dirname(sessionFile), model.file), {
    ...more,
    executionProviders: [...file.providers.map(executionProvider), "cpu"],
    graphOptimizationLevel: file.graph_optimization_level,
    intraOpNumThreads: file.intra_op_num_threads,
    extra: { ...more.extra, ...file.session_config },
  });
}

// onnxruntime-node has only the providers that it was built with, and takes few of their options.
function executionProvider({ name: fullName, options }) {
  const name = fullName.replace("ExecutionProvider", "").toLowerCase();
  // It refuses an option of WebGPU that it doesn't know, but would ignore one of another provider.
  if (name === "webgpu") return { name, ...options };
  const { device_id: deviceId = "0", ...others } = options;
  if (Object.keys(others).length > 0) {
    throw new Error(`onnxruntime-node can't give ${fullName} the options ${Object.keys(others).join(", ")}.`);
  }
  return { name, deviceId: Number(deviceId) };
}
