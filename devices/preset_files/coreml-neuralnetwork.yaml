summary: Core ML's NeuralNetwork format, as onnxruntime lists it.
source: tools/mobile_helpers/coreml_supported_neuralnetwork_ops.md in the installed onnxruntime
version: the installed onnxruntime's
onnxruntime_list: coreml_supported_neuralnetwork_ops.md
not_modelled:
  - All that the provider checks beyond its list. coreml-neuralnetwork-strict has most of that.
  - The notes on Pad's axes, the shape of PRelu's slope, and empty Slices.
