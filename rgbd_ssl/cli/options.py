"""Argument types and the arguments that several commands share."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from rgbd_ssl.config.spelling import normalise_name
from rgbd_ssl.errors import require

if TYPE_CHECKING:
    from rgbd_ssl.data.readers.registry import Selection

type Commands = argparse._SubParsersAction[argparse.ArgumentParser]
type Handler = Callable[[argparse.Namespace], None]


class StorePaths(argparse.Action):
    """Stores one path as a string, and several as a list."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, values[0] if len(values) == 1 else values)


def add_command(commands: Commands, handler: Handler, add_help: bool = True) -> argparse.ArgumentParser:
    """`run_add_depth` becomes the command `add-depth`, with its docstring as the help."""
    name = handler.__name__.removeprefix("run_").replace("_", "-")
    parser = commands.add_parser(name, help=handler.__doc__, description=handler.__doc__, add_help=add_help)
    parser.set_defaults(handler=handler)
    return parser


def add_model_arguments(parser: argparse.ArgumentParser, name: str = "model") -> None:
    parser.add_argument(name, help="an export's directory, its run directory, or a Hub id")
    parser.add_argument(
        "--inputs",
        type=normalise_name,
        choices=("colour", "depth", "both"),
        help="the modalities to use (all that the model was trained on)",
    )


def add_dataset_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        nargs="+",
        action=StorePaths,
        help="one or more datasets: a recording, a directory, a .csv, .json, .parquet or .mat file, or a Hub id",
    )
    parser.add_argument("--split", help="such as train, val, test, or all")
    parser.add_argument("--depth-unit", help="mm, cm, m, sun, relative, or stored units per metre")
    add_selection_arguments(parser)


def add_selection_arguments(parser: argparse.ArgumentParser, prefix: str = "") -> None:
    parser.add_argument(f"--{prefix}cameras", dest="cameras", help="the cameras or topics to read, separated by commas")
    parser.add_argument(
        f"--{prefix}subsample",
        dest="subsample",
        help="an interval (0.5s), a rate (2hz), a frame count (500) or a fraction (1/10)",
    )
    parser.add_argument(
        f"--{prefix}intrinsics", dest="intrinsics", help="a calibration file, a directory of them, or fx,fy,cx,cy"
    )
    parser.add_argument(
        f"--{prefix}assume-registered",
        dest="assume_registered",
        action="store_true",
        help="use depth as it is stored: neither register it to colour nor check it",
    )


def get_selection(options: argparse.Namespace) -> "Selection":
    return {
        "cameras": options.cameras,
        "subsample": options.subsample,
        "intrinsics": options.intrinsics,
        "assume_registered": options.assume_registered,
    }


def add_size_argument(parser: argparse.ArgumentParser, description: str, default: tuple[int, int] | None) -> None:
    parser.add_argument(
        "--size",
        type=parse_positive_integer,
        nargs=2,
        default=default,
        metavar=("HEIGHT", "WIDTH"),
        help=f"{description}; one number for a square",
    )


def expand_square_size(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--size N` as `--size N N`. With nargs="+", argparse would consume a positional after the size."""
    words = [word for text in arguments for word in (text.split("=", 1) if text.startswith("--size=") else [text])]
    expanded: list[str] = []
    for word, next_word in pairwise([*words, ""]):
        is_single_size = expanded[-1:] == ["--size"] and word.isdecimal() and not next_word.isdecimal()
        expanded += [word, word] if is_single_size else [word]
    return expanded


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected an integer above 0, got {text!r}")
    return int(text)


def parse_non_negative_integer(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected an integer of at least 0, got {text!r}")
    return int(text)


def parse_fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, got {text!r}")


def reject_options(context: str, **options: object) -> None:
    """Raise for the first of `options` that is set, meaning that its value is neither None nor False."""
    for name, value in options.items():
        require(value is None or value is False, f"--{name.replace('_', '-')} has no effect {context}. Leave it out.")
