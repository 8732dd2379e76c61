"""Exporting an encoder and its head as ONNX graphs."""
