"""The HTTP door. Its process reads no model and never imports onnxruntime: workers do."""
