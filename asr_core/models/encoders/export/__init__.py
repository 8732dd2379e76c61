"""Writing a model of this family for transformers, or for sherpa-onnx."""
