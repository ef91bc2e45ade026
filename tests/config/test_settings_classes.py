"""Invariants of every script's settings dataclasses."""

import copy
import importlib
from dataclasses import FrozenInstanceError, fields, is_dataclass, replace

import pytest
from helpers import create_tiny_encoder
from rgbd_ssl.recipes import barlow

from rgbd_ssl import pretraining
from rgbd_ssl.config.fields import list_settings
from rgbd_ssl.config.spelling import normalise_name
from rgbd_ssl.detection import settings as detection_settings
from rgbd_ssl.finetuning.data import Splits
from rgbd_ssl.scenes import SceneFrames
from rgbd_ssl.segmentation import settings as segmentation_settings
from rgbd_ssl.segmentation.experiments.study import StudySettings
from rgbd_ssl.segmentation.robustness import SweepSettings

SCRIPTS = [f"recipes.{name}" for name in ("barlow", "dino", "distill", "mae")]
SCRIPTS += [f"downstream.{name}" for name in ("segmentation", "cube_rcnn", "search", "probe")]
SCRIPT_SETTINGS = [importlib.import_module(f"rgbd_ssl.{script}").Settings() for script in SCRIPTS] + [StudySettings()]
RESUMABLE_NAMES = {"train.shard", "data.on_device",
    "output", "data.cache", "data.cache_dir", "data.max_unreadable", "train.workers", "train.threads",
    "train.log_every", "train.save_every", "train.save_minutes", "train.compile", "train.cuda_graph",
    "anchor.memory_gb", "eval.scales", "eval.flip", "eval.sliding", "eval.include_pretrained", "eval.every",
    "train.accumulation_steps", "train.gradient_checkpointing", "train.tracker", "interpolation",
    "search.trials", "models", "repeats", "test_frames", "extremes",
}  # fmt: skip


def iter_sections(settings):
    yield settings
    for value in vars(settings).values():
        if is_dataclass(value):
            yield from iter_sections(value)


def get_module_name(settings):
    return type(settings).__module__


@pytest.mark.parametrize("settings", [*SCRIPT_SETTINGS, SweepSettings()], ids=get_module_name)
def test_settings_are_frozen(settings):
    for section in iter_sections(settings):
        for field in fields(section):
            with pytest.raises(FrozenInstanceError):
                setattr(section, field.name, None)


@pytest.mark.parametrize("settings", SCRIPT_SETTINGS, ids=get_module_name)
def test_setting_names_are_normalised(settings):
    """Flags and file keys are normalised before lookup, so any other name would be unreachable."""
    assert [name for name in list_settings(settings) if name != normalise_name(name)] == []


def test_only_operational_settings_are_resumable():
    resumable_names = set()
    for settings in SCRIPT_SETTINGS:
        if get_module_name(settings).endswith("probe"):  # It has no run to resume.
            continue
        leaves = list_settings(settings)
        actual = {name for name, setting in leaves.items() if setting.field.metadata.get("resumable")}
        assert actual == RESUMABLE_NAMES & leaves.keys()
        resumable_names |= actual
    assert resumable_names == RESUMABLE_NAMES


def create_splits(settings):
    frames = SceneFrames(2, (48, 64))
    return Splits(replace(settings.data, split="train"), frames, None, list(frames))


def resolve_pretraining(settings):
    method = barlow.BarlowTwins(create_tiny_encoder(), settings.barlow)
    return pretraining.resolve_settings(settings, replace(settings.data, split="train"), method, 2)


def resolve_segmentation(settings):
    return segmentation_settings.resolve_settings(settings, create_splits(settings), create_tiny_encoder(), 2)


def resolve_detection(settings):
    splits = create_splits(settings)
    return detection_settings.resolve_settings(
        settings, splits, create_tiny_encoder(), splits.train.get_annotations(), 2
    )


@pytest.mark.parametrize(
    ("settings_class", "resolve_settings"),
    [
        (barlow.Settings, resolve_pretraining),
        (segmentation_settings.SegmentationSettings, resolve_segmentation),
        (detection_settings.DetectionSettings, resolve_detection),
    ],
)
def test_resolve_settings_is_pure_and_idempotent(settings_class, resolve_settings):
    settings = settings_class()
    original = copy.deepcopy(settings)
    resolved = resolve_settings(settings)
    assert settings == original != resolved
    assert type(resolved) is settings_class
    assert resolved.optimiser.lr is not None and resolved.train.steps > 0
    assert resolve_settings(resolved) == resolved
