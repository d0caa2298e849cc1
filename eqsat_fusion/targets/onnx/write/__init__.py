"""From graphs to ONNX's nodes, each spelled for the opset in hand."""
