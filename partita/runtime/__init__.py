"""onnxruntime itself: its settings, its sessions, and the values that they take and give."""
