"""Reads ONNX files into Relax, and checks a compiled model against ONNX Runtime."""
