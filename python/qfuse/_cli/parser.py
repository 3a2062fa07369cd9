"""The commands and their flags."""

import argparse
import ast
import re
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from qfuse._cli import explain, extract, timed, verify
from qfuse._cli.subjects import TensorArgument

# By the names that logs use.
_DTYPES = {
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f8{f}": f"float8_{f}" for f in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")},
    "bf16": "bfloat16",
    "b8": "bool",
    "c64": "complex64",
    "c128": "complex128",
}
_SYNONYMS = {"fp16": "f16", "half": "f16", "fp32": "f32", "float": "f32", "fp64": "f64"}
_SYNONYMS |= {"double": "f64", "long": "i64", "e4m3": "f8e4m3fn", "e5m2": "f8e5m2"}

_EXIT_CODES = (
    "exit status: 0 if all is well, 1 if qfuse's result (for verify, the back end's) differs from "
    "eager's or a chosen graph couldn't run, 2 for bad usage or input"
)
_LOG = "a log, a tlparse page or folder, or - for standard input"


def _dtype(text: str) -> str:
    name = text.removeprefix("torch.")
    name = _DTYPES.get(_SYNONYMS.get(name, name), name)
    if name not in _DTYPES.values():
        raise argparse.ArgumentTypeError(f"{text!r} is no dtype: use one of {', '.join(_DTYPES)}")
    return name


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"(\d{1,18}([x,]\d{1,18})*)?", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is no shape: write it like 64,256 or 64x256")
    return tuple(map(int, re.findall(r"\d+", text)))


def _named(read: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
    def pair(text: str) -> tuple[str, Any]:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise argparse.ArgumentTypeError(f"{text!r} doesn't start with NAME=")
        return name, read(value)

    return pair


def _input(text: str) -> Any:
    if not text.startswith("="):
        shape, colon, dtype = text.partition(":")
        return TensorArgument(_shape(shape), _dtype(dtype) if colon else "float32")
    try:
        return ast.literal_eval(text[1:])
    except (SyntaxError, ValueError):
        raise argparse.ArgumentTypeError(f"{text[1:]!r} is no Python literal") from None


def _backends(text: str) -> list[str]:
    if names := [*dict.fromkeys(filter(None, map(str.strip, text.split(","))))]:
        return names
    raise argparse.ArgumentTypeError("name at least one back end")


def _add_log_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--graph", type=int, action="append", metavar="N", help="by extract's index; all by default"
    )
    add("--shape", type=_named(_shape), action="append", default=[], metavar="NAME=64,256",
        help="the shape of an input, or the value of a symbolic size")  # fmt: skip
    add("--dtype", type=_named(_dtype), action="append", default=[], metavar="NAME=bf16",
        help="the dtype of an input")  # fmt: skip


def _add_function_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        type=_input,
        nargs="+",
        action="extend",
        default=[],
        metavar="SHAPE:DTYPE",
        help="each argument in order: 4096x8192:bf16, :f32 for a 0-d tensor, =128 for a literal",
    )


def _add_timing_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backends",
        type=_backends,
        default="eager,inductor,qfuse",
        metavar="A,B",
        help="default %(default)s; also inductor-strict, qfuse-fast, or any of torch.compile's",
    )
    parser.add_argument(
        "--html", metavar="FILE", help="also write a page with a chart and the code"
    )


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qfuse",
        description="Pulls graphs out of PyTorch compiler logs, replays them, and times back ends.",
        epilog=_EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=f"qfuse {version('qfuse')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., int], summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES)
        sub.set_defaults(run=run)
        sub.add_argument("--json", action="store_true", help="print JSON")
        sub.add_argument("--device", help="cpu, cuda or cuda:N; by default the log's, or the GPU")
        return sub

    sub = command("extract", extract.run, "list the graphs in logs")
    sub.add_argument("logs", nargs="+", metavar="LOG", help=_LOG)
    sub.add_argument("-o", "--output", metavar="DIR", help="write each as a runnable PyTorch file")
    _add_log_flags(sub)

    sub = command("replay", timed.replay, "rebuild a log's graphs, then compare and time back ends")
    sub.add_argument("target", metavar="LOG", help=_LOG)
    _add_log_flags(sub)
    _add_timing_flags(sub)

    sub = command("bench", timed.bench, "compare and time back ends on a function")
    sub.add_argument("target", metavar="FILE.py:FUNCTION", help="the file is imported; - reads it")
    _add_function_flags(sub)
    _add_timing_flags(sub)

    sub = command("explain", explain.run, "show qfuse's plan for a log's graphs or a function")
    sub.add_argument("target", metavar="LOG|FILE.py:FUNCTION")
    sub.add_argument("--mode", choices=("default", "fast"), default="default")
    sub.add_argument("--code", action="store_true", help="also print the generated code")
    _add_log_flags(sub)
    _add_function_flags(sub)

    sub = command("verify", verify.run, "find where a back end's bits part from eager's")
    sub.add_argument("target", metavar="LOG|FILE.py:FUNCTION")
    sub.add_argument(
        "--backend", default="inductor", help="default %(default)s; any that replay takes"
    )
    sub.add_argument("--repro", metavar="FILE", help="write the first finding as a script")
    _add_log_flags(sub)
    _add_function_flags(sub)
    return parser
