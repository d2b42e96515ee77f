summary: NVIDIA's GPUs, through TensorRT's ONNX parser.
source: docs/operators.md in github.com/onnx/onnx-tensorrt
version: the list for TensorRT 10.15
not_modelled:
  - "The list covers opsets 9 to 24. The parser refuses no model for its opset; opset: 24 on the device converts one."
  - float64, which TensorRT narrows to float32, is refused here.
  - The values of constants. Zero points must be 0, and TopK's K below 3,840.
  - Equal activations in both directions of a recurrent layer, the shapes that If and Loop give, DeformConv's
    symmetric pads, and Resize's axes.
  - Plug-ins, and the smaller set of layers that the DLA runs.
x-floats: &floats [float32, float16, bfloat16]
x-numbers: &numbers [float32, float16, bfloat16, int32, int64]
x-all: &all [float32, float16, bfloat16, int32, int64, bool]
x-quantized: &quantized [int8, int4, float8_e4m3fn, float4_e2m1fn]
x-undilated: &undilated {dilations: [1, null]}
every: {dtypes: *floats}
ops:
  - &float-ops
    op: [Acos, Acosh, Asin, Asinh, Atan, Atanh, BatchNormalization, Ceil, Celu, Clip, Conv, ConvTranspose, Cos, Cosh,
         Einsum, Elu, Erf, Exp, Floor, Gemm, GlobalAveragePool, GlobalLpPool, GlobalMaxPool, GroupNormalization, GRU,
         Hardmax, HardSigmoid, HardSwish, ImageScaler, InstanceNormalization, IsInf, LeakyRelu, Log, LogSoftmax,
         LpNormalization, LRN, MatMul, MeanVarianceNormalization, ParametricSoftplus, PRelu, RandomNormal,
         RandomNormalLike, RandomUniform, RandomUniformLike, Reciprocal, RMSNormalization, RNN, Round, ScaledTanh, Scan,
         Selu, Sigmoid, Sin, Sinh, Softmax, Softplus, Softsign, Sqrt, Tan, Tanh, ThresholdedRelu, Upsample]
  - op: [Abs, Add, ArgMax, ArgMin, DepthToSpace, Div, Equal, Gelu, Greater, GreaterOrEqual, IsNaN, Less, LessOrEqual, Max,
         Mean, Min, Mod, Mul, Neg, Pad, Pow, Range, Relu, Scatter, ScatterElements, Shrink, Sign, SpaceToDepth, Sub, Sum]
    dtypes: *numbers
  - op: [Concat, Constant, ConstantOfShape, Expand, Flatten, Gather, GatherElements, GatherND, Identity, If, Loop, Reshape,
         ReverseSequence, Shape, Size, Slice, Split, Tile, Transpose, Trilu, Where]
    dtypes: *all
  - {op: [And, Not, Or, Xor], dtypes: [bool]}
  - {op: [Mish, NonMaxSuppression, NonZero, RoiAlign], dtypes: [float32, float16]}
  - {op: [Cast, CastLike], dtypes: &cast [float32, float16, bfloat16, int32, int64, uint8, bool], output_dtypes: *cast}
  - &pool {op: [AveragePool, MaxPool], input_ranks: {0: [4, 5]}, attributes: *undilated, output_counts: [1]}
  - {op: [LpPool], attributes: *undilated}
  - &attention
    op: [Attention]
    dtypes: null
    input_dtypes: {0: *floats}
    input_ranks: {0: [4], 1: [4], 2: [4], 3: [4]}
    input_counts: [3, 4]
    output_counts: [1]
    attributes: {qk_matmul_output_mode: [0, null], softcap: [0.0, null]}
  - {op: [BlackmanWindow, HammingWindow, HannWindow], dtypes: null, output_dtypes: [float32, float16]}
  - {op: [CumSum], constant_inputs: [1]}
  - {op: [DeformConv], dtypes: [float32, float16], input_ranks: {0: [3, 4]}}
  - {op: [Dropout], constant_inputs: [2]}
  - {op: [EyeLike], dtypes: *all, static_shapes: true}
  - {op: [GridSample], dtypes: [float32, float16], input_ranks: {0: [4]}}
  - {op: [LayerNormalization], output_counts: [1]}
  - {op: [LSTM], attributes: {input_forget: 0, layout: [0, null]}}
  - {op: [OneHot, Squeeze, Unsqueeze], dtypes: *all, constant_inputs: [1]}
  - op: [ReduceL1, ReduceL2, ReduceLogSum, ReduceLogSumExp, ReduceMax, ReduceMean, ReduceMin, ReduceProd, ReduceSum,
         ReduceSumSquare]
    dtypes: *numbers
    constant_inputs: [1]
  - &resize
    op: [Resize]
    attributes:
      antialias: [0, null]
      coordinate_transformation_mode: [half_pixel, pytorch_half_pixel, tf_half_pixel_for_nn, asymmetric, align_corners, null]
      keep_aspect_ratio_policy: [stretch, null]
      mode: [nearest, linear]
  - {op: [RotaryEmbedding], dtypes: null, input_dtypes: {0: *floats, 3: [int64]}}
  - {op: [ScatterND], dtypes: *numbers, attributes: {reduction: [none, null]}}
  - {op: [STFT], dtypes: [float32], constant_inputs: [1, 2], input_sizes: {0: {2: [1]}}}
  - op: [TensorScatter]
    dtypes: null
    input_dtypes: {0: [float32, float16, bfloat16, int32]}
    input_ranks: {0: [4], 1: [4]}
    axes: [-2]
  - {op: [TopK], dtypes: *numbers, attributes: {sorted: [1, null]}}

  # Quantized types exist only between QuantizeLinear and DequantizeLinear. There any operator runs, in floats at worst.
  - {op: [QuantizeLinear], output_dtypes: *quantized}
  - {op: [DequantizeLinear], dtypes: *quantized}
  - {<<: *float-ops, dtypes: *quantized, quantized: true}
  - {<<: *attention, input_dtypes: {0: [int8, float8_e4m3fn]}, quantized: true}
  - {<<: *pool, dtypes: *quantized, quantized: true}
  - {<<: *resize, dtypes: *quantized, quantized: true}
  - op: [Abs, Add, ArgMax, ArgMin, Concat, DepthToSpace, Div, Expand, Flatten, Gather, Gelu, LayerNormalization, Max, Mean,
         Min, Mish, Mul, Neg, Pad, Pow, ReduceMax, ReduceMean, ReduceMin, ReduceSum, Relu, Reshape, Slice, SpaceToDepth, Split,
         Squeeze, Sub, Sum, Tile, Transpose, Unsqueeze]
    dtypes: *quantized
    quantized: true
