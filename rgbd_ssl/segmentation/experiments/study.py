"""The study of Benschop (2024): generates the scene sets, trains every model, and runs the robustness sweeps."""

import itertools
import timeit
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from rgbd_ssl.config.fields import RESUMABLE
from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.console import format_table, logger
from rgbd_ssl.data import FrameDataset
from rgbd_ssl.devices.selection import get_default_device
from rgbd_ssl.devices.threads import configure_threads
from rgbd_ssl.encoders.config import DEFAULT_BACKBONE
from rgbd_ssl.errors import require, suggest_choice
from rgbd_ssl.files import write_text
from rgbd_ssl.finetuning.results import RESULTS_FILE
from rgbd_ssl.scenes.export import export_sets
from rgbd_ssl.scenes.sets import BASE_SET, TRAINING_SETS
from rgbd_ssl.segmentation.experiments.findings import tabulate_findings, tabulate_overview
from rgbd_ssl.segmentation.robustness import Candidate, SweepSettings, as_candidate, measure_robustness
from rgbd_ssl.segmentation.robustness.run import REPORT_FILE, open_test_frames
from rgbd_ssl.segmentation.run import train_segmenter
from rgbd_ssl.segmentation.segmenter import load_segmenter
from rgbd_ssl.segmentation.settings import SegmentationSettings
from rgbd_ssl.serialisation.markdown import format_markdown_table
from rgbd_ssl.training import run_directory
from rgbd_ssl.training.state import STATE_FILE

TABLES_FILE = "study.md"
SCENES_DIRECTORY = "scenes"
TIMED_FRAME_COUNT = 8
CROP_FRACTION = 2 / 3
ENCODER_FLAGS = ("--encoder.", "--optimiser.depth_lr", "--optimiser.layer_decay")
"""Prefixes of the flags that do not apply to the comparison models."""
THESIS_RECIPE = (
    "--config=seg_plain",
    "--views.colour.jitter=0",
    "--views.colour.grey=0",
    "--segmenter.depth_range=[2.5,5.5]",
    "--optimiser.schedule=poly",
)


@dataclass(frozen=True)
class StudySettings:
    """Rerun the study of "Unreached Potentials of RGB-D Segmentation". The defaults are its small form."""

    output: str | None = field(default=None, metadata=RESUMABLE)
    """The output directory. By default checkpoints/study, with a numeric suffix if that holds another study."""
    seed: int = 0
    """Seeds the scenes. Repeat i of each model trains with seed + i."""
    repeats: int = field(default=2, metadata=RESUMABLE)
    """Training runs per model and training set."""
    side: int = 128
    """The height and width of the scenes, in pixels."""
    frames: int = 200
    """Training frames per scene set."""
    test_frames: int = field(default=24, metadata=RESUMABLE)
    """Test frames per scene set, capped at a quarter of frames."""
    epochs: float = 12
    """Epochs per training run."""
    batch_size: int = 8
    """Frames per training step."""
    training_sets: list[str] = field(default_factory=lambda: [BASE_SET])
    """The scene sets on which every model is trained. They must include midway."""
    extremes: bool = field(default=True, metadata=RESUMABLE)
    """Test only each sweep's outermost levels."""
    encoder: str = DEFAULT_BACKBONE
    """The pretrained encoder of the "ours" models: a timm name, an exported directory or a Hub id."""
    mit: Literal["b0", "b1", "b2"] = "b0"
    """The MiT backbone size of SegFormer, CMX and TokenFusion."""
    mit_weights: str | None = None
    """A SegFormer checkpoint (Hub id or directory) for the MiT models. By default they are randomly initialised."""
    dformer: Literal["tiny", "small", "base", "large"] = "tiny"
    """The size of DFormer, which is always randomly initialised."""
    models: list[str] = field(default_factory=list, metadata=RESUMABLE)
    """The names of the models to train. By default all."""
    flags: list[str] = field(default_factory=list)
    """Further flags of segmentation.py, as --name=value, for every run that they apply to."""

    def __post_init__(self) -> None:
        for name in ("repeats", "frames", "test_frames"):
            require(getattr(self, name) > 0, f"{name} must be above 0, got {getattr(self, name)}.")
        require(64 <= self.side <= 2048, f"side must be between 64 and 2048, got {self.side}.")
        require(self.seed >= 0, f"seed must be 0 or more, got {self.seed}.")
        require(BASE_SET in self.training_sets, f"training_sets must include {BASE_SET}, got {self.training_sets}.")
        for name in self.training_sets:
            hint = suggest_choice(name, TRAINING_SETS) or f" Choose from: {', '.join(TRAINING_SETS)}."
            require(name in TRAINING_SETS, f"training_sets holds {name!r}, which is no training set.{hint}")


class Entry(NamedTuple):
    """One model of the study."""

    name: str
    flags: tuple[str, ...]
    """For segmentation.py."""
    first_stage: str | None = None
    """The name of the entry that is this two-stage model's first stage."""


