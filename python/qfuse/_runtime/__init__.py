"""Runs a graph: its kernels, PyTorch's ops between them, and CUDA graphs."""
