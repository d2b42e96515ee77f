"""Collects what one device's provider has said about nodes while one plan is made."""

from collections.abc import Mapping, Sequence

from partita.asking.provider_probe import ProviderProbe
from partita.devices.answers import Answers
from partita.devices.support import Support
from partita.modelgraph.graph import Node
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.runtime.runtime_settings import short_name

_HIDDEN_PATH = "(a path, from --provider-option)"


class SupportCache:
    """A provider's answers so far. It asks about each signature once."""

    def __init__(self, probe: ProviderProbe, by_signature: bool) -> None:
        """With `by_signature`, one node's refusal holds for all with its signature, as it must in a devices file."""
        self.probe = probe
        self._by_signature = by_signature
        self._answers: dict[str, dict[str, str | None]] = {}
        """By signature and then by node: why the node was declined, or None if it was taken."""
        # What the devices file rules out is never shown to the provider.
        unasked = probe.device.model_copy(update={"ask_provider": False, "answers": None, "findings": None, "ops": "*"})
        self._allowed_by_file = Support(unasked)

    def ask_about_new_nodes(self, model: OnnxModel) -> bool:
        """Asks about the model's nodes whose signature is new, and returns whether there were any."""
        new = [
            n for n in model.graph.nodes if n.signature not in self._answers and not self._allowed_by_file.refusal(n)
        ]
        self.record(new, self.probe.ask_about(model, new))
        return bool(new)

    def record(self, nodes: Sequence[Node], declined: Mapping[str, str]) -> None:
        """Records the answers about `nodes`. Those that `declined` has no reason for were taken."""
        for node in nodes:
            self._answers.setdefault(node.signature, {})[node.name] = declined.get(node.name)

    def answers(self, model_digest: str, pieces: Sequence[str] = ()) -> Answers:
        """The answers so far, in the form that a device holds. `pieces` are the fingerprints of those that loaded."""
        device, provider_info = self.probe.device, self.probe.provider_info
        accepted, refused, refused_nodes = [], {}, {}
        for signature, by_node in sorted(self._answers.items()):
            declined = {name: why for name, why in by_node.items() if why is not None}
            if declined and (self._by_signature or len(declined) == len(by_node)):
                refused[signature] = next(filter(None, declined.values()), "")
                continue
            accepted.append(signature)
            if declined:
                refused_nodes[signature] = declined
        return Answers(
            provider=short_name(device.runtime.provider),
            version=provider_info.version,
            options={
                key: _HIDDEN_PATH if {*"/\\"} & {*value} else value for key, value in provider_info.options.items()
            },
            model_sha256=model_digest,
            accepted=accepted,
            refused=refused,
            refused_nodes=refused_nodes,
            pieces=sorted(set(pieces)),
        )
