"""Tools that look at a function or a logged graph: explain, verify and measure."""
