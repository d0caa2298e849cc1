"""The ONNX target: chooses the forms that suit a runtime, and writes them."""
