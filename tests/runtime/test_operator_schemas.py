from partita.runtime.operator_schemas import runtime_schemas


def test_onnxruntime_still_lists_its_own_schemas():
    """The list comes from a private module, and without it vendors' operators would lose their types in silence."""
    schema = next(each for each in runtime_schemas() if (each.domain, each.name) == ("com.microsoft", "FusedConv"))
    assert (schema.inputs[0].typeStr, "tensor(float)" in schema.outputs[0].types) == ("T", True)
