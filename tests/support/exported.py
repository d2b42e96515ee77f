"""Loads an export as an app would, on onnxruntime alone."""

import json

import onnx
import onnxruntime as ort

import partita
from tests.support.onnx_models import saved
from tests.support.onnx_oracle import assert_same, run_whole

CPU_PROVIDER = "CPUExecutionProvider"


class App:
    """`placement` has the provider of each node that onnxruntime kept or made."""

    def __init__(self, folder, variant="", name="app", **config):
        self.settings = json.loads((folder / f"{name}.session.json").read_text())
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        config = {"session.record_ep_graph_assignment_info": "1", **self.settings["session_config"], **config}
        for key, value in config.items():
            options.add_session_config_entry(key, value)
        for provider in self.settings["providers"]:
            device = next(each for each in ort.get_ep_devices() if each.ep_name == provider["name"])
            options.add_provider_for_devices([device], provider["options"])
        (self.file,) = [folder / each["file"] for each in self.settings["models"] if each["variant"] == variant]
        self.session = ort.InferenceSession(self.file, options, enable_fallback=0)
        entries = self.session.get_provider_graph_assignment_info()
        self.placement = {node.name: entry.ep_name for entry in entries for node in entry.get_nodes()}

    @property
    def model(self):
        return onnx.load(self.file, load_external_data=False)

    @property
    def disabled(self):
        return self.settings["session_config"].get("optimization.disable_specified_optimizers", "")

    def run(self, feed):
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, feed), strict=True))


def planned(folder, model, devices, **options):
    partita.partition(saved(model, folder), devices, out=folder / "bundle", min_sqnr_db="none", **options)
    return folder / "bundle"


def exported(folder, model, devices, feed=None, **options):
    """Partitions and exports the model into `folder / "app"`. Given a feed, the app must give the model's outputs."""
    partita.export(planned(folder, model, devices, **options), folder / "app" / "app.onnx")
    app = App(folder / "app")
    if feed is not None:
        assert_same(app.run(feed), run_whole(folder / "model.onnx", feed))
    return app
