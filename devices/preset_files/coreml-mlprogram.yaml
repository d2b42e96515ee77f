summary: Core ML's ML Program format, with the conditions that onnxruntime's provider checks.
source: onnxruntime/core/providers/coreml/builders in onnxruntime's source, and its list for the newer operators
version: onnxruntime 1.24, on Core ML 7 or later; the list of onnxruntime 1.32
not_modelled:
  - The values of constants. Resize must scale the last two axes by whole numbers or their reciprocals, ConvTranspose's
    pads must be equal, and Clip's bounds must differ.
  - The shapes of PRelu's slope and Gemm's bias.
  - A node's neighbours. A Cast of one of the model's inputs is refused.
  - Conditions that were added or lifted after 1.24. The operators that came since have only those of the list.
  - Whether Core ML then picks the Neural Engine, the GPU or the CPU.
runtime: {provider: coreml, options: {ModelFormat: MLProgram}}
# An ML Program keeps its float types, so only a float16 model reaches the Neural Engine.
computes_in: [int32]
every: {dtypes: [float32, float16, int64], max_rank: 5, min_dim: 1}
x-image: &image {0: [4]}
x-floats: &floats [float32, float16]
x-numbers: &numbers [float32, float16, int32, int64]
x-resize: &resize {antialias: [0, null], exclude_outside: 0, keep_aspect_ratio_policy: [stretch, null]}
# The provider takes operators that were last changed in opset 25 or before, whatever the model's opset: see
# HasSupportedOpSet in impl/base_op_builder.cc. So max_opset is the opset before an operator's next change.
ops:
  - op: [Add, Div, Elu, Erf, Exp, Gelu, LeakyRelu, Max, Mul, Reciprocal, Relu, Round, Sigmoid, Softplus, Sqrt, Sub,
         Tanh, Transpose, Concat]
  - {op: [ArgMax], attributes: {select_last_index: [0, null]}}
  - op: [AveragePool, MaxPool]
    input_ranks: *image
    output_counts: [1]
    attributes: {dilations: [1, null], storage_order: [0, null]}
  - {op: [GlobalAveragePool, GlobalMaxPool], input_ranks: *image}
  - {op: [BatchNormalization], input_ranks: *image, constant_inputs: [1, 2, 3, 4], output_counts: [1]}
  - {op: [Cast], dtypes: *numbers, output_dtypes: *numbers, max_opset: 27}
  - {op: [Clip], constant_inputs: [1, 2]}
  - {op: [Conv], input_ranks: {1: [3, 4]}, constant_inputs: [2], max_fixed_dim: 16384}
  - op: [ConvTranspose]
    constant_inputs: [1, 2]
    max_fixed_dim: 16384
    attributes: {auto_pad: [NOTSET, VALID, null], output_shape: [null], output_padding: [0, null]}
  - {op: [DepthToSpace], attributes: {mode: [DCR, null]}, max_opset: 27}
  - {op: [DepthToSpace], static_shapes: true, max_opset: 27}
  - {op: [Gather], input_ranks: {1: [1, 2, 3, 4, 5]}}
  - {op: [Gemm], attributes: {alpha: 1.0, beta: 1.0, transA: 0}, constant_inputs: [1, 2], max_opset: 28}
  - {op: [GridSample], input_ranks: *image, attributes: {mode: [linear, bilinear], padding_mode: [zeros, border]}}
  - {op: [GridSample], input_ranks: *image, attributes: {mode: [linear, bilinear], align_corners: 1}}
  - op: [GroupNormalization, InstanceNormalization, LayerNormalization]
    dtypes: *floats
    constant_inputs: [1, 2]
    output_counts: [1]
    attributes: {stash_type: [1, null]}
  - {op: [MatMul], input_ranks: {0: [2, 3, 4, 5], 1: [2, 3, 4, 5]}}
  - {op: [MatMul], input_ranks: {0: [1], 1: [1]}}
  - {op: [Pow], dtypes: [float32], input_dtypes: {1: [float32]}}
  - {op: [Pow], dtypes: [float16], input_dtypes: {1: [float16]}}
  - {op: [PRelu], input_ranks: {0: [3, 4]}, constant_inputs: [1]}
  - {op: [ReduceMax, ReduceMean, ReduceMin, ReduceProd, ReduceSum, Squeeze, Unsqueeze], constant_inputs: [1]}
  - {op: [Reshape], input_ranks: {0: [1, 2, 3, 4, 5]}, static_shapes: true, constant_inputs: [1]}
  - &linear
    op: [Resize]
    input_ranks: {0: [3, 4, 5]}
    constant_inputs: [2, 3]
    min_opset: 11
    attributes:
      <<: *resize
      mode: linear
      coordinate_transformation_mode: [half_pixel, pytorch_half_pixel, align_corners]
  - {<<: *linear, input_counts: [4], attributes: {<<: *resize, mode: linear, coordinate_transformation_mode: asymmetric}}
  - <<: *linear
    attributes: {<<: *resize, mode: nearest, nearest_mode: floor, coordinate_transformation_mode: asymmetric}
  - {op: [Shape], dtypes: *numbers}
  - {op: [Slice], static_shapes: true, constant_inputs: [1, 2, 3, 4], min_opset: 10}
  - {op: [Softmax], min_opset: 13}
  - {op: [Softmax], static_shapes: true}
  - {op: [Split], constant_inputs: [1], min_opset: 13}

  # Newer than the source that was read.
  - {op: [Ceil, Cos, HardSigmoid, Identity, Sin, Tile, "com.microsoft:QuickGelu"]}
  - {op: [And], dtypes: [bool]}
  - {op: [GatherND], attributes: {batch_dims: [0, null]}, max_opset: 28}
  - {op: [Where], dtypes: *floats}
  - {op: ["com.microsoft:FusedConv"], input_ranks: {1: [3, 4]}, constant_inputs: [2], max_fixed_dim: 16384}
