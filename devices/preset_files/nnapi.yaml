summary: Android's NNAPI, as onnxruntime lists it.
source: tools/mobile_helpers/nnapi_supported_ops.md in the installed onnxruntime
version: the installed onnxruntime's
onnxruntime_list: nnapi_supported_ops.md
not_modelled:
  - All that the provider checks beyond its list. nnapi-strict has most of that.
  - The notes on Pad's pads being non-negative, and on Split dividing evenly.
