"""Draws a model from the operators' schemas, node by node. A node stays only if onnxruntime runs it."""

import itertools
import math
from dataclasses import dataclass, field, replace
from functools import cache
from types import SimpleNamespace

import numpy as np
from onnx import AttributeProto, ModelProto, TensorProto, defs, helper, numpy_helper

from partita.modelgraph.onnx_model.shapes.lone_node import CRASH_ON_EMPTY
from partita.runtime.operator_schemas import runtime_schemas
from tests.support.differential.contrib_recipes import CONTRIB_RECIPES, DOMAIN
from tests.support.differential.recipes import ANY, RECIPES, SWITCHES, WORDS, Dice
from tests.support.onnx_oracle import run_whole

OPSETS = (7, 8, 9, 9, 10, 10, 11, 11, 12, 13, 13, 14, 15, 16, 17, 18, 18, 19, 20, 21, 21, 22, 23, 23, 24, 25, 26)
_DTYPES = {"float": 14, "int64": 4, "double": 1, "int32": 2, "bool": 1, "uint8": 1, "int8": 0.5, "string": 0.1}
_NUMPY = {name: np.dtype({"float": "float32", "string": "object"}.get(name, name)) for name in _DTYPES}
_HALF = np.dtype("float16")
_RECIPES = RECIPES | CONTRIB_RECIPES
_RANDOM = ("Bernoulli", "Multinomial", "Random")
# Shape arithmetic is made of these, and so is most of a real model.
_COMMON = "Add Cast Concat Conv Div Equal Expand Gather MatMul Mul Range Reshape Shape Slice Sub Unsqueeze Where"
# onnxruntime's optimizers fuse, move or remove these.
_FUSED = (
    "Add Add AveragePool BatchNormalization Cast Clip Concat Conv Conv DequantizeLinear Div Dropout Expand Gather Gemm "
    "HardSigmoid Identity LayerNormalization LeakyRelu MatMul MatMul MaxPool Mul Mul Not Pad QuantizeLinear ReduceMean "
    "Relu Reshape Resize Sigmoid Slice Softmax Split Squeeze Transpose Transpose Unsqueeze Where"
)
_QUANTIZED = (
    "Add Add AveragePool Clip Concat Conv Conv Gather Gemm GlobalAveragePool LeakyRelu MatMul MatMul MaxPool Mul Pad "
    "Relu Reshape Resize Sigmoid Softmax Split Transpose"
)
_MOST_ELEMENTS = 6000
_OPTIONAL, _VARIADIC = defs.OpSchema.FormalParameterOption.Optional, defs.OpSchema.FormalParameterOption.Variadic


class RefusedError(Exception):
    """onnxruntime doesn't run what was drawn."""


def run(model, feed):
    try:
        results = run_whole(model, feed)
    except Exception as error:  # onnxruntime's errors share no narrower class.
        raise RefusedError(str(error)) from None
    for array in itertools.chain.from_iterable(map(arrays_in, results.values())):
        # Beyond these, rounding alone could tell two right results apart.
        if array.size > _MOST_ELEMENTS or (array.dtype.kind == "f" and not (abs(array) < 1e4).all()):
            raise RefusedError("too large")
    return results


def arrays_in(value):
    return value if isinstance(value, list) else [] if value is None else [value]


