"""From FX graphs and from recorded calls to the compiler's typed graph."""
