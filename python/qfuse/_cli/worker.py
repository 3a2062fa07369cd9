"""Runs jobs in another process, so that a crash in a kernel or a compiler loses only one graph."""

import contextlib
import multiprocessing
import os
import signal
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Self

from qfuse._base.errors import BadInput, CantRun, describe
from qfuse._tools.measure.outcome import Outcome


def _serve(connection: Connection) -> None:
    # Ctrl-C is the parent's to handle, and standard output is for the command's results alone.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)
    # The driver reads this once, and would otherwise keep kernels from one first call to the next.
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    from qfuse._cli import jobs

    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            name, args = connection.recv()
            try:
                reply = getattr(jobs, name)(*args)
            except BadInput as error:
                reply = BadInput(str(error))
            except (Exception, SystemExit) as error:
                reply = CantRun(str(error) if isinstance(error, CantRun) else describe(error))
            connection.send(reply)


def _errors_in(reply: Any) -> list[str]:
    if not isinstance(reply, Outcome):
        return [str(reply)] if isinstance(reply, CantRun) else []
    parts = [*reply.results, *(reply.verification.comparisons if reply.verification else [])]
    return [
        str(getattr(part, field, "")) for part in (reply, *parts) for field in ("error", "skipped")
    ]


class Worker:
    def __init__(self) -> None:
        self.process: BaseProcess | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_details: object) -> None:
        self._stop(patience=0.2 if kind is KeyboardInterrupt else 20)

    def run(self, job: str, *args: Any) -> Any:
        """Calls a function of `jobs`. Raises `BadInput` or `CantRun`."""
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs,))
            self.process.start()
            theirs.close()
        try:
            self.connection.send((job, args))
            reply = self.connection.recv()
        except (EOFError, ConnectionError):
            status = self._stop(patience=5)
            how = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise CantRun(f"the process that ran it died ({how})") from None
        if any("CUDA" in error for error in _errors_in(reply)):
            # After a device-side assertion, every later use of the GPU in that process fails.
            self._stop(patience=5)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _stop(self, patience: float) -> int:
        process, self.process = self.process, None
        if process is None:
            return 0
        self.connection.close()
        process.join(patience)
        process.kill()
        process.join()
        return process.exitcode or 0
