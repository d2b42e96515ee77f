"""What one device's provider has said so far, on the way to one plan."""

from collections.abc import Mapping, Sequence

from partita.asking.provider_probe import ProviderProbe
from partita.devices.answers import Answers
from partita.devices.spec import Device
from partita.devices.support import Support
from partita.modelgraph.graph import Node
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.runtime.runtime_settings import short_name

_HIDDEN_PATH = "(a path, from --provider-option)"


class SupportCache:
    def __init__(self, probe: ProviderProbe, by_signature: bool) -> None:
        """With `by_signature`, one node's refusal holds for all like it, as it must in a devices file."""
        self.probe = probe
        self._by_signature = by_signature
        self._said: dict[str, dict[str, str | None]] = {}
        """By signature and node: why it was declined, or None."""
        # What the devices file rules out is never shown to the provider.
        narrowing = probe.device.model_copy(update={"ask_provider": False, "answers": None, "ops": "*"})
        self._narrowing = Support(narrowing)

    def learn(self, model: OnnxModel) -> bool:
        """Asks about the nodes of a kind that is new. Whether there were any."""
        new = [n for n in model.graph.nodes if n.signature not in self._said and not self._narrowing.refusal(n)]
        self.note(new, self.probe.survey(model, new))
        return bool(new)

    def note(self, nodes: Sequence[Node], declined: Mapping[str, str]) -> None:
        for node in nodes:
            self._said.setdefault(node.signature, {})[node.name] = declined.get(node.name)

    def answered(self, model_digest: str, pieces: Sequence[str] = ()) -> Device:
        """The device, with the answers."""
        device, facts = self.probe.device, self.probe.facts
        accepted, refused, refused_nodes = [], {}, {}
        for signature, said in sorted(self._said.items()):
            declined = {name: why for name, why in said.items() if why is not None}
            if declined and (self._by_signature or len(declined) == len(said)):
                refused[signature] = next(filter(None, declined.values()), "")
                continue
            accepted.append(signature)
            if declined:
                refused_nodes[signature] = declined
        answers = Answers(
            provider=short_name(device.runtime.provider),
            version=facts.version,
            options={key: _HIDDEN_PATH if {*"/\\"} & {*value} else value for key, value in facts.options.items()},
            model_sha256=model_digest,
            accepted=accepted,
            refused=refused,
            refused_nodes=refused_nodes,
            pieces=sorted(set(pieces)),
        )
        return device.model_copy(update={"answers": answers})
