"""Fine-tuned mIoU for each starting encoder and label count: what pretraining and unlabelled frames buy.

python benchmarks/transfer.py DATASET [--starts timm barlow] [--labels 50 795] [--modes supervised self-training]

Every run uses the scripts' defaults. Results accumulate in OUTPUT, and the same command resumes.
"""

import argparse
import itertools
import shlex
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from script_runs import train_and_read_results

from rgbd_ssl import open_dataset
from rgbd_ssl.cli.pretraining import RECIPES
from rgbd_ssl.config.spelling import normalise_flags
from rgbd_ssl.errors import exit_on_user_error, require
from rgbd_ssl.files import write_text
from rgbd_ssl.serialisation.markdown import format_markdown_table

MODES = ("supervised", "self-training", "equal-length", "colour-only")
INPUTS = ("both", "colour", "depth")
SELF_TRAINING_STEPS = 800
"""The length of self-training and of its supervised control, equal-length."""


class Experiment(NamedTuple):
    start: str
    mode: str
    label_count: int


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", help="labelled frames, with a training split and a scored one")
    parser.add_argument(
        "--starts", nargs="+", default=["timm", "barlow"], help="timm (no pretraining), a recipe, or an encoder's name"
    )
    parser.add_argument("--labels", type=int, nargs="+", default=[50], help="the labelled frame counts (%(default)s)")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES[:2], help="the kinds of fine-tuning")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="the seeds to average (%(default)s)")
    parser.add_argument("--train-split", default="train", help="the frames to pretrain on and to take labels from")
    parser.add_argument("--eval-split", default="val", help="val to choose settings, test for a final figure")
    parser.add_argument("--output", type=Path, default=Path("checkpoints/transfer"), help="(%(default)s)")
    parser.add_argument("--pretrain-flags", default="", help="further flags for each recipe, in one argument")
    parser.add_argument("--finetune-flags", default="", help="further flags for each fine-tuning run, likewise")
    return parser.parse_args(normalise_flags(sys.argv[1:]))


def prepare_start(start: str, seed: int, options: argparse.Namespace) -> list[str]:
    """Pretrain if `start` is a recipe. Returns the flags that select the starting encoder."""
    if start not in RECIPES:
        return [] if start == "timm" else [f"--encoder.name={start}"]
    directory = options.output / f"{start}_seed{seed}"
    flags = [f"--data.path={options.dataset}", f"--data.split={options.train_split}", f"--seed={seed}"]
    train_and_read_results(f"recipes.{start}", [*flags, *shlex.split(options.pretrain_flags)], directory)
    return [f"--encoder.name={directory}"]


def write_label_list(frame_ids: Sequence[str], label_count: int, directory: Path) -> Path:
    """Every nth frame, for the largest n that gives `label_count` of them."""
    stride = (len(frame_ids) - 1) // max(1, label_count - 1)
    path = directory / f"labels{label_count}.txt"
    write_text(path, "\n".join(frame_ids[::stride][:label_count]) + "\n")
    return path


def fine_tune(
    experiment: Experiment, flags: list[str], directory: Path, options: argparse.Namespace
) -> dict[str, float]:
    """mIoU by input."""
    flags = [*flags, f"--data.path={options.dataset}", f"--eval.split={options.eval_split}"]
    if experiment.mode in ("self-training", "equal-length"):
        flags.append(f"--train.steps={SELF_TRAINING_STEPS}")
    if experiment.mode == "self-training":
        flags.append(f"--unlabelled.split={options.train_split}")
    if experiment.mode == "colour-only":
        flags.append("--inputs=colour")
    results = train_and_read_results(
        "downstream.segmentation", [*flags, *shlex.split(options.finetune_flags)], directory
    )
    return {inputs: scores["mIoU"] for inputs, scores in results["scores"].items()}


def format_results(results: dict[Experiment, list[dict[str, float]]]) -> str:
    """The mean over the seeds, and half the range of the first input's scores."""
    rows = {}
    for (start, mode, label_count), runs in results.items():
        scores = {inputs: [run[inputs] for run in runs] for inputs in INPUTS if inputs in runs[0]}
        first_scores = next(iter(scores.values()))
        row: dict[str, float] = {inputs: statistics.mean(values) for inputs, values in scores.items()}
        if len(runs) > 1:
            row["half range"] = (max(first_scores) - min(first_scores)) / 2
        rows[f"{start}, {mode}, {label_count} labels"] = row
    return "\n".join(format_markdown_table(rows)) + "\n"


def plot_results(results: dict[Experiment, list[dict[str, float]]], path: Path) -> None:
    """mIoU against the label count, with all of a model's inputs."""
    curves = defaultdict(list)
    for (start, mode, label_count), runs in sorted(results.items()):
        score = statistics.mean(run.get("both", run["colour"]) for run in runs)
        curves[f"{start}, {mode}"].append((label_count, score))
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=name.replace("$", r"\$"))
    label_counts = sorted({experiment.label_count for experiment in results})
    axes.set(xscale="log", xlabel="Labelled frames", ylabel="mIoU")
    axes.minorticks_off()
    axes.set_xticks(label_counts, list(map(str, label_counts)))
    axes.legend()
    figure.savefig(path, dpi=120)


@exit_on_user_error()
def main() -> None:
    options = parse_options()
    frames = open_dataset(options.dataset, options.train_split).select_labelled()
    frame_ids = list(map(frames.get_frame_id, range(len(frames))))
    require(
        all(1 < count <= len(frames) for count in options.labels),
        f"--labels must be between 2 and the split's {len(frames)} labelled frames, got {options.labels}.",
    )
    results: dict[Experiment, list[dict[str, float]]] = defaultdict(list)
    for seed, start in itertools.product(options.seeds, options.starts):
        start_flags = prepare_start(start, seed, options)
        for label_count, mode in itertools.product(options.labels, options.modes):
            if label_count == len(frames) and mode in ("self-training", "equal-length"):
                continue
            experiment = Experiment(start, mode, label_count)
            label_list = write_label_list(frame_ids, label_count, options.output).resolve()
            directory = options.output / f"{start.replace('/', '_')}_{mode}_labels{label_count}_seed{seed}"
            flags = [*start_flags, f"--data.split={label_list}", f"--seed={seed}"]
            results[experiment].append(fine_tune(experiment, flags, directory, options))
            write_text(options.output / "transfer.md", format_results(results))
            plot_results(results, options.output / "transfer.png")
    print(format_results(results))


if __name__ == "__main__":
    main()
