summary: Core ML's NeuralNetwork format, with the conditions that onnxruntime's provider checks.
source: onnxruntime/core/providers/coreml/builders in onnxruntime's source
version: onnxruntime 1.24
not_modelled:
  - The values of constants. Pad may only grow the last two axes, Resize must scale them by whole numbers, and Clip's
    bounds must differ.
  - The shapes of PRelu's slope and Gemm's bias.
  - A node's neighbours. Cast is taken only straight after ArgMax.
  - Whether Core ML then picks the Neural Engine, the GPU or the CPU.
computes_in: [float16, int32]
every: {dtypes: [float32], max_rank: 5, min_dim: 1}
x-image: &image {0: [4]}
x-resize: &resize
  antialias: [0, null]
  coordinate_transformation_mode: asymmetric
  exclude_outside: 0
  keep_aspect_ratio_policy: [stretch, null]
# The provider takes operators that were last changed in opset 25 or before, whatever the model's opset: see
# HasSupportedOpSet in impl/base_op_builder.cc. So max_opset is the opset before an operator's next change.
ops:
  - {op: [Add, Div, LeakyRelu, Mul, Reciprocal, Relu, Sigmoid, Sqrt, Sub, Tanh, Transpose]}
  - {op: [ArgMax], attributes: {select_last_index: [0, null]}}
  - op: [AveragePool, MaxPool]
    input_ranks: *image
    output_counts: [1]
    attributes: {ceil_mode: [0, null], dilations: [1, null], storage_order: [0, null]}
  - {op: [GlobalAveragePool, GlobalMaxPool], input_ranks: *image}
  - {op: [BatchNormalization], input_ranks: *image, constant_inputs: [1, 2, 3, 4], output_counts: [1]}
  - {op: [Cast], dtypes: [int64], output_dtypes: [int32], max_opset: 27}
  - {op: [Clip], constant_inputs: [1, 2]}
  - {op: [Concat], input_ranks: *image, axes: [1]}
  - {op: [Conv], input_ranks: {1: [3, 4]}, constant_inputs: [1, 2], max_fixed_dim: 16384}
  - {op: [DepthToSpace], attributes: {mode: [DCR, null]}, max_opset: 27}
  - {op: [Flatten], input_ranks: &ranked {0: [1, 2, 3, 4, 5]}}
  - {op: [Gather], dtypes: [float32, int64], input_ranks: {1: [1, 2, 3, 4, 5]}}
  - {op: [Gemm], attributes: {alpha: 1.0, beta: 1.0, transA: 0}, constant_inputs: [1, 2], max_opset: 28}
  - {op: [LRN], input_ranks: {0: [3, 4]}}
  - {op: [MatMul], input_ranks: {0: [2], 1: [2]}, constant_inputs: [1]}
  - op: [Pad]
    input_ranks: {0: [2, 3, 4, 5]}
    input_counts: [3, 4]
    attributes: {mode: constant}
    constant_inputs: [1, 2, 3]
  - {op: [Pow], input_dtypes: {1: [float32]}}
  - {op: [PRelu], input_ranks: {0: [3, 4]}, constant_inputs: [1]}
  - {op: [ReduceMean, ReduceSum, Squeeze], constant_inputs: [1]}
  - {op: [Reshape], input_ranks: *ranked, static_shapes: true, constant_inputs: [1]}
  - &linear
    {op: [Resize], input_ranks: *image, constant_inputs: [2, 3], min_opset: 11, attributes: {<<: *resize, mode: linear}}
  - {<<: *linear, attributes: {<<: *resize, mode: nearest, nearest_mode: floor}}
  - {op: [Shape], attributes: {start: [0, null], end: [null]}}
  - {op: [Slice], dtypes: [float32, int64], static_shapes: true, constant_inputs: [1, 2, 3, 4], min_opset: 10}
  - {op: [Softmax], min_opset: 13}
  - {op: [Softmax], static_shapes: true}
  - {op: [Split], constant_inputs: [1], min_opset: 13}
