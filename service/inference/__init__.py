"""The Open Inference Protocol's messages, and running them in a worker."""
