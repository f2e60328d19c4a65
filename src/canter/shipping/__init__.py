"""ONNX files: writing a policy as one, and running one."""
