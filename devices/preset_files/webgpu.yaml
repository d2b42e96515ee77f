summary: GPUs through WebGPU, as onnxruntime's provider runs on them.
source: js/web/docs/webgpu-operators.md in onnxruntime, with the types and opsets that the provider itself takes
version: the list of onnxruntime 1.24; onnxruntime-ep-webgpu 0.4.0 on onnxruntime 1.32
not_modelled:
  - The provider's options. enableInt64 lets more operators take int64.
  - The adapter's limits on buffer sizes, and adapters without float16.
  - Forms that load and then fail to run, such as Attention with a mask, or Resize down with align_corners.
  - onnxruntime keeps arithmetic on shapes on the CPU by choice, and runs some operators through their function bodies.
  - The nodes that onnxruntime adds itself. A Shape after a Conv gains a Gather, which runs on the CPU.
  - Operators that the provider has gained since the list.
computes_in: [int32]
x-floats: &floats [float32, float16]
x-numbers: &numbers [float32, float16, int32, uint32]
x-flags: &flags [float32, float16, int32, uint32, bool]
x-bytes: &bytes [float32, float16, int32, uint32, bool, uint8]
every: {dtypes: *floats}
ops:
  - op: [Abs, Ceil, Erf, Exp, Floor, GatherElements, Gelu, InstanceNormalization, LayerNormalization, LeakyRelu, Log, MatMul,
         Neg, Reciprocal, Relu, Sigmoid, SimplifiedLayerNormalization, Slice, Softmax, Sqrt, Tanh]
  - op: [Acos, Acosh, Asin, Asinh, Atan, Atanh, Cos, Cosh, Elu, GlobalAveragePool, GlobalMaxPool, HardSigmoid, Sin, Sinh,
         Tan, ThresholdedRelu]
    max_opset: 21
  - op: [Add, ArgMax, ArgMin, Clip, Concat, Div, Equal, GatherND, Gemm, Greater, GreaterOrEqual, Less, LessOrEqual, Mul,
         ReduceL1, ReduceL2, ReduceLogSum, ReduceMax, ReduceMean, ReduceMin, ReduceProd, ReduceSum, ReduceSumSquare, Resize,
         Split, Sub, Tile]
    dtypes: *numbers
    quantized: false
  - {op: [AveragePool, BatchNormalization, DepthToSpace], max_opset: 24}
  - {op: [Conv], input_ranks: {1: [3, 4]}, max_opset: 24}
  - {op: [ConvTranspose], input_ranks: {1: [3, 4]}, max_opset: 21}
  - {op: [MaxPool], output_counts: [1], max_opset: 21}
  - {op: [Cast], dtypes: *bytes, output_dtypes: [float32, float16, int32, uint32, bool, uint8, int64], max_opset: 27}
  - {op: [CumSum], dtypes: *numbers}
  - {op: [DequantizeLinear], dtypes: [int4, uint4, int8, uint8, int32], max_opset: 23}
  - {op: [Einsum], max_opset: 27}
  - {op: [Expand, Gather, Reshape], dtypes: *bytes, quantized: false}
  - {op: [Flatten], dtypes: *flags, max_opset: 22}
  - {op: [GridSample], max_opset: 19}
  - {op: [If], dtypes: null, output_dtypes: *flags, max_opset: 22}
  - {op: [Not], dtypes: [bool], min_opset: 7}
  - {op: [ScatterND], dtypes: *numbers, attributes: {reduction: [none, add, mul, max, min, null]}}
  - {op: [Pad], dtypes: *numbers, max_opset: 23}
  - {op: [Pow], dtypes: [float32, float16, int32], input_dtypes: {1: *numbers}}
  - {op: [Range], dtypes: [float32, int32], max_opset: 26}
  - {op: [ReduceLogSumExp], dtypes: *numbers, max_opset: 27}
  - {op: [Shape, Squeeze, Transpose], dtypes: *numbers, max_opset: 24}
  - {op: [Unsqueeze, Where], dtypes: *flags}
  - op: ["com.microsoft:Attention", "com.microsoft:BiasAdd", "com.microsoft:BiasSplitGelu", "com.microsoft:FastGelu",
         "com.microsoft:FusedConv", "com.microsoft:Gelu", "com.microsoft:GroupQueryAttention", "com.microsoft:MatMulNBits",
         "com.microsoft:MultiHeadAttention", "com.microsoft:QuickGelu", "com.microsoft:RotaryEmbedding",
         "com.microsoft:SkipLayerNormalization", "com.microsoft:SkipSimplifiedLayerNormalization"]
    dtypes: null
    input_dtypes: {0: *floats}
  - {op: ["com.microsoft:GatherBlockQuantized"], dtypes: null, output_dtypes: *floats}
