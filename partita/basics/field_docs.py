"""Puts the docstring under each field of a pydantic model into its JSON schema."""

import ast
import inspect
import textwrap
from functools import cache
from itertools import pairwise
from typing import Any

from pydantic import BaseModel


def describe_fields(schema: dict[str, Any], model: type[Any]) -> None:
    """Adds the fields' docstrings to a model's schema. Use it as the model's `json_schema_extra`.

    Pydantic's own `use_attribute_docstrings` would read the source at every start of the command.
    """
    properties = schema.get("properties", {})
    for kind in reversed(model.__mro__):
        if issubclass(kind, BaseModel) and kind is not BaseModel and inspect.get_annotations(kind):
            for name, text in _field_docs(kind).items():
                if name in properties:
                    properties[name]["description"] = text


@cache
def _field_docs(kind: type) -> dict[str, str]:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    except (OSError, TypeError):
        # A class that was typed at a prompt has no source.
        return {}
    docs = {}
    assert isinstance(definition, ast.ClassDef)
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docs[name] = inspect.cleandoc(text)
    return docs
