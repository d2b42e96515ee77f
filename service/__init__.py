"""The HTTP server, with its store, jobs and page. Its own process reads no model and never imports onnxruntime."""
