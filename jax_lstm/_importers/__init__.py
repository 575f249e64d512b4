"""Weights from other libraries and from ONNX files."""
