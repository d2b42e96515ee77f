"""A plug-in provider that only says which nodes it takes. Importing it replaces onnxruntime's sessions.

So only the process that Partita starts for asking imports it. The variable MOCK_PROVIDER holds its habits, as JSON:
lists of operators under `lacks`, `lacks_at_a_cut`, `renames`, `fails_on`, `crashes_on` and `hangs_on`,
under `fails_on_both` two operators that don't compile together, and under `fails_on_chain` some that don't where each
reads the one before it. `max_rank` is the highest rank of a result that it takes.
A process that outlives one test reads them from the file that MOCK_PROVIDER_FILE names.
"""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime as ort

NAME = "MockExecutionProvider"


def current_habits():
    file = os.environ.get("MOCK_PROVIDER_FILE")
    return json.loads(Path(file).read_text() if file else os.environ.get("MOCK_PROVIDER", "{}"))


def __getattr__(name):
    if name != "__version__":
        raise AttributeError(name)
    return current_habits().get("version", "1.0")


def get_ep_name():
    return NAME


def has_chain(graph, ops):
    made = {name for node in graph.node for name in node.input}
    for op in ops:
        made = {node.output[0] for node in graph.node if node.op_type == op and made & {*node.input}}
    return bool(made)


class Session:
    def __init__(self, path, options, **_):
        print("The mock provider writes to standard output, as vendors' libraries do.", flush=True)
        graph, habits = onnx.load(path).graph, current_habits()
        ops = {node.op_type for node in graph.node}
        if ops & {*habits.get("crashes_on", ())}:
            os._exit(139)
        if ops & {*habits.get("hangs_on", ())}:
            time.sleep(600)
        if ops & {*habits.get("fails_on", ())} or ops >= {*habits.get("fails_on_both", ["nothing"])}:
            raise RuntimeError(f"Can't compile {path}")
        if has_chain(graph, habits.get("fails_on_chain", ["nothing"])):
            raise RuntimeError("Failed to finalize the graph")
        cuts = {each.name for each in graph.input} - {"x"}
        ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in (*graph.value_info, *graph.output)}
        self.entries = []
        for node in graph.node:
            lacking = [*habits.get("lacks", ()), *habits.get("renames", ())]
            lacking += habits.get("lacks_at_a_cut", ()) if cuts & {*node.input} else ()
            lacking += [node.op_type] if ranks.get(node.output[0], 0) > habits.get("max_rank", 99) else ()
            name = "made_up" if node.op_type in habits.get("renames", ()) else f"{node.name}_token_7"
            seen = SimpleNamespace(name=name, op_type=node.op_type, domain=node.domain)
            provider = "CPUExecutionProvider" if node.op_type in lacking else NAME
            self.entries.append(SimpleNamespace(ep_name=provider, get_nodes=lambda seen=seen: [seen]))

    def get_providers(self):
        return [NAME, "CPUExecutionProvider"]

    def get_provider_graph_assignment_info(self):
        return self.entries


ort.InferenceSession = Session
ort.get_ep_devices = lambda: [SimpleNamespace(ep_name=NAME, ep_metadata={})]
ort.SessionOptions.add_provider_for_devices = lambda *_: None
