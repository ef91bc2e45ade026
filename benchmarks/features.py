"""The wall time of each feature, in Python and as a command, on a small and a large input, against its limit.

python benchmarks/features.py [--frames 10 100] [--only NAME ...]

The frames are generated rooms at 480×640. A limit is the time of the work that no implementation can skip, measured
in the same run with the plain library call: Pillow decoding or encoding the files, or timm's backbone on as many
images.
"""

import argparse
import io
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import timm
import torch
import untrained
from PIL import Image

from rgbd_ssl.devices.threads import configure_threads
from rgbd_ssl.encoders.config import DEFAULT_BACKBONE
from rgbd_ssl.scenes.export import export_rooms
from rgbd_ssl.serialisation.markdown import format_markdown_table

SIZE = (480, 640)
FINE_TUNING_FRAME_COUNT = 20
BATCH_SIZE = 8
IMAGE_DIRECTORIES = ("rgb", "depth", "labels")
SWEEPS = ("depth range", "holes")
SWEEP_PASS_COUNT = 3
"""The clean condition and one extreme level of each of SWEEPS."""
OUTPUT_PLACEHOLDER = "{output}"
"""Replaced in each argument by a new temporary path."""


class Feature(NamedTuple):
    module: str
    """The entry point, relative to rgbd_ssl."""
    arguments: list[object]
    measure_limit: Callable[[], float]
    """Returns the limit in seconds."""


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_codec(directory: Path, frame_count: int, encode: bool = False) -> float:
    """Seconds for Pillow to decode, and with `encode` to encode again, `frame_count` frames like `directory`'s."""

    def process_file(path: Path) -> None:
        image = Image.open(path)
        image.load()
        if encode:
            image.save(io.BytesIO(), "PNG", compress_level=1)

    paths = [path for name in IMAGE_DIRECTORIES for path in sorted((directory / name).glob("train*"))]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        seconds = measure_seconds(lambda: list(pool.map(process_file, paths)))
    return seconds * len(IMAGE_DIRECTORIES) * frame_count / len(paths)


@cache
def time_backbone(size: tuple[int, int], training: bool) -> float:
    """Seconds per image of `size` in timm's backbone, including the backward pass if `training`."""
    model = timm.create_model(DEFAULT_BACKBONE, dynamic_img_size=True)

    def run_batch() -> None:
        with torch.set_grad_enabled(training):
            loss = model.forward_features(torch.rand(BATCH_SIZE, 3, *size)).sum()
        if training:
            loss.backward()

    return min(measure_seconds(run_batch) for _ in range(3)) / BATCH_SIZE


def write_manifest(directory: Path, frame_count: int) -> Path:
    """A CSV manifest of `frame_count` distinct frames: pretraining never holds out a copy of a training frame."""
    lines = ["id,rgb,depth,labels"]
    for index in range(frame_count):
        paths = [f"frames/{name}/train_{index:06d}.png" for name in IMAGE_DIRECTORIES]
        lines.append(",".join([str(index), *paths]))
    (directory / "intrinsics.txt").write_text((directory / "rooms" / "intrinsics.txt").read_text())
    manifest = directory / f"{frame_count}.csv"
    manifest.write_text("\n".join(lines))
    return manifest


