"""What a planning worker does to export a stored plan."""

from collections.abc import Sequence
from pathlib import Path

import partita
from partita.basics.errors import InputError
from partita.bundles.bundle import read_plan
from partita.runtime.provider_options import options_for
from partita.service.workers.worker import report_progress


def export_plan(bundle: Path, folder: Path, provider_option: Sequence[str]) -> None:
    """Creates `folder`, and writes `model.onnx` and its other files into it."""
    # These load onnxruntime, which the server's own process never does.
    from partita.execution.run_settings import device_names
    from partita.service.inference.loaded_plans import check_not_compiled, check_threads

    plan = read_plan(bundle)
    check_threads(plan)
    # In one session, a provider would also be offered the EPContext nodes of the CPU's pieces.
    check_not_compiled(bundle, plan.all_subgraphs)
    options = options_for(device_names(plan), provider_option)
    try:
        partita.export(bundle, folder / "model.onnx", provider_option=options, progress=report_progress)
    except InputError as error:
        if error.field != "samples":
            raise
        message = f"{error} This route takes none, so download the bundle and run `partita export` on it."
        raise InputError(error.code, message) from None
