"""Files to start from: a network with two branches, and devices for it."""

from importlib.resources import files

EXAMPLE_NAMES = (
    "two-branches.onnx",
    "two-branches.devices.yaml",
    "two-branches.graph.json",
    "two-branches.devices.json",
)


def example_bytes(name: str) -> bytes:
    if not name.endswith(".onnx"):
        return (files(__package__) / "example_files" / name).read_bytes()
    from partita.modelgraph.example_model import two_branches

    return two_branches()
