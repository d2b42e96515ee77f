"""One inference, from the request's bytes to the reply's. All of it happens in a worker."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, did_you_mean, listed, quoted
from partita.basics.text_files import decode
from partita.basics.validation import validated
from partita.service.inference.codings import compressed, decompressed
from partita.service.inference.loaded_plans import close_plan, loaded_plan
from partita.service.inference.messages import (
    VERSION,
    InferenceReply,
    InferenceTask,
    InferRequest,
    SequenceParameters,
    TensorParameters,
    model_metadata,
)
from partita.service.inference.open_sequences import bundles_in_use, end_sequences, queued_step
from partita.service.inference.tensors import from_array, from_raw, to_array
from partita.service.workers.worker import Continuation

_IN_MEMORY_BYTES = 4 << 20
# If ignored, these would give a wrong answer in silence.
_OTHER_EXTENSIONS = ("shared_memory_region", "classification")


def infer(call: InferenceTask) -> Continuation:
    """Parses the request and loads its plan. The rest gives an `InferenceReply`."""
    request, feed = _parsed(call)
    plan = loaded_plan(
        call.bundle,
        call.bundle_bytes,
        call.most_plans,
        call.most_plan_bytes,
        call.provider_option,
        bundles_in_use(call),
    )
    executor = plan.executor
    reply = partial(_reply, call, request, executor.warnings)
    if executor.has_state:
        sequence = validated(SequenceParameters, request.parameters or {}, "request", "The request's parameters")
        if sequence.sequence_id:
            return Continuation(queued_step(call, executor, sequence, feed, reply), plan.most_calls)
        if sequence.sequence_start or sequence.sequence_end:
            raise InputError("bad-input", "sequence_start and sequence_end need a sequence_id other than 0. Give one.")
    _wanted(request, executor.outputs)
    return Continuation(lambda cancel: reply(executor.run(feed, cancel=cancel)), plan.most_calls)


def unload(bundle: Path) -> None:
    """For a bundle that was removed. No call is using it, since each holds a lease on its own."""
    end_sequences(bundle)
    close_plan(bundle)


def _reply(call: InferenceTask, request: InferRequest, warnings: list[str], results: dict[str, Any]) -> InferenceReply:
    wanted = _wanted(request, list(results))
    outputs = [from_array(name, results[name], binary) for name, binary in wanted]
    reply: dict[str, Any] = {"model_name": call.bundle.name, "model_version": VERSION}
    reply["outputs"] = [each[0] for each in outputs]
    if warnings:
        reply["parameters"] = {"warning": " ".join(warnings)}
    header = json.dumps(reply if request.id is None else {"id": request.id, **reply}, separators=(",", ":")).encode()
    has_binary = any(binary for _, binary in wanted)
    coding = call.binary_reply_coding if has_binary else call.json_reply_coding
    body = compressed(b"".join([header, *(each[1] for each in outputs)]), coding)
    json_bytes = len(header) if has_binary else None
    if len(body) <= _IN_MEMORY_BYTES:
        return InferenceReply(body, json_bytes, coding)
    call.spill.mkdir(exist_ok=True)
    (call.spill / "reply").write_bytes(body)
    return InferenceReply(call.spill / "reply", json_bytes, coding)


def _parsed(call: InferenceTask) -> tuple[InferRequest, dict[str, Any]]:
    body = call.body if isinstance(call.body, bytes) else call.body.read_bytes()
    body = decompressed(body, call.coding, call.max_bytes)
    if call.json_bytes == 0:
        # The extension's raw request: the body is the model's one input, and all outputs come back as binary.
        feed = from_raw(model_metadata(call.bundle).inputs, body)
        return InferRequest(inputs=[], parameters={"binary_data_output": True}), feed
    offset = len(body) if call.json_bytes is None else call.json_bytes
    if offset > len(body):
        raise InputError("bad-input", f"Inference-Header-Content-Length is beyond the body's {len(body):,} bytes.")
    try:
        # Not `parse_json`: tensors may hold NaN and Infinity, as Triton's clients write them.
        document = json.loads(decode(body[:offset], "request"))
    except (ValueError, RecursionError) as error:
        raise InputError("bad-json", f"The request's JSON is malformed: {str(error)[:200]}.") from None
    request = validated(InferRequest, document, "request", "The request")
    feed = {}
    for tensor in request.inputs:
        if tensor.name in feed:
            raise InputError("bad-input", f"The input {quoted(tensor.name)} comes twice. Send it once.")
        size = _checked(tensor.parameters).binary_data_size
        if offset + (size or 0) > len(body):
            raise InputError("bad-input", f"The body ends within the binary data of {quoted(tensor.name)}.")
        feed[tensor.name] = to_array(tensor, None if size is None else memoryview(body)[offset : offset + size])
        offset += size or 0
    if offset != len(body):
        raise InputError("bad-input", f"The body has {len(body) - offset:,} bytes that no binary_data_size claims.")
    return request, feed


def _wanted(request: InferRequest, names: list[str]) -> list[tuple[str, bool]]:
    """Each output to send, and whether as binary."""
    by_default = (request.parameters or {}).get("binary_data_output") is True
    if not request.outputs:
        return [(name, by_default) for name in dict.fromkeys(names)]
    wanted = {}
    for output in request.outputs:
        if output.name not in names:
            hint = did_you_mean(output.name, names) or f" It has {listed(names, 10)}."
            raise InputError("bad-output", f"The model has no output {quoted(output.name)}.{hint}")
        binary = _checked(output.parameters).binary_data
        wanted[output.name] = by_default if binary is None else binary
    return list(wanted.items())


def _checked(parameters: TensorParameters | None) -> TensorParameters:
    parameters = parameters or TensorParameters()
    for name in _OTHER_EXTENSIONS:
        if (parameters.model_extra or {}).get(name):
            raise InputError("bad-input", f"This server has no support for the parameter {name}. Leave it out.")
    return parameters
