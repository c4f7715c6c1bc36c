"""From a Model to an ONNX file: converting its network, quantizing it, and calibrating it anew."""
