"""What a plan is priced for and built into: an accelerator, the CPU, or an ONNX runtime."""
