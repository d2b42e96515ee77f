summary: Texas Instruments' C7x accelerators, through TIDL.
source: docs/operators.md in github.com/TexasInstruments/edgeai-tidl-tools
version: commit 4ccf3d6, for onnxruntime 1.23
not_modelled:
  - Fused patterns. Erf, Identity, Dropout and strided slices run only inside one, and Cast only at the model's inputs
    and outputs. The four operators are left out, and so are strided slices.
  - TIDL's rank limits leave out dimensions of size 1, and here they count.
  - The limits of single chips (AM62A, AM67A, TDA4VM).
  - Here every grouped convolution needs the kernels of a depthwise one, and GlobalAveragePool's planes of up to 1,024
    values need sides of up to 32.
  - The values of constants, such as Resize's scales (equal powers of 2), Pad's axes, Clip's bounds, and the
    axes of reductions and slices.
  - Broadcasting, the shapes of biases, Transpose's permutations above rank 4, and the scatters' demands on their data.
static_shapes_only: true
max_ir_version: 10
every: {max_rank: 6, max_opset: 21}
x-image: &image {0: [4]}
x-resize: &resize {antialias: [0, null], exclude_outside: [0, null], keep_aspect_ratio_policy: [stretch, null]}
x-sides: &sides [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28,
  29, 30, 31, 32]
x-centres: &centres [half_pixel, pytorch_half_pixel]
ops:
  - op: [Abs, Acos, Asin, Asinh, Atan, Clip, Cos, Cosh, Elu, Exp, Flatten, Floor, HardSigmoid, HardSwish, LeakyRelu, Log,
         Mish, Neg, ReduceMean, ReduceSum, Relu, Sigmoid, Sin, Sinh, Sqrt, Squeeze, Sum, Tan, Tanh, Transpose, Unsqueeze]
  - {op: [Add, Div, Max, Min, Mul, Sub], input_counts: [2]}
  - {op: [Expand, PRelu], constant_inputs: [1]}
  - {op: [Pow], constant_inputs: [1], input_sizes: {1: {0: [1], 1: [1], 2: [1], 3: [1], 4: [1], 5: [1]}}}
  - &conv {op: [Conv], max_rank: 4, constant_inputs: [1, 2], attributes: {group: 1, strides: [1, null]}}
  - {<<: *conv, attributes: {group: 1, strides: [2]}, input_sizes: {1: {-1: &small [1, 2, 3, 4, 5, 6, 7], -2: *small}}}
  - {<<: *conv, attributes: {group: 1, strides: [3]}}
  - {<<: *conv, attributes: {group: 1, strides: [4]}, input_sizes: {1: {-1: [11], -2: [11]}}}
  - {<<: *conv, attributes: {strides: [1, null]}, input_sizes: {1: {-1: [3], -2: [1]}}}
  - {<<: *conv, attributes: &up-to-two {strides: [[1, 1], [2, 2], null]}, input_sizes: {1: {-1: [3], -2: [3]}}}
  - {<<: *conv, attributes: *up-to-two, input_sizes: {1: {-1: [5], -2: [5]}}}
  - {<<: *conv, attributes: *up-to-two, input_sizes: {1: {-1: [7], -2: [7]}}}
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
  - {op: [GlobalAveragePool], input_ranks: {0: [3, 4]}, input_sizes: {0: {2: *sides, 3: *sides}}}
  - {op: [MatMul], max_rank: 4, input_ranks: {1: [2, 3, 4]}}
  - {op: [Gemm], constant_inputs: [1, 2], attributes: {alpha: 1.0, beta: 1.0, transA: 0}}
  - {op: [Softmax], axes: [-1, -2]}
  - {op: [BatchNormalization], max_rank: 5, constant_inputs: [1, 2, 3, 4], attributes: {training_mode: [0, null]}}
  - {op: [Concat], axes: [-1, -2, -3]}
  - &split {op: [Split], input_ranks: *image, input_sizes: {0: {0: [1]}}, constant_inputs: [1, 2, 3, 4]}
  - {<<: *split, op: [Slice], input_values: {4: [1, null]}}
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
  - {op: [Pad], attributes: {mode: constant, value: [0.0, null]}, input_values: {2: [0, null]}}
  - {op: [ReduceMax, ReduceMin], max_rank: 4, attributes: {keepdims: 1}}
  - {op: [ScatterElements], max_rank: 4, axes: [-1], attributes: {reduction: [none, null]}}
  - {op: [ScatterND], max_rank: 4, attributes: {reduction: [none, add, max, min, null]}}
  - {op: [Reshape], constant_inputs: [1], attributes: {allowzero: [0, null]}}
  # Row 26 of the source: the data can't be constant, and the axes before the gathered one have size 1.
  - &gather {op: [Gather], variable_inputs: [0], input_ranks: {0: [2, 3, 4, 5, 6], 1: [1]}, axes: [0]}
  - {<<: *gather, axes: [1], input_sizes: {0: {0: [1]}}}
  - {<<: *gather, axes: [2], input_sizes: {0: {0: [1], 1: [1]}}}
  - {<<: *gather, axes: [3], input_sizes: {0: {0: [1], 1: [1], 2: [1]}}}
  - {op: [LayerNormalization], axes: [-1]}
  - {op: [InstanceNormalization], input_ranks: {0: [3, 4, 5, 6]}}
  - {op: [GridSample], input_ranks: *image, attributes: {mode: [nearest, linear, bilinear], padding_mode: zeros}}
  - {op: [TopK], axes: [-1, -2], constant_inputs: [1], attributes: {sorted: [1, null]}}
  - {op: [DeformConv], attributes: {strides: [1, null]}, input_sizes: {1: {-1: [3], -2: [3]}}}
  - {op: [DequantizeLinear, QuantizeLinear], attributes: {axis: [1, null]}}
