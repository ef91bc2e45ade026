"""End-to-end speed and memory of the paper's presets, against the same training built from lightly.

    python benchmarks/pretraining.py NYUV2_DIRECTORY [--methods barlow dino] [--ours=--train.compile=true]

Each runs as a subprocess and is timed externally, between two of their logged steps.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from throughput import HAS_GPU, Measurement, TimingWindow, measure_process

BENCHMARKS_DIRECTORY = Path(__file__).parent
BATCH_SIZE = 32


def measure_training(command: list[str], output_directory: Path, window: TimingWindow) -> Measurement:
    with tempfile.TemporaryFile("w+") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        result = measure_process(process.pid, lambda: process.poll() is not None, output_directory, window, BATCH_SIZE)
        output.seek(0)
        return result or sys.exit(f"{' '.join(command)} failed:\n{output.read()[-3000:]}")


def measure_baseline(method: str, data_path: Path, output_directory: Path) -> Measurement:
    # 16 workers deliver batches in bursts of 16, so the window is a multiple of 16 steps.
    window = TimingWindow(48, 144, 16) if HAS_GPU else TimingWindow(1, 4, 1)
    worker_count = 16 if HAS_GPU else 0
    command = [sys.executable, BENCHMARKS_DIRECTORY / "lightly_baseline.py", method, data_path, output_directory]
    arguments = [2 * window.last_step, window.log_every, worker_count]
    return measure_training(list(map(str, [*command, *arguments])), output_directory, window)


def measure_recipe(method: str, data_path: Path, output_directory: Path, extra_flags: list[str]) -> Measurement:
    window = TimingWindow(100, 500, 10) if HAS_GPU else TimingWindow(1, 4, 1)
    command = [
        sys.executable,
        str(BENCHMARKS_DIRECTORY.parent / "recipes" / f"{method}.py"),
        f"--config={method}_paper",
        f"--data.path={data_path}",
        "--data.split=train",
        f"--output={output_directory}",
        "--encoder.pretrained=false",
        f"--train.log_every={window.log_every}",
        *extra_flags,
    ]
    return measure_training(command, output_directory, window)


def measure_matmul_gflops() -> float:
    size = 8192 if HAS_GPU else 2048
    dtype = torch.bfloat16 if HAS_GPU else torch.float32
    matrix = torch.randn(size, size, dtype=dtype, device="cuda" if HAS_GPU else "cpu")
    durations = []
    for _ in range(8):
        start_time = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="NYUv2 as rgb/, depth/ and train.txt")
    parser.add_argument("--methods", nargs="+", default=["barlow", "dino"], choices=["barlow", "dino"])
    parser.add_argument("--ours", dest="recipe_flags", action="append", default=[], help="an extra flag for the recipe")
    options = parser.parse_args()
    device = torch.cuda.get_device_name() if HAS_GPU else f"{torch.get_num_threads()} CPU threads"
    print(f"{device}: matrix products at {measure_matmul_gflops():.0f} GFLOP/s")
    for method in options.methods:
        with tempfile.TemporaryDirectory() as baseline_directory, tempfile.TemporaryDirectory() as recipe_directory:
            baseline = measure_baseline(method, options.data, Path(baseline_directory))
            recipe = measure_recipe(method, options.data, Path(recipe_directory), options.recipe_flags)
        for name, result in (("lightly", baseline), ("rgbd-ssl", recipe)):
            line = f"{method}, {name}: {result.frames_per_second:.2f} frames/s, {result.peak_gb:.1f} GB of RAM"
            if result.gpu_utilisation is not None:
                line += f", {result.gpu_utilisation:.0f}% GPU utilisation"
            print(line)
        speedup = recipe.frames_per_second / baseline.frames_per_second
        memory_ratio = recipe.peak_gb / baseline.peak_gb
        print(f"{method}: {speedup:.2f}× the speed in {memory_ratio:.0%} of the RAM", flush=True)


if __name__ == "__main__":
    main()
