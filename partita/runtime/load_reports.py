"""What the process that holds a provider tells the one that plans."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ProviderInfo:
    version: str
    options: dict[str, str]


@dataclass(frozen=True)
class DeclinedNode:
    name: str
    """Its name in the session. onnxruntime may have made the node, or renamed it."""
    op: str
    reason: str
    """The reason that the provider gave, if any."""


@dataclass(frozen=True)
class LoadReport:
    declined: tuple[DeclinedNode, ...] = ()
    took_any: bool = True
    failure: str | None = None
    """Why the model didn't load."""
