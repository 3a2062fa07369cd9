"""Decides where a logged graph runs."""

from typing import Any

import torch

from qfuse._base.errors import BadInput
from qfuse._tools.logs.logged import Graph, tagged


def parse_device(name: str | None) -> torch.device:
    """The device that the user named, or by default the GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise BadInput(f"{name!r} is no device: use cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise BadInput(f"qfuse has no target for {name}: use cpu, cuda or cuda:N")
    if (device.index or 0) >= torch.cuda.device_count():
        raise BadInput(f"PyTorch finds no device {name} here")
    return torch.device("cuda", device.index or 0)


def is_device_name(text: Any) -> bool:
    return isinstance(text, str) and text.partition(":")[0] in ("cpu", "cuda")


class Placement:
    """A graph's main device goes to `device`. What is on the host beside a GPU stays there."""

    def __init__(self, graph: Graph, wanted: str | None) -> None:
        texts = tagged([graph["inputs"], graph["calls"]], "device", "str")
        logged = [text for tag, text in texts if tag == "device" or is_device_name(text)]
        main = next((name for name in logged if not name.startswith("cpu")), None)
        self.beside_gpu = main is not None
        self.device = parse_device(wanted or ("cpu" if logged and not main else None))
        main = main or next(iter(logged), None)
        self.notes = []
        if main is None and wanted is None:
            self.notes.append(f"the log names no device: running on {self.device}")
        elif main is not None and main.partition(":")[0] != self.device.type:
            why = "" if wanted else "there is no GPU here, so " * (self.device.type == "cpu")
            self.notes.append(f"logged on {main}: {why}it runs on {self.device}")

    def __call__(self, logged: str | None) -> str:
        stays = self.beside_gpu and logged is not None and logged.startswith("cpu")
        return "cpu" if stays else str(self.device)
