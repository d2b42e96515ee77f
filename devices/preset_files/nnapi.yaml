summary: Android's NNAPI, with the conditions that onnxruntime's provider checks.
source: onnxruntime/core/providers/nnapi/nnapi_builtin/builders in onnxruntime's source
version: onnxruntime 1.24, on Android 11 or later
not_modelled:
  - The values of constants. Pads can't be negative, Split must divide evenly, and Resize must keep the batch and
    channels.
  - Equal batch dimensions in a MatMul of rank 3 or more, and the length of Gemm's bias.
  - Demands on scales and zero points, such as a scale of 1/256 after Softmax.
  - A node's neighbours. A partition of one Reshape, Flatten or Identity is dropped, and a uint8 Concat, MaxPool, Resize
    or Transpose must follow a quantized node.
  - What the phone's own driver refuses.
static_shapes_only: true
every: {dtypes: [float32]}
x-one-to-four: &some {0: [1, 2, 3, 4]}
x-image: &image {0: [4]}
x-pool: &pool {ceil_mode: [0, null], count_include_pad: [0, null], dilations: [1, null], storage_order: [0, null]}
x-gemm: &gemm {alpha: 1.0, beta: 1.0, transA: 0}
x-resize: &resize {antialias: [0, null], axes: [null], exclude_outside: 0, keep_aspect_ratio_policy: [stretch, null]}
x-uint8: &uint8 {dtypes: [uint8], output_dtypes: [uint8]}
x-qdq: &qdq {<<: *uint8, quantized: true}
x-weighted: &weighted {dtypes: [uint8, int8], input_dtypes: {0: [uint8]}, output_dtypes: [uint8]}
# The provider takes operators that were last changed in opset 25 or before, whatever the model's opset: see
# HasSupportedOpSet in impl/base_op_builder.cc. So max_opset is the opset before an operator's next change.
ops:
  - {op: [Abs, Elu, Exp, Floor, Identity, Log, Neg, Relu, Sin, Softmax, Sqrt, Tanh], max_rank: 4}
  - {op: [Add, Div, Mul, PRelu, Sub], max_rank: 4}
  - {op: [Pow], max_rank: 4, input_dtypes: {1: [float32]}}
  - {op: [Max, Min], input_counts: [2]}
  - {op: [Flatten, LeakyRelu, Sigmoid], input_ranks: *some}
  - {op: [BatchNormalization], max_rank: 4, constant_inputs: [1, 2, 3, 4], output_counts: [1]}
  - {op: [Cast], output_dtypes: [float32, int32], max_opset: 27}
  # A Clip must be NNAPI's RELU6 or RELU1: see impl/clip_op_builder.cc. Before opset 11 its bounds are attributes.
  - {op: [Clip], input_values: {1: [0], 2: [6]}}
  - {op: [Clip], input_values: {1: [-1], 2: [1]}}
  - {op: [Clip], attributes: {min: 0.0, max: 6.0}}
  - {op: [Clip], attributes: {min: -1.0, max: 1.0}}
  - {op: [Concat, Transpose], dtypes: [float32, uint8], input_ranks: *some}
  # A grouped convolution can be dilated only if it is depthwise: see IsOpSupportedImpl in impl/conv_op_builder.cc.
  - &conv {op: [Conv], input_ranks: {1: [4]}, constant_inputs: [1, 2], attributes: &undilated {dilations: [1, null]}}
  - {<<: *conv, attributes: &ungrouped {group: 1}}
  - {<<: *conv, attributes: {}, input_sizes: &depthwise {1: {1: [1]}}}
  - {op: [DepthToSpace], input_ranks: *image, attributes: {mode: [DCR, null]}, max_opset: 27}
  - {op: [Gather], input_ranks: *some, min_dim: 1, constant_inputs: [1]}
  - {op: [Gather], input_ranks: *some, min_dim: 1, input_dtypes: {1: [int32]}}
  - {op: [Gemm], attributes: *gemm, constant_inputs: [1], max_opset: 28}
  - {op: [Gemm], attributes: {<<: *gemm, transB: 1}, max_opset: 28}
  - {op: [GlobalAveragePool, GlobalMaxPool, LRN], input_ranks: *image}
  - {op: [AveragePool], input_ranks: *image, attributes: *pool}
  - {op: [MaxPool], dtypes: [float32, uint8], quantized: false, input_ranks: *image, attributes: *pool, output_counts: [1]}
  - {op: [MatMul], input_ranks: {0: [2], 1: [2]}, constant_inputs: [1]}
  - {op: [MatMul], input_ranks: {0: [3], 1: [3]}}
  - {op: [MatMul], input_ranks: {0: [4], 1: [4]}}
  - {op: [Pad], input_ranks: *some, min_dim: 1, attributes: {mode: constant}, constant_inputs: [1, 2], min_opset: 11}
  - {op: [ReduceMean], input_ranks: *some, attributes: {noop_with_empty_axes: [0, null]}, constant_inputs: [1]}
  - {op: [Reshape, Squeeze, Unsqueeze], input_ranks: *some, constant_inputs: [1]}
  - &linear
    op: [Resize]
    dtypes: [float32, uint8]
    input_ranks: *image
    constant_inputs: [2, 3]
    min_opset: 11
    attributes: {<<: *resize, mode: linear, coordinate_transformation_mode: [half_pixel, align_corners, asymmetric]}
  - <<: *linear
    attributes: {<<: *resize, mode: nearest, coordinate_transformation_mode: asymmetric, nearest_mode: floor}
  - {op: [Slice], max_rank: 4, min_dim: 1, constant_inputs: [1, 2, 3, 4], min_opset: 10}
  - {op: [Split], constant_inputs: [1], min_opset: 13}

  - {op: [QuantizeLinear], output_dtypes: [uint8], constant_inputs: [1, 2], max_opset: 27}
  - {op: [DequantizeLinear], dtypes: [uint8], constant_inputs: [1, 2], max_opset: 27}
  - {op: [Add, Mul, Softmax], <<: *qdq, max_rank: 4}
  - {op: [AveragePool], <<: *qdq, input_ranks: *image, attributes: *pool}
  - {op: [Reshape], <<: *qdq, input_ranks: *some, constant_inputs: [1]}
  - {<<: [*weighted, *conv]}
  - {<<: [*weighted, *conv], attributes: *ungrouped}
  - {<<: [*weighted, *conv], attributes: {}, input_sizes: *depthwise}
  - {op: [Gemm], <<: *weighted, attributes: *gemm, constant_inputs: [1, 2], max_opset: 28}
  - {op: [MatMul], <<: *weighted, input_ranks: {0: [2], 1: [2]}, constant_inputs: [1]}
  - &qlinear-conv
    op: [QLinearConv]
    <<: *weighted
    input_ranks: {3: [4]}
    constant_inputs: [1, 2, 3, 4, 5, 6, 7, 8]
    attributes: *undilated
  - {<<: *qlinear-conv, attributes: *ungrouped}
  - {<<: *qlinear-conv, attributes: {}, input_sizes: {3: {1: [1]}}}
  - {op: [QLinearMatMul], <<: *weighted, input_ranks: {0: [2], 3: [2]}, constant_inputs: [1, 2, 3, 4, 5, 6, 7]}
  - op: ["com.microsoft:QLinearAdd", "com.microsoft:QLinearMul"]
    dtypes: null
    input_dtypes: {0: [uint8], 3: [uint8]}
    max_rank: 4
    constant_inputs: [1, 2, 4, 5, 6, 7]
  - {op: ["com.microsoft:QLinearSigmoid"], dtypes: null, input_dtypes: {0: [uint8]}, constant_inputs: [1, 2, 3, 4]}
  - op: ["com.microsoft:QLinearAveragePool"]
    dtypes: null
    input_dtypes: {0: [uint8]}
    input_ranks: *image
    attributes: *pool
    constant_inputs: [1, 2, 3, 4]
