"""CPU time of a short fine-tuning run with each training option, in Python and as a command, against the plain run.

python benchmarks/training_options.py [--steps 10]

The encoder is a ViT-T/16 with random weights, and the frames are generated. Trackers write to a temporary directory.
"""

import argparse
import importlib
import io
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from rgbd_ssl import cli, create_encoder
from rgbd_ssl.serialisation.markdown import format_markdown_table

SCRIPT = "rgbd_ssl.downstream.segmentation"
RUN_FLAGS = ("--train.batch_size=4", "--train.precision=no", "--segmenter.side=96", "--optimiser.lr=1e-4")
TRACKER_ENVIRONMENT = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_CONSOLE": "off",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def run_in_process(flags: list[str]) -> None:
    output = io.StringIO()
    with mock.patch.object(sys, "argv", ["segmentation", *flags]), redirect_stdout(output), redirect_stderr(output):
        importlib.import_module(SCRIPT).main()


def run_command(flags: list[str]) -> None:
    subprocess.run([sys.executable, "-m", SCRIPT, *flags], check=True, capture_output=True)


def measure_seconds(run: Callable[[list[str]], None], flags: list[str]) -> float:
    """User and system time, with that of child processes."""
    start_s = sum(os.times()[:4])
    run(flags)
    return sum(os.times()[:4]) - start_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        os.environ.update(TRACKER_ENVIRONMENT, MLFLOW_TRACKING_URI=(root / "mlruns").as_uri())
        os.environ.update({f"WANDB_{name}_DIR": str(root / name) for name in ("CONFIG", "CACHE", "DATA")})
        with redirect_stdout(io.StringIO()):
            cli.main(["scenes", str(root / "scenes"), "--count=24", "--size", "96", "128"])
        create_encoder("vit_tiny_patch16_224", pretrained=False).save_pretrained(root / "encoder")
        common_flags = [
            f"--data.path={root}/scenes",
            f"--data.cache_dir={root}/cache",
            f"--train.steps={options.steps}",
        ]
        encoder_flag = f"--encoder.name={root}/encoder"
        run_in_process([*common_flags, *RUN_FLAGS, encoder_flag, f"--output={root}/start"])  # Also the warm-up.
        variants = {
            "plain": [encoder_flag],
            "wandb": [encoder_flag, "--train.tracker=wandb"],
            "mlflow": [encoder_flag, "--train.tracker=mlflow"],
            "2 accumulation steps": [encoder_flag, "--train.accumulation_steps=2"],
            "gradient checkpointing": [encoder_flag, "--train.gradient_checkpointing=true"],
            "eval.every 2": [encoder_flag, "--eval.every=2"],
            "frozen encoder": [encoder_flag, "--freeze_encoder=true", "--optimiser.lr=0"],
            "start.model": [f"--start.model={root}/start"],
        }
        rows: dict[str, dict[str, float]] = {name: {} for name in variants}
        for interface, run in (("Python", run_in_process), ("command", run_command)):
            for index, (name, flags) in enumerate(variants.items()):
                seconds = measure_seconds(
                    run, [*common_flags, *RUN_FLAGS, *flags, f"--output={root}/{interface}{index}"]
                )
                rows[name][f"{interface}, s"] = seconds
                rows[name][f"{interface}, × plain"] = seconds / rows["plain"][f"{interface}, s"]
    print("\n".join(format_markdown_table(rows)))


if __name__ == "__main__":
    main()
