"""The parts of the OpenAPI description that FastAPI can't infer, since routes read their bodies as streams."""

import copy
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from partita.analysis.gates.gate_options import Gates
from partita.analysis.sweeps.sweep_options import SweepOptions
from partita.api.client.upload_names import DIGEST_PATTERN
from partita.api.options import Options
from partita.basics.options.declaration import Option, declared_options
from partita.basics.options.parsing import options_schema
from partita.basics.options.syntax import Entries
from partita.devices.cost_tables import CostTable
from partita.devices.spec import PRESET_NAMES, Device
from partita.modelgraph.json_graph import JsonGraph
from partita.planning.plan import Plan
from partita.service.http.error_replies import PROBLEM_JSON
from partita.service.inference.messages import InferRequest
from partita.service.jobs.problem_details import ProblemDetails
from partita.service.jobs.request_fields import DECLARED_FIELDS

DESCRIPTION = """Splits a model graph between devices, stores the plan, and runs it.

`curl -F model=@m.onnx -F devices=nnapi localhost:8000/v1/partitions` is a whole request.
`/v1` errors are RFC 9457 problem details with a stable `code`. `/v2` is the Open Inference Protocol."""

_MODELS: tuple[type[BaseModel], ...] = (Plan, ProblemDetails, Device, CostTable, JsonGraph, InferRequest)
_V2_ERROR = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}


def _ref(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}


def _file(description: str) -> dict[str, Any]:
    return {"type": "string", "format": "binary", "description": description}


def _body(content: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": content}}


def _object(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def _files(description: str) -> dict[str, Any]:
    return {"type": "array", "items": _file(description), "description": description, "default": []}


def _form(schema: str, *declarations: type) -> dict[str, Any]:
    """A form's body. A list is sent as a repeated field: clients would otherwise join its items with commas."""
    options = [option for declaration in declarations for option in declared_options(declaration).values()]
    repeated = [option.name for option in options if option.is_repeated and not option.is_uploaded]
    return {"schema": _ref(schema), "encoding": {name: {"style": "form", "explode": True} for name in repeated}}


def _form_field(option: Option, in_json: dict[str, Any]) -> dict[str, Any]:
    """An option's schema in a form, which has files, but neither objects nor null."""
    if option.is_uploaded:
        return _files(option.description) if option.is_repeated else _file(option.description)
    plain = {key: value for key, value in in_json.items() if key != "anyOf" and value is not None}
    if isinstance(option.syntax, Entries):
        return {**plain, "type": "array", "items": {"type": "string"}}
    if "default" in plain:
        return in_json
    # It starts blank, where /docs would make a value up.
    return {**in_json.get("anyOf", [{}])[0], "example": "", **plain}


def _request_schemas(name: str, options: dict[str, dict[str, Any]], *required: str) -> dict[str, Any]:
    """The schemas of a request with these options, as JSON and as a form."""
    in_a_form = {key: _form_field(DECLARED_FIELDS[key], schema) for key, schema in options.items()}
    return {
        f"{name}Json": _object(_JSON_FIELDS | options, "devices", *required),
        f"{name}Form": _object(_FORM_FIELDS | in_a_form, "model", "devices", *required),
    }


_DATA_FILES = _files("An external data file, under the name that the model records.")
_FORM_FIELDS = {
    "model": _file("An ONNX model or a JSON graph; or, as text, the digest of a stored model."),
    "devices": _file("A devices file in YAML or JSON; or, as text, the same or a preset's name."),
    "data": _DATA_FILES,
}
_JSON_FIELDS = {
    "graph": _ref("JsonGraph"),
    "model": {"type": "string", "pattern": DIGEST_PATTERN, "description": "A stored model, in place of `graph`."},
    "devices": {"anyOf": [{"type": "array", "items": _ref("Device")}, {"enum": list(PRESET_NAMES)}]},
}
_GRAPH_EXAMPLE = {
    "graph": {
        "inputs": ["x"],
        "outputs": ["y"],
        "nodes": [
            {"name": "conv", "op": "conv2d", "inputs": ["x"], "outputs": ["c"]},
            {"name": "nms", "op": "nms", "inputs": ["c"], "outputs": ["y"]},
        ],
    },
    "devices": [{"name": "npu", "ops": ["conv2d"]}, {"name": "cpu", "ops": "*"}],
}
_OPTIONS_EXAMPLE = {**_GRAPH_EXAMPLE, "objective": "throughput", "pin": ["conv=cpu"]}
_INFER_EXAMPLE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [0.5, 1.5]}]}

PARTITION_BODY = _body(
    {
        "application/json": {
            "schema": _ref("PartitionJson"),
            "examples": {
                "graph": {"summary": "A JSON graph", "value": _GRAPH_EXAMPLE},
                "options": {"summary": "The same, with options", "value": _OPTIONS_EXAMPLE},
            },
        },
        "multipart/form-data": _form("PartitionForm", Options, Gates),
    }
)
SWEEP_BODY = _body(
    {
        "application/json": {"schema": _ref("SweepJson"), "example": {**_GRAPH_EXAMPLE, "vary": ["npu.launch_ms=0,1"]}},
        "multipart/form-data": _form("SweepForm", Options, Gates, SweepOptions),
    }
)
MODEL_BODY = _body(
    {"multipart/form-data": {"schema": _object({"model": _file("The model."), "data": _DATA_FILES}, "model")}}
)
INFER_BODY = _body({"application/json": {"schema": _ref("InferRequest"), "example": _INFER_EXAMPLE}})


def described(app: FastAPI) -> dict[str, Any]:
    description = copy.deepcopy(app.openapi())
    schemas = description["components"]["schemas"]
    keyed = [(model, "validation") for model in _MODELS]
    schemas |= models_json_schema(keyed, ref_template="#/components/schemas/{model}")[1]["$defs"]  # type: ignore[arg-type]
    options = options_schema(Options) | options_schema(Gates)
    schemas |= _request_schemas("Partition", options)
    # A sweep has other defaults for these, which a form that sent the partition's would turn off.
    options |= options_schema(SweepOptions)
    for name in ("partitioner", "objective", "vary"):
        options[name] = {key: value for key, value in options[name].items() if key != "default"}
    options["vary"]["example"] = ["cpu.count=1,2"]
    schemas |= _request_schemas("Sweep", options, "vary")
    for name in ("HTTPValidationError", "ValidationError"):
        schemas.pop(name, None)
    for path, operations in description["paths"].items():
        for operation in operations.values():
            _correct_errors(operation["responses"], path.startswith("/v2"))
    return description


def _correct_errors(responses: dict[str, Any], is_v2: bool) -> None:
    # FastAPI's own 422, which `framework_error` turns into a 400.
    if PROBLEM_JSON not in responses.get("422", {}).get("content", {}):
        responses.pop("422", None)
    for response in responses.values():
        if is_v2 and PROBLEM_JSON in response.get("content", {}):
            response["content"] = {"application/json": {"schema": _V2_ERROR}}
