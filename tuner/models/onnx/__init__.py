"""Reads ONNX files into Relax, and runs them with ONNX Runtime."""
