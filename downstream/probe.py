"""Linear probing: score a frozen encoder with a linear segmentation head, on colour, depth and both.

python downstream/probe.py --encoder.name checkpoints/barlow/encoder --data.path DIRECTORY
"""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.console import logger
from rgbd_ssl.data.identity import read_digests
from rgbd_ssl.encoders import EncoderSettings, create_encoder
from rgbd_ssl.encoders.provenance import check_depth_provenance
from rgbd_ssl.errors import InputError, exit_on_user_error
from rgbd_ssl.evaluation.linear_probe import ProbeSettings, run_linear_probe
from rgbd_ssl.files import write_json
from rgbd_ssl.finetuning.data import open_splits
from rgbd_ssl.outputs import check_probe_output
from rgbd_ssl.scenes.dataset import generate_demo_scenes
from rgbd_ssl.training import DataSettings, TrainSettings
from rgbd_ssl.training.accelerator import create_accelerator
from rgbd_ssl.training.validation import ValidationSettings, count_held_out_frames, partition_frames, resolve_held_out

RESULTS_FILE = "probe.json"
RESULTS_VERSION = 1


@dataclass(frozen=True)
class ProbeDataSettings:
    """The labelled dataset."""

    path: str | None = None
    """A labelled dataset. By default, generated scenes."""
    split: str | None = None
    """The split on which the head is fitted. By default train, or else every frame outside val and test."""
    depth_unit: str | float | None = None
    """The unit of the depth files: mm, cm, m, sun, relative, or stored units per metre."""


@dataclass(frozen=True)
class Settings:
    """Score a frozen encoder with a linear segmentation head."""

    output: str | None = None
    """The directory in which to write probe.json."""
    seed: int = 0
    """Random seed for weights that are not pretrained. The probe itself is deterministic."""
    data: ProbeDataSettings = field(default_factory=ProbeDataSettings)
    eval: ValidationSettings = field(default_factory=ValidationSettings)
    encoder: EncoderSettings = field(default_factory=EncoderSettings)
    probe: ProbeSettings = field(default_factory=ProbeSettings)


@exit_on_user_error()
def main() -> None:
    settings = parse_settings(Settings)
    if settings.output:
        check_probe_output(Path(settings.output, RESULTS_FILE))
    device = create_accelerator(TrainSettings()).device
    splits = open_splits(DataSettings(**vars(settings.data)), settings.eval, generate_demo_scenes)
    torch.manual_seed(settings.seed)
    encoder = create_encoder(**vars(settings.encoder)).to(device)
    check_depth_provenance(encoder.config, splits.train.info, "--data.depth_unit")
    held_out_count = count_held_out_frames(len(splits.train), resolve_held_out(settings.eval, splits.val is not None))
    partition = partition_frames(
        splits.train,
        read_digests(splits.train),
        splits.val,
        held_out_count,
        encoder.trained_frames,
        settings.eval.include_pretrained,
    )
    if partition.scored is None:
        raise InputError(
            f"{splits.train.info.source} leaves the probe no frames to score. Set eval.split or eval.path."
        )
    check_depth_provenance(encoder.config, partition.scored.info, "--eval.depth_unit")
    result = run_linear_probe(encoder, splits.train[partition.train_indices], partition.scored, settings.probe)
    for name, score in result.scores.items():
        logger.info(f"{name:16} {score:5.1f} mIoU")
    logger.info(f"Scored on {result.frame_count} {partition.description}; guessing scores {result.chance:.1f}.")
    if settings.output:
        results = {"mIoU": result.scores, "frame_count": result.frame_count, "chance": result.chance}
        write_json(Path(settings.output, RESULTS_FILE), {"format_version": RESULTS_VERSION} | results)


if __name__ == "__main__":
    main()
