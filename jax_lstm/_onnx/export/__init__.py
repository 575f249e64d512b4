"""Writing ONNX: a whole model with new parameters, and a stack as a model of its own."""
