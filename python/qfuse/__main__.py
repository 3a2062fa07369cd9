"""`python -m qfuse` is the `qfuse` command."""

from qfuse._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
