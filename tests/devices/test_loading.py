import json
import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from partita.basics.errors import InputError
from partita.devices.devices_file import devices_from, load_devices, parse_devices
from partita.devices.operator_names import check_operators
from partita.devices.plain_yaml import parse_yaml
from partita.devices.presets import preset_file
from partita.devices.spec import PRESET_NAMES, Device, DeviceList, Link, OpRule

EVERY_FIELD = """\
devices:
  - name: npu  # für Tests
    count: 2
    ops:
      - ai.onnx:Conv
      - com.microsoft:Gelu
      - {op: Resize, dtypes: [Float32], max_rank: 4, attributes: {mode: nearest}, constant_inputs: [2]}
    nodes: [conv2d_0, 17, 007, no]
    except_ops: [Softmax]
    static_shapes_only: yes
    gflops: 2e3
    memory_gb_per_s: 50
    launch_ms: 0.05
    link: {gb_per_s: 8, latency_ms: 1e-2}
    max_weight_bytes: 8MiB
    max_memory_bytes: 1.1 GB
    runtime: {provider: cpu, threads: 1, fuser: default}
  - name: cpu
    ops: "*"
"""


def refusal_of(text):
    with pytest.raises(InputError) as caught:
        parse_devices(text.encode() if isinstance(text, str) else text)
    assert caught.value.field == "devices"
    assert len(str(caught.value).splitlines()) <= 6
    return str(caught.value)


def test_every_field_is_read():
    npu, cpu = parse_devices(EVERY_FIELD.encode()).devices
    resize = OpRule(op="Resize", dtypes=["float32"], max_rank=4, attributes={"mode": ["nearest"]}, constant_inputs=[2])
    assert npu.ops == ["Conv", "com.microsoft:Gelu", resize]
    assert npu.nodes == ["conv2d_0", "17", "007", "no"]
    assert (npu.gflops, npu.link, npu.static_shapes_only) == (2000, Link(gb_per_s=8, latency_ms=0.01), True)
    assert (npu.max_weight_bytes, npu.max_memory_bytes) == (8 * 2**20, 1_100_000_000)
    assert (npu.instance_names, cpu.instance_names, cpu.ops) == (["npu:0", "npu:1"], ["cpu"], "*")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r", "  \n"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline):
    assert parse_devices(EVERY_FIELD.replace("\n", newline).encode(encoding)) == parse_devices(EVERY_FIELD.encode())


