summary: Qualcomm's Hexagon NPU, through onnxruntime's QNN provider.
source: docs/execution_providers/QNN-ExecutionProvider.md in github.com/onnxruntime/onnxruntime-qnn, with the conditions
  in the provider's source, and the types and ranks that its compiler takes
version: the list and source of onnxruntime-qnn 2.0; the compiler of 2.7.0 (QAIRT 2.51), for soc_model 57
not_modelled:
  - Older chips, some of which run only quantized models.
  - Fused patterns, such as the Erf inside a Gelu, and a node's neighbours. A partition of one QuantizeLinear or
    DequantizeLinear is dropped.
  - The values of constants, such as negative indices and pads, and Resize's scales.
  - Windows that ceil_mode starts in the padding, and most pairs of types for quantized activations and weights.
  - Three listed operators are left out. Only some of Einsum's equations compile, and ReduceProd and MatMulNBits are
    for other backends. Reshape, which the list omits, is added.
  - A float Reciprocal is left out, since an RMS norm that has one doesn't compile. --rewrite makes it a Div.
  - Operators that the provider has gained since the list. With ask_provider, it answers for itself.
static_shapes_only: true
computes_in: [float16, int32]
x-floats: &floats [float32, float16]
x-numbers: &numbers [float32, float16, int32, int64]
x-all: &all [float32, float16, int32, int64, bool]
x-qdq: &qdq {dtypes: [uint8, int8, uint16], quantized: true}
x-unsigned: &unsigned {dtypes: [uint8, uint16], quantized: true}
x-weighted: &weighted {dtypes: [uint8, int8, uint16, int16, int4, uint4], input_dtypes: {0: [uint8, int8, uint16]}, quantized: true}
x-pool: &pool {dilations: [1, null]}
x-resize: &resize
  antialias: [0, null]
  coordinate_transformation_mode: [half_pixel, pytorch_half_pixel, align_corners, asymmetric, null]
