"""Plain values and errors. Nothing here imports PyTorch."""
