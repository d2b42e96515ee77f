"""Makes the variants that `--cache` asks for, and checks them."""

from partita.accuracy.cache_check import CacheCheck, takes_many_tokens
from partita.basics.errors import InputError
from partita.basics.progress import Progress
from partita.devices.spec import DeviceList
from partita.modelgraph.onnx_model.cache.fix_cache import fix_cache
from partita.modelgraph.onnx_model.cache.obstacles import in_the_way
from partita.modelgraph.onnx_model.diagnoses import brief
from partita.modelgraph.onnx_model.loaded_model import OnnxModel, load_model
from partita.modelgraph.onnx_model.passes.pipeline import READING_PASSES, run_passes
from partita.modelgraph.onnx_model.typed_model import TypedModel
from partita.planning.variants.variant import Variant


def cache_variants(
    model: OnnxModel, length: int, chunk: int, devices: DeviceList, memory_bytes: int | None, progress: Progress
) -> list[Variant[OnnxModel]]:
    """The variants `prompt` and `token`, or only `token` where a run takes no more than one."""
    progress("fixing the cache", None)
    take_anything = all(each.ops == "*" and not (each.except_ops or each.require) for each in devices.devices)
    fixed = fix_cache(model.ir, length, take_anything)
    cache = fixed.cache
    assert cache is not None
    is_open = takes_many_tokens(model, cache)
    widths = {"prompt": min(chunk, length), "token": 1} if is_open and min(chunk, length) > 1 else {"token": 1}
    variants = []
    for name, width in widths.items():
        dims = {cache.dimension: width}
        sized = fixed.with_dims(dims if is_open else {})
        try:
            variants.append(Variant(load_model(sized, model.wait_for_digest), name, dims))
        except InputError as error:
            if error.field in ("assume", "up_to"):
                raise _fixed_size_error(error.field) from None
            raise (_unfit_error(sized, length, width) if error.field == "dim" else error) from None
    CacheCheck(model, variants, cache, memory_bytes).run(progress)
    return variants


def _fixed_size_error(field: str) -> InputError:
    flag = f"--{field.replace('_', '-')}"
    message = f"--cache fixes the sizes of the batch, the past and the new tokens. Remove those from {flag}."
    return InputError("bad-dim", message, field)


def _unfit_error(sized: TypedModel, length: int, width: int) -> InputError:
    model = run_passes(sized, READING_PASSES)
    name, failure = next(iter(model.failures.items()))
    return in_the_way(
        model.nodes_by_name[name],
        f"can't take a cache of {length:,} tokens and {width:,} new ones: {brief(failure)}. If the model has a largest "
        "length, give a --cache and a --prompt-chunk that add up to no more.",
    )
