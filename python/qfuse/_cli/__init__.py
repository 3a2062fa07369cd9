"""The `qfuse` command. This process never imports torch: graphs run in a worker."""

import io
import os
import sys
from collections.abc import Sequence

from qfuse._base.errors import BadInput, printable
from qfuse._cli.parser import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would report that again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (BadInput, OSError) as error:
        print(f"qfuse: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nqfuse: interrupted", file=sys.stderr)
        return 130
    return status
