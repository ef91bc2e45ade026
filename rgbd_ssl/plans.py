"""The defaults that depend on the device: one table for CPUs and one for GPUs."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from rgbd_ssl.devices.hardware import Hardware, detect_hardware
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.training.settings import RunSettings, TrainSettings

Job = Literal["pretraining", "segmentation", "detection"]

DINOV2_BASE = "vit_base_patch14_dinov2.lvd142m"
DINOV2_LARGE = "vit_large_patch14_dinov2.lvd142m"
ACTIVATION_BYTES = 48
"""Saved for the backward pass in 16 bits, per channel of a block's feature map."""
PARAMETER_BYTES = 24
"""A weight, its gradient, two moments, and a teacher's or an EMA's copy."""
STEP_MEMORY_FRACTION = 0.45
"""Of the free memory. The rest is for cached frames and teacher features."""
MAX_LR_SCALE = 4.0
MIN_STEPS_PER_EPOCH = 2


@dataclass(frozen=True)
class Plan:
    batch_size: int
    """On a CPU over all processes, and on a GPU for each."""
    side: int
    """In pixels: a ViT/14's view in pretraining, and otherwise the input's short side."""
    sample_count: int
    """The run's length in frames, for the CPU's batch size."""
    max_epochs: int
    teacher: str
    teacher_side: int


PLANS: dict[tuple[str, Job], Plan] = {
    ("cpu", "pretraining"): Plan(8, 154, 3_200, 20, DINOV2_BASE, 308),
    ("cpu", "segmentation"): Plan(8, 315, 16_000, 100, DINOV2_BASE, 308),
    ("cpu", "detection"): Plan(4, 224, 8_000, 200, DINOV2_BASE, 308),
    ("gpu", "pretraining"): Plan(128, 224, 400_000, 200, DINOV2_LARGE, 448),
    ("gpu", "segmentation"): Plan(32, 476, 128_000, 400, DINOV2_LARGE, 448),
    ("gpu", "detection"): Plan(16, 336, 64_000, 400, DINOV2_LARGE, 448),
}


def select_plan(job: Job, settings: RunSettings) -> tuple[Plan, Hardware]:
    """Generated scenes are a demonstration, so by default they take the CPU's plan on any device."""
    hardware = detect_hardware()
    hardware = hardware._replace(kind=settings.train.plan or (hardware.kind if settings.data.path else "cpu"))
    return PLANS[hardware.kind, job], hardware


def resolve_batch_size(
    train: TrainSettings,
    job: Job,
    hardware: Hardware,
    encoder: Encoder | None,
    pixel_count: int,
    frame_count: int | None,
) -> tuple[TrainSettings, float]:
    """Fill an unset batch size, for `pixel_count` trained pixels per frame. Also returns the learning rate's factor.

    That is the square root of the growth over the CPU's batch size, and 1 for a batch size that the user chose.
    """
    if train.batch_size:
        return train, 1.0
    cpu_batch_size = PLANS["cpu", job].batch_size
    divisor = hardware.process_count * (train.accumulation_steps or 1)
    batch_size = cpu_batch_size
    if hardware.kind == "gpu":
        limits = [
            PLANS["gpu", job].batch_size,
            (frame_count or math.inf) / (MIN_STEPS_PER_EPOCH * hardware.process_count),
        ]
        if encoder:
            limits.append(
                _count_fitting_frames(encoder, pixel_count, hardware.free_bytes) * (train.accumulation_steps or 1)
            )
        # A power of two, so that a small change in the free memory does not make a resumed run a different one.
        batch_size = 2 ** int(math.log2(max(2, min(limits)))) * hardware.process_count
    batch_size = math.ceil(batch_size / divisor) * divisor
    lr_scale = min(MAX_LR_SCALE, math.sqrt(batch_size / cpu_batch_size)) if hardware.kind == "gpu" else 1.0
    return replace(train, batch_size=batch_size), lr_scale


def _count_fitting_frames(encoder: Encoder, pixel_count: int, free_bytes: int) -> float:
    backbone = encoder.backbone
    channels_per_pixel = max(level["num_chs"] / level["reduction"] ** 2 for level in backbone.levels)
    pass_count = 1 if encoder.config.fusion == "early" else 2
    frame_bytes = ACTIVATION_BYTES * pass_count * len(backbone.get_blocks()) * channels_per_pixel * pixel_count
    parameter_bytes = PARAMETER_BYTES * sum(parameter.numel() for parameter in encoder.parameters())
    return (STEP_MEMORY_FRACTION * free_bytes - parameter_bytes) / frame_bytes


def resolve_run_length(train: TrainSettings, sample_count: float) -> TrainSettings:
    """Without steps, epochs or minutes, train on `sample_count` frames."""
    if train.steps or train.epochs or train.minutes:
        return train
    return replace(train, steps=math.ceil(sample_count / train.batch_size))


def select_teacher(plan: Plan, encoder: Encoder | None) -> str | None:
    """The plan's teacher if `encoder` derives from a narrower DINOv2, and otherwise None."""
    teacher_width = {DINOV2_BASE: 768, DINOV2_LARGE: 1024}[plan.teacher]
    is_dinov2 = encoder and "dinov2" in (encoder.config.base_model or "")
    return plan.teacher if encoder and is_dinov2 and encoder.num_features < teacher_width else None
