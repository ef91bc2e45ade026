"""Peak memory and time of a training step with gradient checkpointing or accumulation, against the plain step.

python benchmarks/checkpointing.py [--encoder TIMM_NAME] [--batch-size 8] [--side 224]

Memory is the peak of the tensors that a step allocates on the training device: activations and gradients. It excludes
the weights and the optimiser's state, which neither setting changes.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.profiler import profile

from rgbd_ssl.augment import Batch
from rgbd_ssl.encoders import Encoder, create_encoder
from rgbd_ssl.encoders.config import DEFAULT_BACKBONE
from rgbd_ssl.serialisation.markdown import format_markdown_table
from rgbd_ssl.training import OptimiserSettings, Task
from rgbd_ssl.training.step import TrainStep
from rgbd_ssl.training.task import Metrics

VARIANTS = {
    "plain": (False, 1),
    "gradient checkpointing": (True, 1),
    "4 accumulation steps": (False, 4),
    "both": (True, 4),
}
CPU_DEVICE_TYPE = 0
"""In the profiler's trace."""


class FeatureNorm(Task):
    """A loss without a head, so that only the encoder is measured."""

    accumulable = True

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        return self.encoder.forward_features(batch["rgb"], batch["depth"]).square().mean(), {}


def measure_peak_bytes(train_step: TrainStep, batch: Batch, on_cpu: bool) -> int:
    train_step.optimiser.zero_grad()
    with profile(profile_memory=True) as profiler:
        train_step(batch)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = [event for event in json.loads(path.read_text())["traceEvents"] if event.get("name") == "[memory]"]
    events = [event for event in events if (event["args"]["Device Type"] == CPU_DEVICE_TYPE) == on_cpu]
    events.sort(key=lambda event: event["ts"])
    return max(itertools.accumulate(event["args"]["Bytes"] for event in events))


def measure_seconds(train_step: TrainStep, batch: Batch, on_cpu: bool) -> float:
    """On a CPU the process's time, which other load does not change."""
    clock = time.process_time if on_cpu else time.perf_counter
    start = clock()
    train_step(batch)
    train_step.collect_metrics()  # Waits for the device.
    return clock() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default=DEFAULT_BACKBONE)
    parser.add_argument("--batch-size", type=int, default=8, help="a multiple of 4")
    parser.add_argument("--side", type=int, default=224)
    options = parser.parse_args()
    accelerator = Accelerator()
    on_cpu = accelerator.device.type == "cpu"
    encoder = create_encoder(options.encoder, pretrained=False)
    has_batch_norm = any(isinstance(module, torch.nn.BatchNorm2d) for module in encoder.modules())
    size = (options.side, options.side)
    batch = {
        "rgb": torch.rand(options.batch_size, 3, *size, device=accelerator.device),
        "depth": 1 + torch.rand(options.batch_size, 1, *size, device=accelerator.device),
    }
    measurements = {}
    for name, (is_checkpointed, micro_batch_count) in VARIANTS.items():
        if has_batch_norm and micro_batch_count > 1:
            continue
        encoder.set_grad_checkpointing(is_checkpointed)
        micro_batch_size = options.batch_size // micro_batch_count
        task = FeatureNorm(encoder).train()
        settings = OptimiserSettings(lr=1e-4)
        train_step = TrainStep(task, dict, accelerator, settings, False, micro_batch_count, micro_batch_size)
        train_step(batch)  # Allocates the optimiser's state.
        measurements[name] = (measure_peak_bytes(train_step, batch, on_cpu), measure_seconds(train_step, batch, on_cpu))
    plain_bytes, plain_seconds = measurements["plain"]
    rows = {
        name: {
            "peak MB": round(peak_bytes / 1e6),
            "memory, × plain": peak_bytes / plain_bytes,
            "time, × plain": seconds / plain_seconds,
        }
        for name, (peak_bytes, seconds) in measurements.items()
    }
    print("\n".join(format_markdown_table(rows)))


if __name__ == "__main__":
    main()
