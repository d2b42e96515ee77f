"""An ONNX model, ready to be planned and cut."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from modelgraph.errors import InputError, printable, quoted
from modelgraph.graph import Graph
from modelgraph.model import Piece, ReadOptions, Written
from modelgraph.onnx_model.fixing import given_types, input_facts
from modelgraph.onnx_model.folding import simplify, without_unused
from modelgraph.onnx_model.pieces import build_piece
from modelgraph.onnx_model.planning_graph import Describer
from modelgraph.onnx_model.program import Program, as_text
from modelgraph.onnx_model.schemas import standard_operators
from modelgraph.onnx_model.shapes.assumptions import assume
from modelgraph.onnx_model.shapes.inference import Inference
from modelgraph.onnx_model.writing import write_models
from modelgraph.progress import Progress


class OnnxModel:
    def __init__(self, program: Program, options: ReadOptions, digest: Callable[[], str]) -> None:
        self._digest = digest
        inputs, values = input_facts(program, options)
        program = without_unused(program.with_steps(program.main.steps, program.main.constants | values, {}))
        inference = Inference(program, options.max_nodes, given_types(program, options.types))
        self._program, truth = simplify(inference, inputs, bool(options.shapes or options.dims or options.values))
        self._facts = inputs | truth.facts
        truth.facts = self._facts
        main = self._program.main
        assumed, dimensions = assume(self._program, truth, options.max_nodes)
        describer = Describer(truth, assumed)
        nodes = tuple(map(describer.node, main.steps))
        for name in (*main.inputs, *main.outputs):
            describer.tensor(name)
        self._steps = {step.name: step for step in main.steps}
        self.graph = Graph(
            nodes=nodes,
            tensors=describer.tensors,
            inputs=main.inputs,
            outputs=main.outputs,
            input_tree=list(main.inputs),
            output_tree=list(main.outputs),
            runnable=True,
            frozen_inputs=program.frozen_inputs,
            fixed_values=dict(options.values),
            assumed_dimensions=dimensions,
            removed_nodes=self._program.removed,
            metadata={as_text(entry.key): as_text(entry.value) for entry in program.header.metadata_props},
        )

    @property
    def digest(self) -> str:
        return self._digest()

    def known_operators(self) -> frozenset[str]:
        return standard_operators() | {inner.op for step in self._steps.values() for inner in step.nested()}

    def write_pieces(self, pieces: Sequence[Piece], folder: Path, progress: Progress) -> Written:
        models = {
            piece.file: build_piece(self._program, self._facts, piece, [self._steps[n] for n in piece.nodes], {})
            for piece in pieces
        }
        return write_models(models, self._program.store, folder, progress)
