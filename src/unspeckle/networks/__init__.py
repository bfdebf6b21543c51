"""The PyTorch networks. Only training, export and CUDA import them; the CPU runs ONNX files."""
