"""Everything ONNX. `api`, `listing` and `recurrent` are imported with the package, and the rest on first use."""
