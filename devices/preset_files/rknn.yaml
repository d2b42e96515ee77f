summary: Rockchip's NPUs, through RKNN-Toolkit2.
source: doc/RKNNToolKit2_OP_Support-2.3.0.md in github.com/airockchip/rknn-toolkit2
version: RKNN-Toolkit2 2.3.0; the list of 2.3.2 is the same
not_modelled:
  - The limits on types, sizes and attributes for each chip, which Rockchip keeps in another document. The toolkit
    runs some listed operators on the CPU.
  - The toolkit's own set of fixed input shapes. Here all shapes must be static.
  - Tile doesn't broadcast.
static_shapes_only: true
computes_in: [float16]
# The toolkit reads no model of a newer opset.
every: {max_opset: 19}
x-one: &one {0: {0: [1]}}
ops:
  - op: [Add, And, ArgMax, ArgMin, AveragePool, BatchNormalization, Cast, Clip, Concat, Constant, ConstantOfShape, Conv,
         ConvTranspose, Cos, DepthToSpace, DequantizeLinear, Div, Dropout, Elu, Equal, Erf, Exp, Expand, Flatten, Floor,
         Gather, GatherElements, Gemm, GlobalAveragePool, GlobalMaxPool, Greater, GreaterOrEqual, HardSigmoid, HardSwish,
         Identity, InstanceNormalization, LayerNormalization, LeakyRelu, Less, LessOrEqual, Log, LpNormalization, LRN,
         LSTM, MatMul, Max, MaxPool, MaxRoiPool, MaxUnpool, MeanVarianceNormalization, Min, Mish, Mod, Mul, Pad, Pow,
         PRelu, QuantizeLinear, ReduceMax, ReduceMean, ReduceMin, ReduceSum, Relu, Reshape, ReverseSequence, ScatterND,
         Shape, Sigmoid, Sin, Size, Softplus, SpaceToDepth, Split, Sqrt, Squeeze, Sub, Tanh, Transpose, Unsqueeze, Where]
  - {op: [EyeLike, If], constant_inputs: [0]}
  - {op: [LogSoftmax, Slice, Softmax, Tile], input_sizes: *one}
  - {op: [GRU], input_sizes: {0: {1: [1]}}, attributes: {layout: [0, null]}}
  - {op: [GRU], input_sizes: *one, attributes: {layout: 1}}
  - {op: [Resize], input_ranks: {0: [4]}, attributes: {mode: [nearest, linear]}}
  - {op: [RoiAlign], input_sizes: *one, attributes: {mode: avg}}
