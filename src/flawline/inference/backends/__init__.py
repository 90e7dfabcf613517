"""Inference back ends (ONNX Runtime, OpenVINO, TensorRT) and their registry."""
