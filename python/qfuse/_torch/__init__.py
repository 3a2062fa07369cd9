"""What qfuse needs of the running PyTorch: its private names, and how it computes."""
