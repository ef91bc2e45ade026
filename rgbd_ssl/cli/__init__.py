"""The `rgbd-ssl` command. Handlers import their libraries when they run, so that --help imports no torch."""

import argparse
import sys
from collections.abc import Sequence

from rgbd_ssl import __version__
from rgbd_ssl.cli import datasets, deployment, inference, pretraining
from rgbd_ssl.cli.options import expand_square_size
from rgbd_ssl.config.spelling import normalise_flags
from rgbd_ssl.errors import exit_on_user_error


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rgbd-ssl", description="RGB-D self-supervised pretraining, datasets and models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for group in (pretraining, datasets, inference, deployment):
        group.add_commands(commands)
    return parser


def parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    arguments = expand_square_size(normalise_flags(arguments))
    if arguments:
        arguments[0] = arguments[0].replace("_", "-")
    parser = create_parser()
    options, unknown_arguments = parser.parse_known_args(arguments)
    if "recipe_arguments" in options:
        options.recipe_arguments = unknown_arguments
    elif unknown_arguments:
        parser.error(f"unrecognised arguments: {' '.join(unknown_arguments)}")
    return options


@exit_on_user_error()
def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(sys.argv[1:] if arguments is None else arguments)
    options.handler(options)
