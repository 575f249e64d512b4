"""The ONNX reader. It is imported on first use, since it loads onnx and onnx-ir."""