@pytest.mark.parametrize(
    "text",
    [
        '{\n\t"$schema": "devices.schema.json",\n\t"devices": [{"name": "cpu", "ops": "*"}]\n}',
        '[{"name": "cpu", "ops": ["*"],},]  # flow style',
        '---\n- {name: " cpu ", ops: "*"}\n---\n',
        'x-base: &base {name: other, ops: "*"}\ndevices:\n  - <<: *base\n    name: cpu',
    ],
)
def test_other_ways_to_write_a_list(text):
    assert parse_devices(text.encode()).devices == [Device(name="cpu", ops="*")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("name: npu\nops: [Conv]", "no list of devices"),
        ("devices: []", "at least 1"),
        ("device: []", 'Did you mean "devices"?'),
        ("devices:\n  - name: a\n   ops: []", "line 3"),
        ("devices:\n\t- name: a", "not tabs"),
        ("devices:\n  - name:\xa0a\n    count: 2", "non-breaking spaces"),
        ("```yaml\n- name: a\n```", "Markdown fence"),
        ("- name: a\n  ops: *\n", 'Write "*" in quotes'),
        ("- name: a\n  ops: \u201c*\u201d", "plain quotes"),
        ("- name: a\n  ops: Conv, Relu", "[Conv, Relu]"),
        ('{"devices": [{"name": "a"}', "line 1"),
        ("- name: a\n  ops: []\n  name: b", 'line 3: the key "name" is repeated'),
        ('{"devices": [], "devices": []}', "twice"),
        ("- {name: a}\n---\n- {name: b}", "second document"),
        ("- !!python/object:dict {}", "tag"),
        ("- name: a\n  ops: &loop [*loop]", "no complete anchor"),
        ("- {[a]: b}", "plain name"),
        ("- name: a\n\x01", "line 2: it holds a control character"),
        (b"- name: caf\xe9", "Save it as UTF-8"),
        pytest.param("[" * 100_000, "levels deep", id="deep-yaml"),
        pytest.param('{"a":' * 100_000, "levels deep", id="deep-json"),
        pytest.param(" " * (16 * 2**20 + 1), "over the limit", id="huge"),
        ("[{name: a}, {name: a}]", 'two devices are named "a"'),
        ("[{name: a, count: 2}, {name: a}]", 'two devices are named "a"'),
        ("[{name: a, count: 2}, {name: 'a:1'}]", '"a:1" is both a device and an instance of "a"'),
        ("[{name: 'a:1', count: 3}, {name: a, count: 2}]", '"a:1" is both a device and an instance of "a"'),
        ("[{name: a, count: 1000000000000}]", "1024"),
        ("[{name: a, count: 1000}, {name: b, count: 25}]", "1,025 instances"),
        ("[{name: a, count: 0}]", "count"),
        ("[{name: ''}]", "printable"),
        ('[{name: "a\\e[0m"}]', "printable"),
        ("[{name: a, count: true}]", "count: should be a number, not true"),
        ("[{name: a, gflops: true}]", "gflops: should be a number, not true"),
        ("[{name: a, max_weight_bytes: false}]", "should be a number, not false"),
        ("[{name: a, link: {gb_per_s: true}}]", "link.gb_per_s: should be a number"),
        ("[{name: a, runtime: {threads: true}}]", "runtime.threads: should be a number"),
        ("[{name: a, ops: [{op: Conv, constant_inputs: [true]}]}]", "should be a number"),
        ("[{name: a, gflops: 0}]", "gflops"),
        ("[{name: a, gflops: 1e999}]", "finite"),
        ("[{name: a, launch_ms: nan}]", "finite"),
        ("[{name: a, launch_ms: -1}]", "launch_ms"),
        ("[{name: a, max_weight_bytes: 8 meg}]", "such as 8MiB"),
        ("[{name: a, exept_ops: []}]", 'Did you mean "except_ops"?'),
        ("[{name: a, ops: [{op: Conv, dtype: [int8]}]}]", 'ops[0]: unknown field "dtype". Did you mean "dtypes"?'),
        ("[{name: a, ops: [{op: Conv, dtypes: [flaot16]}]}]", 'Did you mean "float16"?'),
        ("[{name: a, ops: [{op: Conv, dtypes: [float]}]}]", 'Did you mean "float32"?'),
        ("[{name: a, ops: [{op: Conv, attributes: {group: {max: 1}}}]}]", "allowed values"),
        ("[{name: a, ops: [{op: '*', max_rank: 4}]}]", "one operator"),
        ("[{name: a, preset: nnpai}]", 'Did you mean "nnapi"?'),
        ("coreml-mlprogam\n", 'Did you mean "coreml-mlprogram"?'),
        ("[{name: a, ops_file: ops.txt}]", "only on the command line"),
    ],
)
def test_bad_input_names_its_cause(text, words):
    assert words in refusal_of(text)


def test_an_alias_bomb_is_refused():
    levels = "".join(f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30))
    assert "aliases" in refusal_of(f"x-0: &a0 [Conv]\n{levels}devices: [{{name: a, ops: *a29}}]")


def test_a_small_file_cannot_ask_for_much_work_through_aliases():
    ops, devices = (", ".join([alias] * 300) for alias in ("*op", "*device"))
    text = f"x-a: &op {{op: Conv}}\nx-b: &device {{name: npu, ops: [{ops}]}}\ndevices: [{devices}]"
    assert "Use fewer aliases" in refusal_of(text)


def test_nesting_built_from_aliases_is_refused():
    levels = "".join(f"x-{n}: &a{n} {'[' * 50}*a{n - 1}{']' * 50}\n" for n in range(1, 40))
    assert "devices[0]" in refusal_of(f"x-0: &a0 [Conv]\n{levels}devices: [{{name: a, ops: *a39}}]")


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**20), 10**20) | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner | st.text("ab :#-'"), max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=60)
@given(PLAIN)
def test_yaml_reads_back_what_pyyaml_writes(value):
    assert parse_yaml(yaml.safe_dump(value), "devices") == value


@pytest.mark.slow
@settings(max_examples=100)
@given(st.sampled_from(sorted(Device.model_fields)), PLAIN)
def test_any_value_in_any_field_loads_or_is_an_input_error(field, value):
    try:
        devices = devices_from([{"name": "npu", field: value}])
    except InputError:
        return
    assert devices_from(json.loads(devices.model_dump_json())) == devices


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESET_NAMES)
def test_a_preset_is_the_same_however_it_is_given(name):
    devices = load_devices(name)
    assert [(device.name, device.ops == "*") for device in devices.devices] == [(name, False), ("cpu", True)]
    assert devices == parse_devices(f"{name.upper()}\r\n".encode()) == devices_from(name)
    assert devices == parse_devices(preset_file(name).encode())
    assert devices == DeviceList.model_validate(devices.model_dump()) == devices_from(devices.model_dump(mode="json"))
    assert (devices.devices[0].link, devices.devices[0].gflops) == (None, None)


