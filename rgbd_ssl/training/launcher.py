"""The options of `accelerate launch`, whose environment does not distinguish an explicit value from its default."""

import os
from pathlib import Path
from typing import NamedTuple

import psutil

LAUNCHER_MODULES = ("accelerate-launch", "accelerate.commands.launch")
LAUNCHER_VARIABLE = "ACCELERATE_DYNAMO_BACKEND"
"""Every launcher of Accelerate sets it."""


class LaunchOptions(NamedTuple):
    """None where the user set no value."""

    precision: str | None = None
    process_count: int | None = None
    thread_count: int | None = None
    accumulation_steps: int | None = None


def get_launch_options() -> LaunchOptions:
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if LAUNCHER_VARIABLE not in os.environ:
        return LaunchOptions(precision)
    for parent in psutil.Process().parents()[:2]:  # On Windows, a virtual environment adds a process.
        arguments = find_launch_arguments(parent.cmdline())
        if arguments is not None:
            return parse_launch_arguments(arguments)
    return LaunchOptions(None if precision == "no" else precision)


def find_launch_arguments(command: list[str]) -> list[str] | None:
    """What follows `accelerate launch` in a command line; None for another program."""
    for index, argument in enumerate(command):
        program = Path(argument).name.removesuffix(".exe")
        if program in LAUNCHER_MODULES:
            return command[index + 1 :]
        if program.startswith("accelerate") and command[index + 1 : index + 2] == ["launch"]:
            return command[index + 2 :]
    return None


def parse_launch_arguments(arguments: list[str]) -> LaunchOptions:
    from accelerate.commands.config.config_args import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    options = launch_command_parser().parse_args(arguments)
    precision = options.mixed_precision
    if precision is None and (options.config_file or (os.path.isfile(default_config_file) and not options.cpu)):
        precision = load_config_from_file(options.config_file).mixed_precision
    return LaunchOptions(
        precision, options.num_processes, options.num_cpu_threads_per_process, options.gradient_accumulation_steps
    )
