"""The workloads that qfuse is measured on, and the programs that measure it."""
