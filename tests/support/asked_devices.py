"""Devices that ask their provider, and the mock provider's habits."""

import json
from pathlib import Path

MOCK_FOLDER = Path(__file__).with_name("mock_provider")


def asking(provider="mock", options=None, **fields):
    runtime = {"provider": provider, "options": options or {}}
    return [{"name": "npu", "ask_provider": True, "runtime": runtime, **fields}, {"name": "cpu", "ops": "*"}]


def use_mock(monkeypatch, **habits):
    monkeypatch.syspath_prepend(MOCK_FOLDER)
    monkeypatch.setenv("MOCK_PROVIDER", json.dumps(habits))


def ops_on(plan, device):
    return [op for subgraph in plan.subgraphs if subgraph.device == device for op in subgraph.ops]


def reasons(explanation):
    """By operator: why its nodes aren't on the first device."""
    return {node.op: reason.message for node in explanation.nodes for reason in node.reasons if reason.device == "npu"}
