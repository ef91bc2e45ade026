"""Running the training scripts from a benchmark."""

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from rgbd_ssl.files import read_json


def run_main(module: str, arguments: Sequence[object]) -> None:
    """Call `main()` of `module` in this process, as if it had been started with `arguments`."""
    with mock.patch.object(sys, "argv", [module, *map(str, arguments)]):
        import_module(module).main()


def train_and_read_results(script: str, flags: Sequence[object], directory: Path) -> dict[str, Any]:
    """The results.json of `script`, such as "recipes.barlow". A finished run is only scored again."""
    run_main(f"rgbd_ssl.{script}", [*flags, f"--output={directory}"])
    return read_json(directory / "results.json")
