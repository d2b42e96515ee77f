"""Files to start from: a network with two branches, and devices for it."""

from importlib.resources import files

from partita.basics.errors import InputError, did_you_mean, listed, quoted

EXAMPLE_NAMES = (
    "two-branches.onnx",
    "two-branches.devices.yaml",
    "two-branches.graph.json",
    "two-branches.devices.json",
)


def example_bytes(name: str) -> bytes:
    if name not in EXAMPLE_NAMES:
        hint = did_you_mean(name, EXAMPLE_NAMES) or f" Choose from {listed(EXAMPLE_NAMES)}."
        raise InputError("not-found", f"There is no example {quoted(name)}.{hint}")
    if not name.endswith(".onnx"):
        return (files(__package__) / "example_files" / name).read_bytes()
    from partita.modelgraph.example_model import two_branches

    return two_branches()