def list_entries(settings: StudySettings) -> list[Entry]:
    """The models that `settings.models` selects, with their first stages, in training order."""
    mit_flags = [f"--start.mit={settings.mit_weights}"] if settings.mit_weights else []
    dformer_flags = (*THESIS_RECIPE, f"--segmenter.model=dformer_{settings.dformer}")
    entries = [
        *_iter_modality_variants("ours", f"--encoder.name={settings.encoder}"),
        *_iter_modality_variants("ours-scratch", "--encoder.pretrained=false"),
        *(
            Entry(family, (*THESIS_RECIPE, f"--segmenter.model={family}_{settings.mit}", *mit_flags))
            for family in ("segformer", "cmx", "tokenfusion")
        ),
        *_iter_modality_variants("dformer", *dformer_flags),
        Entry("two-stage", (*dformer_flags, "--inputs=colour"), first_stage="dformer-depth"),
    ]
    names = [entry.name for entry in entries]
    for name in settings.models:
        require(name in names, f"models holds the unknown name {name!r}. Choose from: {', '.join(names)}.")
    selected_names = set(settings.models or names)
    selected_names |= {entry.first_stage for entry in entries if entry.name in selected_names and entry.first_stage}
    return [entry for entry in entries if entry.name in selected_names]


def _iter_modality_variants(name: str, *flags: str) -> Iterator[Entry]:
    yield Entry(name, flags)
    for modality in ("colour", "depth"):
        yield Entry(f"{name}-{modality}", (*flags, f"--inputs={modality}"))


def run_study(name: str, settings: StudySettings) -> Path:
    """Run or resume the study. Returns the path of the report."""
    configure_threads()
    runs = list(itertools.product(settings.training_sets, range(settings.repeats), list_entries(settings)))
    directory = run_directory.select_run_directory(settings, name)
    scenes_directory = directory / SCENES_DIRECTORY
    report_directory = directory / "robustness"
    with run_directory.lock_run_directory(directory, settings):
        logger.info(f"Writing the scene sets into {scenes_directory}.")
        size = (settings.side, settings.side)
        export_sets(scenes_directory, settings.frames, size, settings.seed, settings.training_sets)
        candidates = []
        for index, (trained_on, repeat, entry) in enumerate(runs):
            logger.info(f"\nRun {index + 1} of {len(runs)}: {entry.name} on {trained_on}.")
            entry_directory = _train_entry(entry, trained_on, repeat, settings, directory)
            segmenter = load_segmenter(entry_directory).to(get_default_device())
            candidates.append(as_candidate(entry.name, segmenter, trained_on=trained_on))

        frames, scene_sets = open_test_frames(str(scenes_directory), None, None)
        candidates_by_name = {candidate.name: candidate for candidate in candidates}
        costs = {candidate.name: _measure_cost(candidate, frames) for candidate in candidates_by_name.values()}

        def tabulate_study(summary: dict[str, Any]) -> dict[str, Any]:
            return {"The study": tabulate_overview(summary, costs), "The thesis's findings": tabulate_findings(summary)}

        sweep_settings = SweepSettings(settings.test_frames, extremes=settings.extremes)
        summary = measure_robustness(candidates, frames, report_directory, sweep_settings, scene_sets, tabulate_study)
        tables = summary["tables"]
        lines = []
        for title, rows in tables.items():
            lines += [f"## {title}\n", *format_markdown_table(rows), ""]
        write_text(directory / TABLES_FILE, "\n".join(lines))
    logger.info("".join(f"\n{title}\n\n{format_table(rows)}\n" for title, rows in tables.items()))
    logger.info(f"Report: {report_directory / REPORT_FILE}")
    return report_directory / REPORT_FILE


def _train_entry(entry: Entry, trained_on: str, repeat: int, settings: StudySettings, study_directory: Path) -> Path:
    """Train or resume one run, unless it has finished. Returns its directory."""

    def get_run_directory(name: str) -> Path:
        return study_directory / "runs" / trained_on / f"{name}-{repeat}"

    output_directory = get_run_directory(entry.name)
    if not (output_directory / RESULTS_FILE).is_file():
        # An interrupted run resumes with its saved settings, even if the defaults have changed since.
        config_path = output_directory / run_directory.CONFIG_FILE
        flags = [f"--config={config_path}"] if config_path.is_file() else []
        crop_side = round(CROP_FRACTION * settings.side)
        flags += [
            *entry.flags,
            f"--data.path={study_directory / SCENES_DIRECTORY / trained_on}",
            f"--output={output_directory}",
            f"--seed={settings.seed + repeat}",
            f"--segmenter.side={settings.side}",
            "--views.zoom=[0.7,1.3]",
            f"--views.size={[crop_side, crop_side]}",
            f"--train.epochs={settings.epochs}",
            f"--train.batch_size={settings.batch_size}",
        ]
        if entry.first_stage:
            flags.append(f"--start.first_stage={get_run_directory(entry.first_stage)}")
        is_comparison_model = any(flag.startswith("--segmenter.model") for flag in entry.flags)
        flags += [flag for flag in settings.flags if not (is_comparison_model and flag.startswith(ENCODER_FLAGS))]
        train_segmenter(entry.name, parse_settings(SegmentationSettings, flags))
    # The training checkpoint is three times the model's size, and a finished run never resumes.
    (output_directory / STATE_FILE).unlink(missing_ok=True)
    return output_directory


def _measure_cost(candidate: Candidate, frames: FrameDataset) -> dict[str, float]:
    """The table columns for the parameter count and the inference throughput."""
    assert isinstance(candidate.model, torch.nn.Module)
    batch = list(frames.subsample_frames(TIMED_FRAME_COUNT))
    seconds = min(timeit.repeat(lambda: candidate.compute_logits(batch, None).cpu(), number=1, repeat=4))
    parameter_count = sum(parameter.numel() for parameter in candidate.model.parameters())
    return {"parameters, M": parameter_count / 1e6, "frames/s": round(len(batch) / seconds)}
