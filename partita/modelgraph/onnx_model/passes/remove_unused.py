"""Removes the nodes and constants that no output depends on."""

from partita.modelgraph.onnx_model.typed_model import TypedModel


def remove_unused(model: TypedModel) -> TypedModel:
    """Remove dead nodes and constants, in one backward walk.

    Requires: nothing.
    Ensures: an output of the model depends on every node and constant of the main graph.
    """
    main = model.graph
    needed, kept, removed = set(main.outputs), [], dict[str, str]()
    for node in reversed(main.nodes):
        if needed.isdisjoint(node.outputs):
            removed |= dict.fromkeys(node.user_names, "unused")
        else:
            needed.update(node.reads)
            kept.append(node)
    constants = {name: constant for name, constant in main.constants.items() if name in needed}
    return model.with_nodes(kept[::-1], constants, dict(reversed(removed.items())))
