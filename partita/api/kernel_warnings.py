"""Warns of the nodes that a plan gives to a CPU on which onnxruntime can't run them."""

from collections.abc import Iterator

from partita.basics.errors import listed, printable, quoted
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.missing_kernels import MissingKernel, missing_kernels
from partita.planning.variants.variant import PlannedModel

# More kinds than this would hide the plan's other warnings.
_MOST_KINDS = 8


def with_kernel_warnings(planned: PlannedModel) -> PlannedModel:
    """Adds a warning for each such CPU. It is no error, since the pieces may be meant for another runtime."""
    return planned.with_warnings(_warnings(planned))


def _warnings(planned: PlannedModel) -> Iterator[str]:
    assert isinstance(planned.model, OnnxModel)
    model, devices = planned.model.ir, planned.problem.devices.devices
    for device in devices:
        # For an accelerator that names no provider, the CPU only stands in.
        if not (device.runtime.is_cpu and (device is devices[-1] or device.is_called_cpu)):
            continue
        instances = set(device.instance_names)
        names = dict.fromkeys(
            name for each in planned.plan.subgraphs if each.device in instances for name in each.nodes
        )
        by_kind: dict[tuple[str, tuple[str, ...]], list[MissingKernel]] = {}
        for missing in missing_kernels(model.shapes, map(model.nodes_by_name.__getitem__, names)):
            by_kind.setdefault((missing.op, missing.dtypes), []).append(missing)
        if by_kind:
            kinds = [_kind_text(alike) for alike in by_kind.values()]
            more = f"; and {len(kinds) - _MOST_KINDS:,} more kinds" if len(kinds) > _MOST_KINDS else ""
            yield (
                f"onnxruntime can't load the pieces of {quoted(device.name)}, since its CPU provider has no kernel for "
                f"{'; '.join(kinds[:_MOST_KINDS])}{more}. Unless another runtime will run them, export those nodes "
                "with other types, or pin them to a device that has a kernel."
            )


def _kind_text(alike: list[MissingKernel]) -> str:
    op, dtypes = alike[0].op, " and ".join(alike[0].dtypes)
    return f"{printable(op)}{dtypes and ' on '}{dtypes}, in {listed([each.node for each in alike], 3)}"
