"""Everything that needs a GPU, in one command: its tests, speed against the baselines, and full-size training.

    python benchmarks/gpu.py NYUV2      # NYUV2 has rgb/, depth/, labels/, Omni3D/, train.txt and test.txt
    python benchmarks/gpu.py --smoke    # a rehearsal on the CPU, with generated scenes and tiny models

It uses no network, so run --download first on a machine that has one. Each result goes into OUTPUT/gpu.md as it comes,
and the same command resumes, and repeats the stages that failed.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from script_runs import run_main
from throughput import HAS_GPU, TimingWindow, measure_process

from rgbd_ssl import cli, create_encoder
from rgbd_ssl.encoders.config import DEFAULT_BACKBONE
from rgbd_ssl.errors import exit_on_user_error, require
from rgbd_ssl.files import read_json, write_json, write_text
from rgbd_ssl.plans import PLANS
from rgbd_ssl.serialisation.markdown import format_markdown_table

ROOT = Path(__file__).parents[1]
PRELOADED_MODULES = ["rgbd_ssl.recipes.dino", "rgbd_ssl.downstream.segmentation", "rgbd_ssl.downstream.cube_rcnn"]
UNPRETRAINED = "--encoder.pretrained=false"
TIMED_TASKS = {  # Our script and flags, and the baseline's module, for the same backbone and input size.
    "barlow": ("recipes.barlow", ["--config=barlow_paper", UNPRETRAINED, "--probe.fit_frames=8"], "lightly_baseline"),
    "dino": ("recipes.dino", ["--config=dino_paper", UNPRETRAINED, "--probe.fit_frames=8"], "lightly_baseline"),
    "segmentation": ("downstream.segmentation", ["--config=seg_plain", UNPRETRAINED], "downstream_baseline"),
    "detection": (
        "downstream.cube_rcnn",
        [UNPRETRAINED, "--freeze_encoder=true", "--detector.side=336"],
        "downstream_baseline",
    ),
}
GRAPHED = ["--train.compile=true", "--train.cuda_graph=true"]
VARIANTS = {"eager": ([], 0), "compiled": (GRAPHED[:1], 0), "graphed": (GRAPHED, 0), "graphed, 4 cores": (GRAPHED, 4)}
"""Flags, and a limit on the CPU cores."""
TRAINING_MINUTES = {"pretraining": 3, "segmentation": 3, "detection": 1.5}
SMOKE_OPTIONS = {"embed_dim": 32, "depth": 2, "num_heads": 2}
SMOKE_FLAGS = {
    "barlow": ["--views.size=32", "--barlow.width=64", "--probe.side=32"],
    "dino": [
        "--views.size=32",
        "--views.local_size=16",
        "--dino.prototypes=32",
        "--dino.hidden_width=32",
        "--probe.side=32",
    ],
    "segmentation": ["--segmenter.side=56"],
    "detection": ["--detector.side=56"],
}

type Row = dict[str, Any]


class StageFailed(Exception):
    pass


def run_logged(module: str, arguments: Sequence[object], log_path: Path, core_count: int) -> None:
    """The body of a child process."""
    with log_path.open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    if core_count and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])
    run_main(module, arguments)


class Benchmark:
    def __init__(self, data: Path, output: Path, is_smoke: bool) -> None:
        self.data = data
        self.output = output
        self.is_smoke = is_smoke
        self.batch_size = 2 if is_smoke else 32
        # Children fork from a server that has imported the libraries, and has not touched the GPU.
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload([*PRELOADED_MODULES, "downstream_baseline"])

    def start_process(
        self, module: str, arguments: Sequence[object], directory: Path, core_count: int = 0
    ) -> BaseProcess:
        process = self.context.Process(
            target=run_logged, args=(module, arguments, Path(f"{directory}.log"), core_count)
        )
        process.start()
        return process

    def get_data_flags(self, task: str) -> list[str]:
        path = self.data / "Omni3D" if task == "detection" else self.data
        flags = [f"--data.path={path}", "--data.split=train", "--data.depth_unit=mm"]
        return [*flags, *SMOKE_FLAGS[task], f"--data.cache_dir={self.output / 'cache'}"] if self.is_smoke else flags

    def run_tests(self) -> Row:
        log_path = self.output / "tests.log"
        with log_path.open("w") as log:
            worker_count = 0 if self.is_smoke else 8
            command = [sys.executable, "-m", "pytest", f"-n{worker_count}", "tests/devices/test_gpu.py"]
            if subprocess.run(command, cwd=ROOT, stdout=log, stderr=log, check=False).returncode:
                raise StageFailed(log_path)
        return {"result": log_path.read_text().splitlines()[-1]}

    def time_training(self, task: str, variant: str) -> Row:
        script, flags, baseline = TIMED_TASKS[task]
        directory = self.output / f"speed_{task}_{variant.replace(', ', '_').replace(' ', '_')}"
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        if variant == "baseline":
            # Its workers deliver batches in bursts, so the window is a multiple of their number.
            window = TimingWindow(1, 2, 1) if self.is_smoke else TimingWindow(32, 96, 16)
            arguments = [
                task,
                self.data,
                directory,
                100 * window.last_step,
                window.log_every,
                0 if self.is_smoke else 16,
            ]
            arguments += [f"--batch-size={self.batch_size}", *["--tiny"] * self.is_smoke]
            process = self.start_process(baseline, arguments, directory)
        else:
            window = TimingWindow(1, 3, 1) if self.is_smoke else TimingWindow(40, 200, 20)
            variant_flags, core_count = VARIANTS[variant]
            flags = [*flags, *self.get_data_flags(task), *variant_flags, f"--train.batch_size={self.batch_size}"]
            flags += [f"--train.steps={100 * window.last_step}", f"--train.log_every={window.log_every}"]
            flags += [f"--output={directory}", *[f"--encoder.timm_options={SMOKE_OPTIONS}"] * self.is_smoke]
            process = self.start_process(f"rgbd_ssl.{script}", flags, directory, core_count)
        assert process.pid
        result = measure_process(process.pid, lambda: not process.is_alive(), directory, window, self.batch_size)
        process.join()
        if result is None:
            raise StageFailed(f"{directory}.log")
        return {"frames/s": result.frames_per_second, "GPU busy, %": result.gpu_utilisation}

    def train_model(self, stage: str, script: str, task: str, flags: Sequence[str]) -> dict[str, Any]:
        directory = self.output / stage
        length = "--train.minutes=0.02" if self.is_smoke else f"--train.minutes={TRAINING_MINUTES[stage]}"
        process = self.start_process(
            f"rgbd_ssl.{script}", [*self.get_data_flags(task), *flags, length, f"--output={directory}"], directory
        )
        process.join()
        if process.exitcode:
            raise StageFailed(f"{directory}.log")
        return read_json(directory / "results.json")

    def pretrain_encoder(self) -> Row:
        flags = []
        if self.is_smoke:
            encoder = create_encoder(pretrained=False, timm_options=dict(SMOKE_OPTIONS))
            flags = [
                f"--encoder.name={encoder.save_pretrained(self.output / 'start')}",
                "--views.size=28",
                "--anchor.side=56",
            ]
        return {"result": self.train_model("pretraining", "recipes.barlow", "barlow", flags)["verdict"]["outcome"]}

    def fine_tune(self, task: str) -> Row:
        flags = [f"--encoder.name={self.output / 'pretraining'}"]
        if task == "segmentation" and not self.is_smoke:
            flags.append("--eval.split=test")
        scores = self.train_model(task, TIMED_TASKS[task][0], task, flags)["scores"]
        metric = "mIoU" if task == "segmentation" else "AP3D"
        return {
            "result": f"{metric}: " + ", ".join(f"{inputs} {row[metric] or 0:.1f}" for inputs, row in scores.items())
        }

    def iter_stages(self) -> Iterator[tuple[str, Callable[[], Row]]]:
        yield "GPU tests", self.run_tests
        for task in TIMED_TASKS:
            for variant in ("baseline", *VARIANTS):
                if "cores" not in variant or task == "barlow":
                    yield f"{task}, {variant}", partial(self.time_training, task, variant)
        yield "pretraining", self.pretrain_encoder
        for task in ("segmentation", "detection"):
            yield task, partial(self.fine_tune, task)


def run_stages(benchmark: Benchmark) -> bool:
    """Returns whether all have passed."""
    path = benchmark.output / "gpu.json"
    device = torch.cuda.get_device_name() if HAS_GPU else "CPU"
    saved: dict[str, Any] = read_json(path) if path.exists() else {"format_version": 1, "device": device, "stages": {}}
    require(
        saved["device"] == device,
        f"{path} is from a {saved['device']}, and this is a {device}. Choose another --output.",
    )
    rows: dict[str, Row] = saved["stages"]
    for name, run_stage in benchmark.iter_stages():
        if name in rows and "failed" not in rows[name]:
            continue
        start_time = time.perf_counter()
        try:
            row = run_stage()
        except StageFailed as error:
            row = {"failed": f"see {Path(str(error)).name}"}
        baseline_speed = rows.get(f"{name.partition(',')[0]}, baseline", {}).get("frames/s")
        if "frames/s" in row and baseline_speed and not benchmark.is_smoke:  # The tiny models differ.
            row["× baseline"] = row["frames/s"] / baseline_speed
        rows[name] = row | {"seconds": round(time.perf_counter() - start_time)}
        print(f"{name}: {rows[name]}", flush=True)
        write_json(path, saved)
        write_text(
            benchmark.output / "gpu.md",
            "\n".join([f"# {device}, torch {torch.__version__}\n", *format_markdown_table(rows), ""]),
        )
    return not any("failed" in row for row in rows.values())


@exit_on_user_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("data", type=Path, nargs="?", metavar="NYUV2")
    mode.add_argument("--smoke", action="store_true", help="rehearse on the CPU, without compiling")
    mode.add_argument("--download", action="store_true", help="only put the weights into the Hugging Face cache")
    parser.add_argument("--output", type=Path, help="by default checkpoints/gpu, or checkpoints/gpu-smoke")
    options = parser.parse_args()
    if options.download:
        for name in (DEFAULT_BACKBONE, PLANS["gpu", "pretraining"].teacher):
            create_encoder(name)
        return
    require(options.smoke or HAS_GPU, "torch finds no GPU. --smoke rehearses on the CPU.")
    output = (options.output or Path("checkpoints", "gpu-smoke" if options.smoke else "gpu")).resolve()
    output.mkdir(parents=True, exist_ok=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if options.smoke:
        os.environ.update(TORCH_COMPILE_DISABLE="1", ACCELERATE_USE_CPU="true", CUDA_VISIBLE_DEVICES="")
        cli.main(["scenes", str(output / "scenes"), "--count=16", "--size", "48", "64"])
    if not run_stages(Benchmark((options.data or output / "scenes").resolve(), output, options.smoke)):
        sys.exit(f"A stage failed; see {output / 'gpu.md'}.")


if __name__ == "__main__":
    main()