def create_features(directory: Path, manifest: Path, frame_count: int) -> dict[str, Feature]:
    """The features by name. `directory` holds rooms/ and models/."""
    rooms = directory / "rooms"
    models = directory / "models"
    output_flag = f"--output={OUTPUT_PLACEHOLDER}"
    decoding_limit = partial(time_codec, rooms, frame_count)
    encoding_limit = partial(decoding_limit, encode=True)

    def create_model_limit(size: tuple[int, int], pass_count: int = 1, training: bool = False) -> Callable[[], float]:
        return lambda: pass_count * frame_count * time_backbone(size, training)

    def build_training_flags(data_path: Path) -> list[object]:
        return [
            f"--data.path={data_path}",
            "--encoder.pretrained=false",
            f"--data.cache_dir={directory}/cache",
            output_flag,
            f"--train.steps={math.ceil(frame_count / BATCH_SIZE)}",
            f"--train.batch_size={BATCH_SIZE}",
            "--train.precision=no",
        ]

    # `scenes` adds a quarter of --count as validation frames.
    scene_count = max(1, frame_count * 4 // 5)
    return {
        "inspect": Feature("cli", ["inspect", manifest, f"{output_flag}.png"], decoding_limit),
        "pack": Feature("cli", ["pack", manifest, OUTPUT_PLACEHOLDER], encoding_limit),
        "scenes": Feature(
            "cli", ["scenes", OUTPUT_PLACEHOLDER, f"--count={scene_count}", "--size", *SIZE], encoding_limit
        ),
        "embed": Feature(
            "cli", ["embed", models / "encoder", manifest, f"{OUTPUT_PLACEHOLDER}.npz"], create_model_limit((168, 224))
        ),
        "predict masks": Feature(
            "cli", ["predict", models / "segmenter", manifest, output_flag], create_model_limit((224, 294))
        ),
        # The manifest states no depth unit, and a detector needs metric depth.
        "predict boxes": Feature(
            "cli",
            ["predict", models / "detector", manifest, output_flag, "--depth-unit=mm"],
            create_model_limit((224, 308)),
        ),
        "evaluate": Feature("cli", ["evaluate", models / "segmenter", manifest], create_model_limit((224, 294))),
        "robustness": Feature(
            "downstream.robustness",
            [f"--model={models}/segmenter", f"--data.path={manifest}", output_flag, "--extremes", "--sweeps", *SWEEPS],
            create_model_limit((224, 294), SWEEP_PASS_COUNT),
        ),
        "pretrain": Feature(
            "recipes.barlow", build_training_flags(manifest), create_model_limit((112, 112), 2, training=True)
        ),
        # rooms/ has a validation split, so fine-tuning holds out no training frames.
        "train a segmenter": Feature(
            "downstream.segmentation", build_training_flags(rooms), create_model_limit((168, 168), training=True)
        ),
        # The limit includes the backbone's backward pass, so the learning rate must not default to a frozen encoder.
        "train a detector": Feature(
            "downstream.cube_rcnn",
            [*build_training_flags(rooms / "Omni3D"), "--optimiser.lr=1e-4"],
            create_model_limit((224, 294), training=True),
        ),
    }


def time_entry_point(module: str, arguments: list[object], as_command: bool) -> float:
    """Seconds for `rgbd_ssl.<module>`, as a subprocess, or as a call of its `main` after the module's import."""
    module = f"rgbd_ssl.{module}"
    with tempfile.TemporaryDirectory() as temporary_directory:
        argv = [str(argument).replace(OUTPUT_PLACEHOLDER, f"{temporary_directory}/out") for argument in arguments]
        if as_command:
            command = [sys.executable, "-m", module, *argv]
            return measure_seconds(partial(subprocess.run, command, check=True, capture_output=True))
        with (
            mock.patch.object(sys, "argv", [module, *argv]),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            return measure_seconds(import_module(module).main)


def main() -> None:
    names = list(create_features(Path(), Path(), 1))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--frames", type=int, nargs="+", default=[10, 100], metavar="COUNT", help="the frame counts (%(default)s)"
    )
    parser.add_argument(
        "--only", nargs="+", default=names, choices=names, metavar="NAME", help="the features, from: %(choices)s"
    )
    options = parser.parse_args()
    configure_threads()
    print(f"rgbd-ssl --help: {time_entry_point('cli', ['--help'], as_command=True):.2f} s")
    rows: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        export_rooms(directory / "rooms", FINE_TUNING_FRAME_COUNT, SIZE, seed=0)
        export_rooms(directory / "frames", max(options.frames), SIZE, seed=0)
        untrained.create_untrained_encoder().save_pretrained(directory / "models" / "encoder")
        untrained.create_untrained_segmenter().save_pretrained(directory / "models" / "segmenter")
        untrained.create_untrained_detector().save_pretrained(directory / "models" / "detector")
        for frame_count in options.frames:
            manifest = write_manifest(directory, frame_count)
            for name, feature in create_features(directory, manifest, frame_count).items():
                if name not in options.only:
                    continue
                python_seconds = time_entry_point(feature.module, feature.arguments, as_command=False)
                command_seconds = time_entry_point(feature.module, feature.arguments, as_command=True)
                row = rows.setdefault(name, {})
                row[f"Python, {frame_count}"] = python_seconds
                row[f"command, {frame_count}"] = command_seconds
                if frame_count == options.frames[-1]:
                    row["× limit"] = python_seconds / feature.measure_limit()
                progress = f"{name}, {frame_count} frames: {python_seconds:.1f} s and {command_seconds:.1f} s"
                print(progress, file=sys.stderr, flush=True)
    print("Seconds for each frame count:", *format_markdown_table(rows), sep="\n")


if __name__ == "__main__":
    main()
