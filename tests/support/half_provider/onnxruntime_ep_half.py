"""A plug-in provider that takes every node, and computes in float16 and int32 on the CPU. Importing it installs it.

Like QNN, it has faults that no emulation knows: Tanh loses 3.5% of its gain, and Ceil is one float32 step too high.
Where a Sigmoid reads a Neg, it fuses the two, and forgets the Neg. It crashes in Sinh, hangs in Cosh and fails in Atan.
"""

import os
import time
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort

from partita.accuracy.emulation.narrowing import narrowed_model

NAME = "HalfExecutionProvider"
GAINS = {"Tanh": 0.965, "Ceil": 1 + 2**-23}
__version__ = "1.0"


def get_ep_name():
    return NAME


def with_faults(model):
    negated = {node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "Neg"}
    for node in model.graph.node:
        if node.op_type == "Sigmoid":
            node.input[0] = negated.get(node.input[0], node.input[0])
    gains = {node.output[0]: GAINS[node.op_type] for node in model.graph.node if node.op_type in GAINS}
    model = narrowed_model(model, ["float16", "int32"])
    for node in list(model.graph.node):
        if (name := node.output[0]) in gains:
            node.output[0] = f"{name}/right"
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(gains[name]), f"{name}/gain"))
            model.graph.node.append(onnx.helper.make_node("Mul", [f"{name}/right", f"{name}/gain"], [name]))
    return model


class Session(ort.InferenceSession):
    def __init__(self, source, options=None, providers=None, **keywords):
        self.nodes = None
        if options is not None and options.logid == NAME:
            model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
            self.nodes = [SimpleNamespace(name=n.name, op_type=n.op_type, domain=n.domain) for n in model.graph.node]
            source, providers = with_faults(model).SerializeToString(), ["CPUExecutionProvider"]
            plain, data = ort.SessionOptions(), "session.model_external_initializers_file_folder_path"
            plain.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            plain.intra_op_num_threads, plain.log_severity_level = 1, 4
            if any(each.external_data for each in model.graph.initializer):
                plain.add_session_config_entry(data, options.get_session_config_entry(data))
            options = plain
        super().__init__(source, options, providers=providers, **keywords)

    def run(self, *arguments):
        ops = {node.op_type for node in self.nodes or ()}
        if "Sinh" in ops:
            os._exit(139)
        if "Cosh" in ops:
            time.sleep(600)
        if "Atan" in ops:
            raise RuntimeError("Invalid tensor.")
        return super().run(*arguments)

    def get_providers(self):
        return super().get_providers() if self.nodes is None else [NAME, "CPUExecutionProvider"]

    def get_provider_graph_assignment_info(self):
        return [SimpleNamespace(ep_name=NAME, get_nodes=lambda: self.nodes)]


ort.InferenceSession = Session
ort.get_ep_devices = lambda: [SimpleNamespace(ep_name=NAME, ep_metadata={})]
ort.SessionOptions.add_provider_for_devices = lambda options, *_: setattr(options, "logid", NAME)
