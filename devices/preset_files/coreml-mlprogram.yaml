summary: Core ML's ML Program format, as onnxruntime lists it.
source: tools/mobile_helpers/coreml_supported_mlprogram_ops.md in the installed onnxruntime
version: the installed onnxruntime's
onnxruntime_list: coreml_supported_mlprogram_ops.md
not_modelled:
  - All that the provider checks beyond its list. coreml-mlprogram-strict has most of that.
  - The notes on ConvTranspose's kernel_shape, a fixed shape for CRD DepthToSpace, GridSample's modes and Resize.
