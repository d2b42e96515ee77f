"""The operators for which the sizes from ONNX's inference are trusted.

The differential tester compares each of them with onnxruntime. For any other operator, ONNX gives only the type and the
rank: its sizes come from a rule of our own, or from running the node, or they stay unknown.
"""

_BY_KIND = {
    "one operand's shape": (
        "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh CumSum DequantizeLinear "
        "Dropout DynamicQuantizeLinear Elu Erf Exp Floor Gelu HardSigmoid HardSwish Hardmax Identity IsInf IsNaN LRN "
        "LeakyRelu Log LogSoftmax LpNormalization Mish Neg Not QuantizeLinear Reciprocal Relu ReverseSequence "
        "RotaryEmbedding Round ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign "
        "Sqrt Swish Tan Tanh TensorScatter ThresholdedRelu Trilu"
    ),
    "normalizations": "BatchNormalization InstanceNormalization LayerNormalization RMSNormalization",
    "products": "Attention Conv ConvInteger GRU Gemm LSTM MatMul MatMulInteger QLinearConv QLinearMatMul RNN STFT",
    "reductions": (
        "ArgMax ArgMin GlobalAveragePool GlobalMaxPool ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax "
        "ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare TopK"
    ),
    "layout": (
        "DepthToSpace Gather GatherElements GatherND GridSample OneHot RoiAlign Shape Size SpaceToDepth Split Transpose"
    ),
    "selections": "NonMaxSuppression",
    "sequences": "SequenceAt SequenceConstruct SequenceLength SplitToSequence",
    "random": "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
}
TESTED = frozenset(op for ops in _BY_KIND.values() for op in ops.split())
