"""The input sizes that a model leaves open, and what `--assume` and `--up-to` say of them."""

from collections.abc import Collection, Iterable, Iterator

from partita.basics.errors import InputError, did_you_mean, listed, quoted
from partita.modelgraph.graph import Dimension, Graph
from partita.modelgraph.model import ReadOptions
from partita.modelgraph.size_formulas import exact_size, names_in


def open_axes(tensor: str, shape: Iterable[Dimension] | None) -> Iterator[tuple[int, str]]:
    """Yield each axis without a fixed size, with its label: the dimension's name, or else "tensor[axis]"."""
    return ((axis, size or f"{tensor}[{axis}]") for axis, size in enumerate(shape or ()) if not isinstance(size, int))


def open_sizes(graph: Graph) -> list[str]:
    """Return the labels of the input dimensions that have no fixed size."""
    inputs = (name for name in graph.inputs if name not in graph.fixed_values)
    return list(dict.fromkeys(label for name in inputs for _, label in open_axes(name, graph.tensors[name].shape)))


def fixing_options(graph: Graph) -> dict[str, list[str]]:
    """Return the `shape` and `dim` options that would fix every input at its assumed sizes.

    Dimensions are fixed by name where that takes fewer options than one shape for each input.
    """
    tensors = (graph.tensors[name] for name in graph.inputs if name not in graph.fixed_values)
    dynamic = [each for each in tensors if not each.is_static and each.kind == "tensor"]
    unnamed = [each for each in dynamic if each.shape is None or None in each.shape]
    sizes = {
        name: size
        for each in dynamic
        for name, size in zip(each.shape or (), each.assumed_shape or (), strict=False)
        if isinstance(name, str)
    }

    def follows(name: str) -> bool:
        """Whether the size follows from a shape that is given, or by its name from other dimensions."""
        return exact_size(name, sizes) == sizes[name] or any(name in (each.shape or ()) for each in unnamed)

    dims = [f"{name}={size}" for name, size in sizes.items() if not follows(name)]
    shaped, dims = (unnamed, dims) if len(unnamed) + len(dims) < len(dynamic) else (dynamic, [])
    shapes = [f"{each.name}={'x'.join(map(str, each.assumed_shape or (1,)))}" for each in shaped]
    return {name: texts for name, texts in (("shape", shapes), ("dim", dims)) if texts}


def sizes_from_data(graph: Graph) -> dict[str, int]:
    """Return the assumed sizes that no input's size decides, as after a NonZero. Each is labelled "tensor[axis]"."""
    of_inputs = set(_input_variables(graph))
    return {label: size for label, size in graph.assumed_dimensions.items() if label not in of_inputs}


def _input_variables(graph: Graph) -> list[str]:
    return list(dict.fromkeys(name for label in open_sizes(graph) for name in names_in(label)))


def check_stated_sizes(graph: Graph, options: ReadOptions, earlier: Collection[str]) -> None:
    """Refuse `assume` and `up_to` settings that name no open size, or that contradict each other.

    `earlier` has the open sizes before a part's start. Assuming one sets those of the start tensors.
    """
    of_inputs = [name for name in _input_variables(graph) if name not in options.inputs["dim"]]
    from_data = sizes_from_data(graph)
    for field, stated, known in (
        ("assume", options.inputs["assume"], list(dict.fromkeys([*of_inputs, *from_data, *earlier]))),
        ("up_to", options.inputs["up_to"], of_inputs),
    ):
        for name in stated:
            if name in options.inputs["dim"]:
                message = f"The dimension {quoted(name)} is fixed, so it can't be left open too. Remove one setting."
            elif name in known:
                continue
            elif name in from_data:
                message = (
                    f"The size {quoted(name)} depends on the data, so no input can be refused for it. "
                    "Give it to --assume, or plan from a later tensor with --start."
                )
            else:
                hint = f" Those left open are {listed(known, 10)}." if known else " None is open: remove the setting."
                message = f"No input has an open dimension named {quoted(name)}.{did_you_mean(name, known) or hint}"
            raise InputError("bad-dim", message, field)
    for name, size in graph.size_limits.items():
        if (assumed := graph.assumed_dimensions[name]) > size:
            message = f"{quoted(name)} is assumed to be {assumed:,}, over its limit of {size:,}. Change one of them."
            raise InputError("bad-dim", message, "assume")
