"""One inference, from the request's bytes to the reply's. All of it happens in a worker."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, did_you_mean, listed, quoted
from partita.basics.text_files import decode
from partita.basics.validation import validated
from partita.service.inference.codings import compressed, decompressed
from partita.service.inference.loaded_plans import close_plan, last_request, loaded_plan
from partita.service.inference.messages import (
    VERSION,
    InferenceReply,
    InferenceTask,
    InferRequest,
    SequenceParameters,
    TensorParameters,
    model_metadata,
)
from partita.service.inference.open_sequences import bundles_in_use, end_idle_sequences, end_sequences, queued_step
from partita.service.inference.tensors import NonFinite, from_array, from_raw, to_array
from partita.service.workers.worker import Continuation

# A larger reply goes through a file, which is slower than the worker's socket but keeps it out of the server's memory.
_IN_MEMORY_BYTES = 4 << 20
# Parameters of other extensions of the protocol. Ignoring them would give the client a wrong answer.
_UNSUPPORTED_PARAMETERS = ("shared_memory_region", "classification")


def infer(task: InferenceTask) -> Continuation:
    """Parses the request and loads its plan. The continuation runs the plan, and returns an `InferenceReply`."""
    request, feed = _parse_request(task)
    # Idle time is counted up to when the request was received, so its wait in the queue doesn't end its own sequence.
    end_idle_sequences(task.received - task.sequence_limits.idle_s)
    plan = loaded_plan(
        task.bundle,
        task.bundle_bytes,
        task.max_plans,
        task.max_plan_bytes,
        task.provider_option,
        bundles_in_use(),
    )
    executor = plan.executor
    reply = partial(_reply, task, request, executor.warnings)
    if executor.has_state:
        sequence = validated(SequenceParameters, request.parameters or {}, "request", "The request's parameters")
        if sequence.sequence_id:
            return Continuation(queued_step(task, executor, sequence, feed, reply), plan.max_calls)
        if sequence.sequence_start or sequence.sequence_end:
            raise InputError("bad-input", "sequence_start and sequence_end need a sequence_id other than 0. Give one.")
    _requested_outputs(request, executor.outputs)
    return Continuation(lambda cancel: reply(executor.run(feed, cancel=cancel)), plan.max_calls)


def unload(bundle: Path) -> None:
    """Frees what the worker holds for a bundle that was removed. No request is using it, since each holds a lease."""
    end_sequences(bundle)
    close_plan(bundle)


def free_idle(since: float) -> None:
    """Ends the sequences that have had no step since this time. Call it only while no request is running.

    onnxruntime keeps a freed state's memory for its session's later runs, so a plan that is just as idle is unloaded.
    """
    for bundle in end_idle_sequences(since) - bundles_in_use():
        if last_request(bundle) < since:
            close_plan(bundle)


def _reply(task: InferenceTask, request: InferRequest, warnings: list[str], results: dict[str, Any]) -> InferenceReply:
    wanted = _requested_outputs(request, list(results))
    outputs = [from_array(name, results[name], binary) for name, binary in wanted]
    reply: dict[str, Any] = {"model_name": task.bundle.name, "model_version": VERSION}
    reply["outputs"] = [each[0] for each in outputs]
    if warnings:
        reply["parameters"] = {"warning": " ".join(warnings)}
    header = json.dumps(reply if request.id is None else {"id": request.id, **reply}, separators=(",", ":")).encode()
    has_binary = any(binary for _, binary in wanted)
    coding = task.binary_reply_coding if has_binary else task.json_reply_coding
    body = compressed(b"".join([header, *(each[1] for each in outputs)]), coding)
    json_bytes = len(header) if has_binary else None
    if len(body) <= _IN_MEMORY_BYTES:
        return InferenceReply(body, json_bytes, coding)
    task.spill.mkdir(exist_ok=True)
    (task.spill / "reply").write_bytes(body)
    return InferenceReply(task.spill / "reply", json_bytes, coding)


def _parse_request(task: InferenceTask) -> tuple[InferRequest, dict[str, Any]]:
    """The request's JSON, and its input tensors by name."""
    body = task.body if isinstance(task.body, bytes) else task.body.read_bytes()
    body = decompressed(body, task.coding, task.max_bytes)
    if task.json_bytes == 0:
        # The extension's raw request: the body is the model's one input, and all outputs come back as binary.
        feed = from_raw(model_metadata(task.bundle).inputs, body)
        return InferRequest(inputs=[], parameters={"binary_data_output": True}), feed
    offset = len(body) if task.json_bytes is None else task.json_bytes
    if offset > len(body):
        raise InputError("bad-input", f"Inference-Header-Content-Length is beyond the body's {len(body):,} bytes.")
    try:
        # Not `parse_json`: tensors may hold NaN and Infinity, as Triton's clients write them.
        document = json.loads(decode(body[:offset], "request"), parse_constant=NonFinite)
    except (ValueError, RecursionError) as error:
        raise InputError("bad-json", f"The request's JSON is malformed: {str(error)[:200]}.") from None
    request = validated(InferRequest, document, "request", "The request")
    feed = {}
    for tensor in request.inputs:
        if tensor.name in feed:
            raise InputError("bad-input", f"The input {quoted(tensor.name)} comes twice. Send it once.")
        size = _checked_parameters(tensor.parameters).binary_data_size
        if offset + (size or 0) > len(body):
            raise InputError("bad-input", f"The body ends within the binary data of {quoted(tensor.name)}.")
        feed[tensor.name] = to_array(tensor, None if size is None else memoryview(body)[offset : offset + size])
        offset += size or 0
    if offset != len(body):
        raise InputError("bad-input", f"The body has {len(body) - offset:,} bytes that no binary_data_size claims.")
    return request, feed


def _requested_outputs(request: InferRequest, names: list[str]) -> list[tuple[str, bool]]:
    """The name of each output to send, and whether to send it as binary."""
    by_default = (request.parameters or {}).get("binary_data_output") is True
    if not request.outputs:
        return [(name, by_default) for name in dict.fromkeys(names)]
    wanted = {}
    for output in request.outputs:
        if output.name not in names:
            hint = did_you_mean(output.name, names) or f" It has {listed(names, 10)}."
            raise InputError("bad-output", f"The model has no output {quoted(output.name)}.{hint}")
        binary = _checked_parameters(output.parameters).binary_data
        wanted[output.name] = by_default if binary is None else binary
    return list(wanted.items())


def _checked_parameters(parameters: TensorParameters | None) -> TensorParameters:
    parameters = parameters or TensorParameters()
    for name in _UNSUPPORTED_PARAMETERS:
        if (parameters.model_extra or {}).get(name):
            raise InputError("bad-input", f"This server has no support for the parameter {name}. Leave it out.")
    return parameters
