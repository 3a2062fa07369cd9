"""From a graph in a log to a function that runs here, and inputs for it."""
