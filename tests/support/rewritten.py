"""Plans small models with rewriting, on one device that lacks some operators, and runs what was written."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import onnx

from partita.api.options import Options
from partita.api.request import PartitionRequest, partition_into
from partita.basics.options.parsing import parse_options
from partita.devices.devices_file import devices_from
from tests.support.onnx_models import saved
from tests.support.onnx_oracle import run_whole


class Rewritten(NamedTuple):
    plan: object
    outputs: dict
    piece: onnx.ModelProto

    @property
    def ops(self):
        return [op for subgraph in self.plan.subgraphs for op in subgraph.ops]

    @property
    def rules(self):
        return {name for rewrite in self.plan.rewrites for name in rewrite.rule.split("+")}


def without(*ops, **fields):
    return {"name": "npu", "ops": "*", "except_ops": list(ops), **fields}


def only(ops, **fields):
    return {"name": "npu", "ops": ops.split(), **fields}


def rewritten(model, device, feed, run=run_whole, **options):
    """With no other device, there is a plan only if everything that this one lacks was rewritten."""
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "bundle")
        bundle.mkdir()
        request = PartitionRequest(
            saved(model, Path(scratch)), devices_from([device]), parse_options(Options, {"rewrite": True, **options})
        )
        plan = partition_into(request, bundle)
        [subgraph] = plan.subgraphs
        path = bundle / subgraph.file
        onnx.checker.check_model(path, full_check=True)
        return Rewritten(plan, run(path, {name: feed[name] for name in subgraph.input_names}), onnx.load(path))
