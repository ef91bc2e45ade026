"""`rgbd-ssl pretrain`: a recipe on one machine, without a launcher."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from itertools import pairwise
from pathlib import Path

from rgbd_ssl.cli.options import Commands, add_command, parse_positive_integer
from rgbd_ssl.console import logger
from rgbd_ssl.errors import require, suggest_choice

RECIPES = ("barlow", "dino", "distill", "mae", "data2vec")
USAGE = f"""usage: rgbd-ssl pretrain [RECIPE] [PATH ...] [--processes N] [--setting VALUE ...]

  RECIPE         one of {", ".join(RECIPES)} ({RECIPES[0]})
  PATH           one or more datasets, as --data.path (generated scenes)
  --processes N  the number of training processes (one per GPU)

The recipe's settings:
"""


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, run_pretrain, add_help=False)
    parser.add_argument("--processes", type=parse_positive_integer)
    parser.set_defaults(recipe_arguments=[])


def run_pretrain(options: Namespace) -> None:
    """Run a self-supervised pretraining recipe on this machine's GPUs, or on its CPU."""
    from rgbd_ssl.devices.selection import count_training_gpus
    from rgbd_ssl.training import parse_settings

    recipe, flags = split_recipe_arguments(options.recipe_arguments)
    module = import_module(f"rgbd_ssl.recipes.{recipe}")
    if {"-h", "--help"}.intersection(flags):
        logger.info(USAGE)
    original_argv = sys.argv
    sys.argv = [f"rgbd-ssl pretrain {recipe}", *flags]
    try:
        batch_size = parse_settings(module.Settings).train.batch_size
        process_count = options.processes or resolve_process_count(count_training_gpus(), batch_size)
        require(
            batch_size % process_count == 0,
            f"train.batch_size must be a multiple of --processes {process_count}, got {batch_size}.",
        )
        if process_count == 1 or "WORLD_SIZE" in os.environ:
            module.main()
        else:
            _launch_processes(module.__name__, flags, process_count)
    finally:
        sys.argv = original_argv


def split_recipe_arguments(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """The recipe's name and its flags, from `[RECIPE] [PATH] FLAGS...`."""
    positionals: list[str] = []
    flags: list[str] = []
    is_path_list = False
    for previous, argument in pairwise(["", *arguments]):
        is_path_list = previous == "--data.path" or (is_path_list and argument not in RECIPES)
        is_path_list &= not argument.startswith("-")
        is_value = is_path_list or (previous.startswith("--") and "=" not in previous)
        (flags if is_value or argument.startswith("-") else positionals).append(argument)
    has_data_flag = any(flag.partition("=")[0] == "--data.path" for flag in flags)
    recipe = RECIPES[0]
    if positionals and (
        positionals[0] in RECIPES or has_data_flag or (len(positionals) > 1 and not _is_dataset(positionals[0]))
    ):
        recipe, *positionals = positionals
        require(
            recipe in RECIPES,
            f"RECIPE must be one of {', '.join(RECIPES)}, got {recipe!r}.{suggest_choice(recipe, RECIPES)}",
        )
        require(
            positionals or has_data_flag or not Path(recipe).exists(),
            f"{recipe} is both a recipe and a path. Write ./{recipe} for the dataset, or give the recipe a PATH.",
        )
    require(not (positionals and has_data_flag), f"Expected one PATH or --data.path, got another in {positionals}.")
    return recipe, [*(f"--data.path={path}" for path in positionals[:1]), *positionals[1:], *flags]


def _is_dataset(argument: str) -> bool:
    return "/" in argument or Path(argument).exists()


def resolve_process_count(gpu_count: int, batch_size: int) -> int:
    """The most GPUs that divide the global batch evenly, so that the result is independent of the machine."""
    process_count = max(count for count in range(1, max(gpu_count, 1) + 1) if batch_size % count == 0)
    if process_count < gpu_count:
        logger.info(f"Using {process_count} of {gpu_count} GPUs: train.batch_size {batch_size} is no multiple of more.")
    return process_count


def _launch_processes(module_name: str, flags: Sequence[str], process_count: int) -> None:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    launcher_flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={process_count}"]
    try:
        torchrun.run(torchrun.parse_args([*launcher_flags, "--module", module_name, *flags]))
    except SignalException as error:
        sys.exit(128 + error.sigval)
    except ChildFailedError:
        sys.exit(1)  # The failed process has printed the cause.