def numbers(dice, shape, dtype):
    """Quarters, whose sums and products are exact. A few integers are large enough to overflow."""
    drawn = np.random.default_rng(dice.getrandbits(32)).integers(-8 if dice.chance(0.6) else 1, 9, shape)
    if dtype.kind == "O":
        return np.array(np.array(["a", "b a", "A"], object)[drawn % 3], object)
    if dtype == np.int32 and dice.chance(0.1):
        return np.array(abs(drawn) * 2**27, dtype)
    return np.array({"f": drawn / 4, "b": drawn % 2, "u": abs(drawn)}.get(dtype.kind, drawn // 2), dtype)


def _code(value):
    return helper.np_dtype_to_tensor_dtype(arrays_in(value)[0].dtype)


def _declared(name, value, shape=None):
    make = helper.make_tensor_sequence_value_info if isinstance(value, list) else helper.make_tensor_value_info
    return make(name, _code(value), shape)


@cache
def _schemas(opset):
    found = {}
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda schema: (schema.name, schema.since_version)):
        if not schema.domain and schema.since_version <= opset:
            found[schema.name] = schema
    return {name: schema for name, schema in found.items() if not schema.deprecated}


@cache
def _contrib_schemas():
    """onnxruntime's own schemas by `domain:operator`, with the attributes that ONNX's have."""

    def formal(given):
        option = defs.OpSchema.FormalParameterOption(given.option.value)
        return SimpleNamespace(name=given.name, type_str=given.typeStr, types=given.types, option=option)

    return {
        name: SimpleNamespace(
            name=name,
            inputs=list(map(formal, schema.inputs)),
            outputs=list(map(formal, schema.outputs)),
            min_output=schema.min_output,
            attributes={
                key: SimpleNamespace(required=spec.required, type=spec.type.value)
                for key, spec in schema.attributes.items()
            },
        )
        for schema in runtime_schemas()
        if (name := f"{schema.domain}:{schema.name}") in CONTRIB_RECIPES
    }


@dataclass
class Graph:
    """The main graph or a body, with the value that each tensor has on one feed."""

    dice: Dice
    opset: int
    float_type: np.dtype = _NUMPY["float"]
    has_contrib: bool = False
    is_chain: bool = False
    """Whether it is drawn for the optimizers: each node reads the last, and most other operands are weights."""
    values: dict = field(default_factory=dict)
    inputs: list = field(default_factory=list)
    weights: list = field(default_factory=list)
    settings: set = field(default_factory=set)
    """Inputs whose values can't be drawn again."""
    visible: list = field(default_factory=list)
    nodes: list = field(default_factory=list)
    depth: int = 0

    def grow(self, count, wanted=None):
        schemas = _schemas(self.opset) | _contrib_schemas()
        kinds = (list(_schemas(self.opset)), _COMMON.split(), _FUSED.split(), ("If", "Loop", "Scan"), ("",))
        shares = (5, 0, 37, 0, 6) if self.is_chain else (28, 10, 6, 2, 2)
        for _ in range(count):
            kind = self.dice.choices((*kinds, list(CONTRIB_RECIPES)), (*shares, 35 * self.has_contrib))[0]
            op = wanted or self.dice.choice(kind)
            for _ in range(4 if op in schemas or not op else 0):
                nodes, visible = len(self.nodes), len(self.visible)
                try:
                    self._BLOCKS.get(op, Graph._operator)(self, schemas.get(op))
                    break
                except RefusedError:
                    del self.nodes[nodes:], self.visible[visible:]

    def add(self, op, inputs, outputs=1, **attributes):
        names = [f"t{len(self.values) + position}" for position in range(outputs)]
        domain, _, op_type = op.rpartition(":")
        node = helper.make_node(op_type, inputs, names, domain=domain or None, **attributes)
        feed = {name: self.values[name] for name in _reads([node]) if name in self.values}
        if any(not arrays_in(value) for value in feed.values()):
            raise RefusedError("no type")
        # onnxruntime aborts on these.
        filled = inputs if op in CRASH_ON_EMPTY else inputs[:3] if domain else inputs[-1:] if op == "Resize" else []
        if not all(feed[name].size for name in filled if name):
            raise RefusedError("empty")
        ends = [helper.make_empty_tensor_value_info(name) for name in names]
        graph = helper.make_graph([node], "node", [_declared(*item) for item in feed.items()], ends)
        # A body's own tensors are not fed.
        for made in _made([node]):
            if made in feed:
                del feed[made]
                graph.input.remove(next(value for value in graph.input if value.name == made))
        self.values |= run(_model(graph, self.opset), feed)
        self.nodes.append(node)
        # Of a random result, only the shape is read.
        self.visible += [] if op.startswith(_RANDOM) else names
        return names[0]

    def named(self, value, among=None):
        name = f"t{len(self.values)}"
        self.values[name] = value
        if among is not None:
            among.append(name)
        return name

    def weight(self, value, dtype=None):
        return self.named(np.array(value, dtype), self.weights)

    def fresh(self, shape, dtype):
        is_weight = self.dice.chance(0.8 * bool(self.inputs) if self.is_chain else 0.35)
        value = numbers(self.dice, shape, dtype)
        # Optimizers remove a node that adds 0 or multiplies by 1.
        if self.is_chain and is_weight and dtype.kind != "O" and self.dice.chance(0.15):
            value = np.full(shape, self.dice.randint(0, 1), dtype)
        name = self.named(value, self.weights if is_weight else self.inputs)
        self.visible.append(name)
        return name

    def pick(self, fits, probability=1.0):
        """An earlier tensor, most often a recent one."""
        found = [name for name in self.visible if isinstance(value := self.values[name], np.ndarray) and fits(value)]
        if not (found and self.dice.chance(probability)):
            return None
        return self.dice.choice(found[-self.dice.choice((1, 3, 99)) :])

    def operand(self, shape, dtype):
        earlier = self.pick(lambda value: (value.shape, value.dtype) == (shape, dtype), 0.2 if self.is_chain else 0.6)
        return earlier or self.fresh(shape, dtype)

    def setting(self, value):
        """A weight, an input, or what exporters write: arithmetic on other tensors' sizes."""
        if (
            value.dtype == np.int64
            and value.ndim <= 1
            and 0 < value.size <= 4
            and self.dice.chance(0.1 if self.is_chain else 0.4)
        ):
            parts = [self._from_a_size(int(item), value.ndim) for item in value.flat]
            return self.add("Concat", parts, axis=0) if len(parts) > 1 else parts[0]
        if self.dice.chance(0.85):
            return self.weight(value)
        self.settings.add(name := self.named(value, self.inputs))
        return name

    def _from_a_size(self, wanted, rank):
        source = self.pick(lambda value: wanted in value.shape, 0.8) or self.pick(lambda value: value.ndim, 0.3)
        if source is None or abs(wanted) > 100:
            return self.weight([wanted] if rank else wanted)
        shape = self.values[source].shape
        axis = shape.index(wanted) if wanted in shape else self.dice.randrange(len(shape))
        size = self.add("Gather", [self.add("Shape", [source]), self.weight([axis] if rank else axis)])
        return size if shape[axis] == wanted else self.add("Add", [size, self.weight(wanted - shape[axis])])

    def _operator(self, schema):
        dice, (ranks, recipe) = self.dice, _RECIPES.get(schema.name, (ANY, lambda r, x: {}))
        bound, first, shape = {}, None, ()
        if ranks and schema.inputs:
            first = self._first(schema.inputs[0], ranks)
            shape, bound[schema.inputs[0].type_str] = (example := arrays_in(self.values[first])[0]).shape, example.dtype
        given = recipe(dice, shape)
        formals = list(schema.inputs)
        if formals and formals[-1].option == _VARIADIC:
            formals += formals[-1:] * (given.get("count", dice.randint(1, 3)) - 1)
        inputs = [first] if first else []
        for position, formal in list(enumerate(formals))[len(inputs) :]:
            forced = (f"{formal.name}!", f"{position}!")
            key = next((key for key in (*forced, formal.name, position) if key in given), None)
            wanted = given.get(key, None if schema.name in _RECIPES and formal.option == _OPTIONAL else ...)
            if wanted is None or (formal.option == _OPTIONAL and key not in forced and dice.chance(0.35)):
                inputs.append("")
                continue
            dtype = bound.setdefault(formal.type_str, self._dtype(formal.types))
            if wanted is ... or isinstance(wanted, tuple):
                inputs.append(self.operand(dice.broadcast(shape) if wanted is ... else wanted, dtype))
            else:
                inputs.append(self.setting(np.array(wanted).astype(dtype)))
        while inputs and not inputs[-1]:
            inputs.pop()
        drawn = {name: self._attribute(schema, name, given, len(shape)) for name in sorted(schema.attributes)}
        attributes = {name: value for name, value in drawn.items() if value is not None and value != []}
        most = 1 if schema.name == "BatchNormalization" else len(schema.outputs)
        self.add(
            schema.name,
            inputs,
            given.get("outputs", dice.randint(min(schema.min_output or 1, most), most)),
            **attributes,
        )

    def _dtype(self, allowed):
        names = [name for name in _DTYPES if f"tensor({name})" in allowed]
        if not names:
            raise RefusedError("no type")
        name = self.dice.choices(names, [_DTYPES[name] for name in names])[0]
        return self.float_type if name == "float" and "tensor(float16)" in allowed else _NUMPY[name]

    def _first(self, formal, ranks):
        allowed = formal.types
        if "tensor(float)" not in allowed and "seq(tensor(float))" in allowed:
            earlier = [name for name in self.visible if isinstance(self.values[name], list) and self.values[name]]
            items = [self.operand(shape, _NUMPY["float"]) for shape in [self.dice.shape(2)] * 2]
            return self.dice.choice(earlier) if earlier else self.add("SequenceConstruct", items)
        dtypes = [dtype for name, dtype in (*_NUMPY.items(), ("float16", _HALF)) if f"tensor({name})" in allowed]
        rank = self.dice.choice(ranks)
        # Some weights are too large for inference to follow, or to be read while planning.
        shape = (*[1] * (rank - 2), 66, 64) if rank > 1 and self.dice.chance(0.02) else self.dice.shape(rank)
        last = self.nodes[-1].output[0] if self.is_chain and self.nodes else None
        if last in self.visible and isinstance(value := self.values[last], np.ndarray):
            if value.ndim not in ranks or value.dtype not in dtypes:
                raise RefusedError("it would break the chain")
            return last
        earlier = self.pick(lambda value: value.ndim in ranks and value.dtype in dtypes, 0.7)
        return earlier or self.fresh(shape, self._dtype(allowed))

    def _attribute(self, schema, name, given, rank):
        dice, spec = self.dice, schema.attributes[name]
        if f"{name}!" in given:
            return given[f"{name}!"]
        if not spec.required and dice.chance(0.4):
            return None
        if name in given:
            return given[name]
        if words := WORDS.get(f"{schema.name}.{name}") or WORDS.get(name):
            return dice.choice(words.split())
        if name in SWITCHES:
            return dice.randint(0, 1)
        if name == "value" and schema.name.startswith("Constant"):
            shape = dice.shape(dice.randint(0, 2)) if schema.name == "Constant" else (1,)
            return numpy_helper.from_array(numbers(dice, shape, _NUMPY[dice.choice(("float", "int64"))]))
        if name in ("to", "dtype"):
            return helper.np_dtype_to_tensor_dtype(self._dtype(schema.outputs[0].types))
        if name == "axis":
            return dice.axis(rank)
        is_number = spec.type == AttributeProto.FLOAT and name not in ("value_float", "seed", "low")
        return dice.choice((0.25, 0.5, 1.5)) if is_number else None

    def _body(self, values):
        """A graph inside this one, grown from these inputs. It has its own nodes, and shares all else."""
        if self.depth >= 2:
            raise RefusedError("too deep")
        names = [self.named(value) for value in values]
        body = replace(self, visible=[*self.visible, *names], nodes=[], depth=self.depth + 1)
        body.grow(self.dice.randint(0, 2))
        return body, names

    def _result(self, dtype=None, like=None):
        found = self.pick(lambda value: dtype in (None, value.dtype) and like in (None, value.shape))
        return self.add("Identity", [found or self.fresh(like or self.dice.shape(2), dtype or _NUMPY["float"])])

    def _proto(self, inputs, outputs):
        def declared(name):
            shape = self.values[name].shape
            return _declared(name, self.values[name], self.dice.choice((None, [None] * len(shape))) if shape else ())

        return helper.make_graph(self.nodes, "body", list(map(declared, inputs)), list(map(declared, outputs)))

    def _if(self, schema):
        condition, dtype, branches = np.array(self.dice.chance(0.5)), self._dtype(schema.outputs[0].types), {}
        for name in ("then_branch", "else_branch"):
            body, _ = self._body([])
            branches[name] = body._proto([], [body._result(dtype)])
        if self.opset >= 11 and self.dice.chance(0.5):
            test = self.add("Equal", [self._from_a_size(self.dice.randint(1, 2), 0), self.weight(2)])
            self.add("If", [test], **branches)
        else:
            self.add("If", [self.setting(condition)], **branches)

    def _loop(self, schema):
        state = self._first(schema.inputs[2], ANY)
        body, (count, going, carried) = self._body([np.array(0), np.array(True), self.values[state]])
        ends = [body.add("Identity", [going]), body._result(self.values[state].dtype), body._result()]
        trips = self.setting(np.array(self.dice.randint(0, 3)))
        start = self.setting(np.array(self.dice.chance(0.7))) if self.dice.chance(0.6) else ""
        self.add("Loop", [trips, start, state], 2, body=body._proto([count, going, carried], ends))

    def _scan(self, schema):
        state, rows = self._first(schema.inputs[0], ANY), self._first(schema.inputs[0], (1, 2, 3))
        axis, value = self.dice.axis(self.values[rows].ndim), self.values[state]
        if self.opset < 9 or not self.values[rows].shape[axis]:
            raise RefusedError("no row")
        body, names = self._body([value, np.array(self.values[rows].take(0, axis), self.values[rows].dtype)])
        ends = [body._result(value.dtype, value.shape), body._result()]
        if not all(self.values[name].size for name in (rows, *ends)):
            raise RefusedError("onnxruntime would divide by zero")
        axes = {"scan_input_axes": [axis], "scan_output_axes": [self.dice.choice((0, 0, 1, -1))]}
        self.add("Scan", [state, rows], 2, body=body._proto(names, ends), num_scan_inputs=1, **axes)

    def _quantized_unit(self, schema):
        """An operator with a QuantizeLinear and a DequantizeLinear on each side, or on its inputs alone."""

        def parameters():
            return [
                self.weight(dice.choice((0.25, 0.25, 0.125, 0.1)), np.float32),
                self.weight(dice.choice((0, 8)), dtype),
            ]

        def requantized(name):
            scale = shared if dice.chance(0.6) else parameters()
            if name in self.weights:
                return self.add(
                    "DequantizeLinear", [self.weight(numbers(dice, self.values[name].shape, dtype)), *scale]
                )
            return self.add("DequantizeLinear", [self.add("QuantizeLinear", [name, *scale]), *scale])

        dice = self.dice
        dtype, op = _NUMPY[dice.choice(("uint8", "int8"))], dice.choice(_QUANTIZED.split())
        shared = parameters()
        if self.opset < 10:
            raise RefusedError("no QuantizeLinear")
        self._operator(_schemas(self.opset)[op])
        node = self.nodes.pop()
        del self.visible[-len(node.output) :]
        count = 1 if op in ("Clip", "Pad", "Resize") else 2
        inputs = [
            requantized(name) if name and position < count and self.values[name].dtype == np.float32 else name
            for position, name in enumerate(node.input)
        ]
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        result = self.add(op, inputs, len(node.output), **attributes)
        if dice.chance(0.8):
            requantized(result)

    _BLOCKS = {"If": _if, "Loop": _loop, "Scan": _scan, "": _quantized_unit}


def bodies(nodes):
    return [attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")]


def nested(nodes):
    return [*nodes, *(node for body in bodies(nodes) for node in nested(body.node))]


def _reads(nodes):
    return dict.fromkeys(name for node in nested(nodes) for name in node.input if name)


def _made(nodes):
    inner = bodies(nested(nodes))
    return [
        name for body in inner for name in (*(v.name for v in body.input), *(o for n in body.node for o in n.output))
    ]


def _model(graph, opset):
    imports = [helper.make_opsetid("", opset)]
    ir_version = max(4, helper.find_min_ir_version_for(imports))
    if any(node.domain for node in nested(graph.node)):
        imports.append(helper.make_opsetid(DOMAIN, 1))
    return ModelProto(ir_version=ir_version, graph=graph, opset_import=imports)


def draw_model(dice, op=None):
    """A model, and feeds for it. The first is the one it was drawn on; the others have other sizes, and may not run."""
    return draw_typed_model(dice, op)[:2]


def draw_typed_model(dice, op=None):
    """What `draw_model` gives, and each tensor's type."""
    graph = Graph(dice, dice.choice([opset for opset in OPSETS if not op or op in _schemas(opset)]))
    if not op:
        graph.float_type = _HALF if dice.chance(0.25) else _NUMPY["float"]
        graph.has_contrib = dice.chance(0.3)
        graph.is_chain = dice.chance(0.3)
    graph.grow(1 if op else dice.randint(2, 5) + graph.is_chain, op)
    # Another reader of a tensor keeps the nodes around it from being fused.
    sharing = 0.1 if graph.is_chain else 1
    values, nodes = graph.values, graph.nodes
    made = [name for node in nodes for name in node.output if arrays_in(values[name])]
    read = _reads(nodes)
    outputs = [
        _declared(name, values[name])
        for name in made
        if name in graph.visible and (name not in read or dice.chance(0.3 * sharing))
    ]
    for name in made:
        if isinstance(values[name], np.ndarray) and dice.chance(0.85 if name not in read else 0.5 * sharing):
            op = "Shape" if dice.chance(0.85) else "Size"
            nodes.append(helper.make_node(op, [name], [f"{name}_{op}"]))
            outputs.append(helper.make_tensor_value_info(f"{name}_{op}", TensorProto.INT64, None))
    openness = dice.choice((0, 0.3, 0.6, 1))
    shapes = {
        name: [_dimension(dice, size, openness * (name not in graph.settings)) for size in values[name].shape]
        for name in graph.inputs
        if name in read
    }
    inputs = [_declared(name, values[name], shape) for name, shape in shapes.items()]
    weights = [numpy_helper.from_array(values[name], name) for name in graph.weights if name in read]
    model = _model(helper.make_graph(nodes, "drawn", inputs, outputs, weights), graph.opset)
    feed = {name: values[name] for name in shapes}
    others = [_resized(dice, feed, shapes) for _ in range(3 if openness else 0)]
    if any(node.domain or node.op_type in CRASH_ON_EMPTY for node in nested(nodes)):
        others = [other for other in others if all(value.size for value in other.values())]
    return model, [feed, *others], {name: each.dtype for name, each in values.items() if isinstance(each, np.ndarray)}


def _dimension(dice, size, openness):
    """Equal sizes mostly share a name. So do some unequal ones, as exporters write for ids and mask."""
    return dice.choices((f"n{size}", "length", None), (6, 2, 1))[0] if dice.chance(openness) else size


def _resized(dice, feed, shapes):
    """Equal sizes mostly stay equal, so that the model still runs."""
    changes = {size: dice.size() for size in range(9) if dice.chance(0.6)}
    resized = {}
    for name, value in feed.items():
        pairs = zip(shapes[name], value.shape, strict=True)
        shape = [s if isinstance(d, int) else dice.size() if dice.chance(0.1) else changes.get(s, s) for d, s in pairs]
        resized[name] = (
            np.resize(value, shape) if value.size or not math.prod(shape) else numbers(dice, shape, value.dtype)
        )
    return resized
