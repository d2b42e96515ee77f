"""What an execution provider said about a model's nodes, in the form that a devices file and a bundle store."""

from typing import Annotated

from pydantic import Field

from partita.basics.field_types import Name, NodeName, Spec
from partita.runtime.runtime_settings import OptionValue

MAX_REASON = 600

Signature = Annotated[str, Field(pattern=r"^\S*-[0-9a-f]{16}$")]
"""An operator and a hash, as in `Node.signature`."""
Reason = Annotated[str, Field(max_length=MAX_REASON)]


class Answers(Spec):
    """What `partita probe` saves. A signature is an operator, and a hash of the form in which a node uses it."""

    provider: Name
    """The provider that answered."""
    version: Name
    """The provider's version."""
    options: dict[Name, OptionValue] = Field({})
    """The options that the provider was given."""
    model_sha256: NodeName
    """The hash of the model that the provider was asked about."""
    accepted: list[Signature] = Field([])
    """The signatures of the nodes that the provider took."""
    refused: dict[Signature, Reason] = Field({})
    """The signatures of the nodes that the provider declined, each with its reason, or with "" if it gave none."""
    refused_nodes: dict[Signature, dict[NodeName, Reason]] = Field({})
    """Only in a bundle: the nodes that the provider declined, by name, though it took others with their signature."""
    pieces: list[Signature] = Field([])
    """The fingerprints of the subgraphs that loaded with the CPU forbidden."""

    def reason_against(self, signature: str, name: str) -> str | None:
        """Why the provider declined a node, which may be "". It is None if the node was not declined."""
        return self.refused.get(signature, self.refused_nodes.get(signature, {}).get(name))
