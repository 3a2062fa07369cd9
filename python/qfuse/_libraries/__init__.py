"""`accelerate`, which finds the quantizers of other libraries."""