@pytest.mark.slow
def test_presets_load_without_importing_onnxruntime():
    script = "import sys, partita.devices.devices_file as d; d.load_devices('nnapi')\n"
    script += "print({'onnx', 'onnxruntime'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_source_that_is_neither_file_nor_preset(tmp_path):
    with pytest.raises(InputError, match='Did you mean "nnapi"'):
        load_devices("napi")
    with pytest.raises(InputError, match="No such file"):
        load_devices(str(tmp_path / "devices.yaml"))


@pytest.mark.parametrize(
    "text",
    [
        '// Our board: rev 2\n{\n "devices": [{"name": "a//b", "ops": ["Abs"]}]\n}',
        '/* Our\n board */ [{"name": "a//b", // fast\n "ops": ["Abs" /*, "Det" */]},// "more"\n]',
    ],
)
def test_json_may_have_comments(text):
    assert parse_devices(text.encode()) == devices_from([{"name": "a//b", "ops": ["Abs"]}])


def test_a_comment_of_json_in_yaml_is_named():
    with pytest.raises(InputError, match="line 1: a comment in YAML starts with #"):
        parse_devices(b"// Our board\n\ndevices:\n  - name: npu\n")


def with_ops_file(folder, content):
    (folder / "lists").mkdir()
    (folder / "lists" / "ops").write_bytes(content)
    (folder / "devices.yaml").write_text("[{name: npu, ops_file: lists/ops, ops: [Abs]}]")
    return load_devices(str(folder / "devices.yaml")).devices[0].ops


@pytest.mark.parametrize(
    "text",
    [
        "# ours\r\n Conv \r\n\r\nai.onnx:ArgMax  # new\r\ncom.acme:Warp",
        "<!--\n|Relu||\n-->\n|Operator|Note|\n|---|---|\n|ai.onnx:Conv|Fast.|\n|ai.onnx:Argmax||\n|com.acme:Warp||\n",
        "# Our NPU\n\nSome prose.\n\nOperator | Note\n:-- | --\n`Conv` | a\nArgMax |\n| com.acme:Warp | b |\n",
    ],
)
def test_an_ops_file_beside_the_devices_file_extends_ops(tmp_path, text):
    assert with_ops_file(tmp_path, text.encode("utf-16")) == ["Conv", "ArgMax", "com.acme:Warp", "Abs"]


@pytest.mark.parametrize(("content", "words"), [(b"Abs\nConv, Relu\n", "Line 2"), (b"# none\n", "no operators")])
def test_a_bad_ops_file(tmp_path, content, words):
    with pytest.raises(InputError, match=words):
        with_ops_file(tmp_path, content)


KNOWN = frozenset({"Conv", "ArgMax", "Softmax", "com.microsoft:Gelu", "com.microsoft:FusedGemm"})


@pytest.mark.parametrize(
    ("fields", "meant"),
    [
        ({"ops": ["Covn"]}, "Conv"),
        ({"ops": [{"op": "Argmax"}]}, "ArgMax"),
        ({"ops": "*", "except_ops": ["softmax"]}, "Softmax"),
        ({"ops": ["FusedGemm"]}, "com.microsoft:FusedGemm"),
        ({"ops": ["com.microsoft:GELU"]}, "com.microsoft:Gelu"),
        ({"ops": ["com.microsoft:FusedGem"]}, "com.microsoft:FusedGemm"),
    ],
)
def test_a_misspelt_operator_gets_a_suggestion(fields, meant):
    with pytest.raises(InputError, match=f'Did you mean "{meant}"'):
        check_operators(devices_from([{"name": "npu", **fields}]), KNOWN)


@pytest.mark.parametrize("name", PRESET_NAMES)
def test_a_presets_names_and_unknown_domains_are_not_misspelt(name):
    ops = ["com.acme:Warp", "com.microsoft:QAttention", "SimplifiedLayerNormalization"]
    devices = devices_from([{"name": "npu", "preset": name, "ops": ops}])
    assert check_operators(devices, KNOWN) is None
