"""The errors that the commands turn into messages and exit codes."""


class BadInput(ValueError):
    """The command line, or a file that it names, is at fault."""


class CantRun(ValueError):
    """A graph or a function can't run, for the reason given."""


def describe(error: BaseException) -> str:
    """The cause of an error on one line, without PyTorch's advice on debugging."""
    error = getattr(error, "inner_exception", None) or error
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = lines[0] if lines else ""
    if len(lines) > 1 and text.endswith(":"):
        text += " " + lines[1]
    text = text if len(text) <= 600 else text[:600] + "..."
    return text if isinstance(error, BadInput | CantRun) else f"{type(error).__name__}: {text}"


def printable(text: str) -> str:
    """Text from a log, with nothing in it that a terminal would act on or that ends a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
