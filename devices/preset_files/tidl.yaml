summary: Texas Instruments' C7x accelerators, through TIDL.
source: docs/operators.md in github.com/TexasInstruments/edgeai-tidl-tools
version: commit 238cb8b, for ONNX 1.14 and onnxruntime 1.15
not_modelled:
  - "TIDL reads opsets up to 19 and IR versions up to 8. Set opset: 19 and max_ir_version: 8 on the device."
  - Fused patterns. Erf, Identity, Dropout and strided slices run only inside one, and Cast only at the model's inputs
    and outputs. The four operators are left out, and Slice's steps aren't tested.
  - TIDL's rank limits leave out dimensions of size 1, and here they count.
  - The limits of single chips (AM62A, AM67A, TDA4VM), the kernels of depthwise convolutions, and
    GlobalAveragePool's planes of at most 1,024 values.
  - The values of constants, such as Resize's scales (equal powers of 2), Pad's value and axes, Clip's bounds, and the
    axes of reductions and slices.
  - Broadcasting, the shapes of biases and exponents, Transpose's permutations above rank 4, and Gather's and the
    scatters' demands on their data.
static_shapes_only: true
every: {max_rank: 6}
x-image: &image {0: [4]}
x-resize: &resize {antialias: [0, null], exclude_outside: [0, null], keep_aspect_ratio_policy: [stretch, null]}
x-centres: &centres [half_pixel, pytorch_half_pixel]
ops:
  - op: [Abs, Acos, Asin, Asinh, Atan, Clip, Cos, Cosh, Elu, Exp, Flatten, Floor, HardSigmoid, HardSwish, LeakyRelu, Log,
         Mish, Neg, ReduceMean, ReduceSum, Relu, Sigmoid, Sin, Sinh, Sqrt, Squeeze, Sum, Tan, Tanh, Transpose, Unsqueeze]
  - {op: [Add, Div, Max, Min, Mul, Sub], input_counts: [2]}
  - {op: [Expand, Pow, PRelu], constant_inputs: [1]}
  - &conv {op: [Conv], max_rank: 4, constant_inputs: [1, 2], attributes: {strides: [1, null]}}
  - {<<: *conv, attributes: {strides: [2]}, input_sizes: {1: {-1: &small [1, 2, 3, 4, 5, 6, 7], -2: *small}}}
  - {<<: *conv, attributes: {strides: [3]}}
  - {<<: *conv, attributes: {strides: [4]}, input_sizes: {1: {-1: [11], -2: [11]}}}
  - op: [ConvTranspose]
    input_ranks: *image
    constant_inputs: [1, 2]
    attributes: {strides: [2], dilations: [1, null]}
    input_sizes: {1: {-1: [2, 3, 4], -2: [2, 3, 4]}}
  - &pool
    op: [AveragePool, MaxPool]
    max_rank: 4
    output_counts: [1]
    attributes: {dilations: [1, null], kernel_shape: [[1, 1], [3, 3]], strides: [[1, 1], [2, 2], null]}
  - {<<: *pool, attributes: {dilations: [1, null], kernel_shape: [[2, 2]], strides: [2]}}
  - {op: [GlobalAveragePool, MatMul], max_rank: 4}
  - {op: [Gemm], constant_inputs: [1, 2], attributes: {alpha: 1.0, beta: 1.0, transA: 0}}
  - {op: [Softmax], axes: [-1, -2]}
  - {op: [BatchNormalization], max_rank: 5, constant_inputs: [1, 2, 3, 4], attributes: {training_mode: [0, null]}}
  - {op: [Concat], axes: [-1, -2, -3]}
  - {op: [Slice, Split], input_ranks: *image, input_sizes: {0: {0: [1]}}, constant_inputs: [1, 2, 3, 4]}
  - {op: [ArgMax, ArgMin], max_rank: 4, axes: [-3], attributes: {keepdims: 1, select_last_index: [0, null]}}
  - {op: [Upsample], max_rank: 4, constant_inputs: [1]}
  - &resizing
    op: [Resize]
    max_rank: 4
    constant_inputs: [2, 3]
    attributes: {<<: *resize, mode: linear, coordinate_transformation_mode: *centres}
  - <<: *resizing
    attributes: {<<: *resize, mode: nearest, coordinate_transformation_mode: *centres, nearest_mode: round_prefer_ceil}
  - <<: *resizing
    attributes: {<<: *resize, mode: nearest, coordinate_transformation_mode: [asymmetric, null], nearest_mode: [floor, null]}
  - {op: [DepthToSpace, SpaceToDepth], input_ranks: *image}
  - {op: [Pad], attributes: {mode: constant}}
  - {op: [ReduceMax, ReduceMin], max_rank: 4, attributes: {keepdims: 1}}
  - {op: [ScatterElements], max_rank: 4, axes: [-1], attributes: {reduction: [none, null]}}
  - {op: [ScatterND], max_rank: 4, attributes: {reduction: [none, add, max, min, null]}}
  - {op: [Reshape], constant_inputs: [1], attributes: {allowzero: [0, null]}}
  - {op: [Gather], input_ranks: {0: [2, 3, 4, 5, 6], 1: [1]}}
  - {op: [LayerNormalization], axes: [-1]}
  - {op: [InstanceNormalization], input_ranks: {0: [3, 4, 5, 6]}}
  - {op: [GridSample], input_ranks: *image, attributes: {mode: [nearest, linear, bilinear], padding_mode: zeros}}
  - {op: [TopK], axes: [-1, -2], constant_inputs: [1], attributes: {sorted: [1, null]}}
  - {op: [DeformConv], attributes: {strides: [1, null]}, input_sizes: {1: {-1: [3], -2: [3]}}}
  - {op: [DequantizeLinear, QuantizeLinear], attributes: {axis: [1, null]}}