every: {dtypes: *floats, max_rank: 5, min_dim: 1}
# The line after an anchored rule makes its twin for quantized tensors.
ops:
  - &rank5 {op: [Exp, Gelu, Relu, Sigmoid, Softmax, ThresholdedRelu, "com.microsoft:Gelu"]}
  - {<<: [*qdq, *rank5]}
  - {op: [Reciprocal], <<: *qdq}
  - &rank4 {op: [Atan, Ceil, Cos, Elu, Floor, HardSwish, Log, Round, Sign, Sin, Sqrt, Tanh], max_rank: 4}
  - {<<: [*qdq, *rank4]}
  - &hard {op: [HardSigmoid, Neg], max_rank: 4}
  - {<<: [*unsigned, *hard]}
  - &leaky {op: [LeakyRelu]}
  - {<<: [*unsigned, *leaky]}
  - {op: [Asin], <<: *qdq, input_ranks: {0: [2, 3]}}
  - {op: [LogSoftmax], max_rank: 4}
  - &arithmetic {op: [Abs, Add, Div, Equal, Greater, GreaterOrEqual, Less, LessOrEqual, Mul, Sub, Where], dtypes: *numbers}
  - {<<: [*qdq, *arithmetic]}
  - {op: [PRelu], dtypes: *numbers}
  - {op: [PRelu], <<: *qdq, dtypes: [uint8, int8]}
  - {op: [Pow], input_dtypes: {1: *floats}}
  - {op: [Pow], <<: *qdq}
  - {op: [Mod], dtypes: [float32, float16, int8, uint8, int16, uint16, int32, uint32, int64], max_rank: 4, attributes: {fmod: 0}}
  - &extremes {op: [Max, Min], dtypes: *numbers, max_rank: 4, input_counts: [2, 3]}
  - {<<: [*qdq, *extremes]}
  - &sum {op: [Sum], input_counts: [2, 3]}
  - {<<: [*qdq, *sum]}
  - {op: [Mean], dtypes: [float32], input_counts: [2, 3, 4]}
  - {op: [And, Or], dtypes: [bool], max_rank: 4}
  - {op: [Not], dtypes: [bool], max_rank: 4, min_opset: 7}
  - &clip {op: [Clip], dtypes: *numbers, constant_inputs: [1, 2]}
  - {<<: [*qdq, *clip]}
  - &arg {op: [ArgMax, ArgMin], max_rank: 4, attributes: {select_last_index: [0, null]}}
  - {<<: [*qdq, *arg]}
  - &reduce {op: [ReduceMax, ReduceMin, ReduceSum], dtypes: *numbers, constant_inputs: [1], attributes: &reducing {noop_with_empty_axes: [0, null]}}
  - {<<: [*qdq, *reduce]}
  - &mean {op: [ReduceMean], constant_inputs: [1], attributes: *reducing}
  - {<<: [*qdq, *mean]}
  - {<<: *mean, op: [ReduceL2]}
  - {op: [CumSum], dtypes: *numbers, max_rank: 4, constant_inputs: [1], attributes: {exclusive: 0, reverse: 0}}
  - &topk {op: [TopK], dtypes: *numbers, max_rank: 4, constant_inputs: [1]}
  - {<<: [*qdq, *topk]}

  - &conv {op: [Conv], input_ranks: &spatial {0: [3, 4, 5]}}
  - {<<: [*weighted, *conv]}
  - &deconv {op: [ConvTranspose], input_ranks: *spatial, attributes: {dilations: [1, null]}}
  - {<<: [*weighted, *deconv]}
  - &matmul {op: [MatMul]}
  - {<<: [*weighted, *matmul]}
  - &gemm {op: [Gemm], attributes: {alpha: 1.0, beta: 1.0}}
  - {<<: [*weighted, *gemm]}
  - &average {op: [AveragePool, GlobalAveragePool], input_ranks: *spatial, attributes: *pool}
  - {<<: [*qdq, *average]}
  - &largest {op: [MaxPool, GlobalMaxPool], input_ranks: &flat {0: [3, 4]}, attributes: *pool, output_counts: [1]}
  - {<<: [*qdq, *largest]}
  - &batch {op: [BatchNormalization], max_rank: 4, constant_inputs: [1, 2, 3, 4], output_counts: [1]}
  - {<<: [*unsigned, *batch]}
  - &instance {op: [InstanceNormalization, LRN], input_ranks: *flat}
  - {<<: [*unsigned, *instance], op: [InstanceNormalization]}
  - {<<: [*unsigned, *instance], op: [LRN], dtypes: [uint8]}
  - &layer {op: [LayerNormalization], max_rank: 4, axes: [-1], output_counts: [1]}
  - {<<: [*unsigned, *layer]}
  - &norm {op: [LpNormalization], max_rank: 4, attributes: {p: 2}}
  - {<<: [*qdq, *norm]}
  - {op: [LSTM], constant_inputs: [4], attributes: {activations: [null], clip: [null], input_forget: 0}}
  - &grid {op: [GridSample], input_ranks: {0: [4]}, attributes: {mode: [linear, bilinear, nearest]}}
  - {<<: [*unsigned, *grid]}
  - &resizing {op: [Resize], input_ranks: *spatial, attributes: {<<: *resize, mode: [nearest, linear]}}
  - {<<: [*qdq, *resizing]}
  - {op: [Upsample], input_ranks: *spatial, constant_inputs: [1]}
  - {op: [STFT], constant_inputs: [1, 3]}
  - {op: [RandomUniformLike, "com.microsoft:Inverse"], dtypes: [float32]}

  - &moving {op: [Concat, Flatten, Gather, Reshape, Squeeze], dtypes: *all}
  - {<<: [*qdq, *moving]}
  - &shaped {op: [Expand, Slice, Split, Tile, Unsqueeze], dtypes: *all, constant_inputs: [1, 2, 3, 4]}
  - {<<: [*qdq, *shaped]}
  - &transpose {op: [Transpose], dtypes: [float32, float16, int32, bool]}
  - {<<: [*qdq, *transpose]}
  - &blocks {op: [DepthToSpace, SpaceToDepth]}
  - {<<: [*qdq, *blocks]}
  - &elements {op: [GatherElements], dtypes: *all, input_ranks: {0: [2, 3, 4, 5]}}
  - {<<: [*unsigned, *elements]}
  - &gather {op: [GatherND], dtypes: [float32, float16, int32], attributes: {batch_dims: [0, null]}}
  - {<<: [*qdq, *gather]}
  - &scatter {op: [ScatterND], dtypes: *all, attributes: {reduction: [none, add, mul, null]}}
  - {<<: [*qdq, *scatter]}
  - {op: [ScatterElements], attributes: {reduction: [none, null]}}
  - &pad {op: [Pad], constant_inputs: [1, 2], input_counts: [1, 2, 3], attributes: {mode: [constant, reflect, edge]}}
  - {<<: [*qdq, *pad]}
  - {op: [Cast], dtypes: [float32, uint8, bool], output_dtypes: [float32, float16, int32, uint32, uint8, bool]}
  - {op: [Cast], dtypes: [float16], output_dtypes: [float32, float16, int32]}
  - {op: [Cast], dtypes: [int32, int64], output_dtypes: [float32, float16, int32, int64, uint32, uint8, bool]}

  - op: [QuantizeLinear, "com.microsoft:QuantizeLinear"]
    dtypes: null
    output_dtypes: &integers [uint8, int8, uint16, int16]
    input_ranks: &per-tensor {1: [0]}
    constant_inputs: [1, 2]
  - op: [DequantizeLinear, "com.microsoft:DequantizeLinear"]
    dtypes: null
    input_dtypes: {0: *integers}
    input_ranks: *per-tensor
    constant_inputs: [1, 2]
