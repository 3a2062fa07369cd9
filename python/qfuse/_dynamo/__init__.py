"""The front end that `torch.compile` calls."""
