"""Gradient accumulation and checkpointing give the updates of the plain step."""

import pytest
import torch
from helpers import build_segmenter_flags, create_tiny_encoder, read_metrics, run_recipe, run_script
from safetensors.torch import load_file
from torch import nn

from rgbd_ssl.encoders import Encoder
from rgbd_ssl.errors import InputError
from rgbd_ssl.training import Task, TrainSettings
from rgbd_ssl.training.accelerator import resolve_accumulation_steps
from rgbd_ssl.training.accumulation import BufferUpdates, check_accumulable, split_batch
from rgbd_ssl.training.launcher import parse_launch_arguments

# SGD's momentum is a weighted sum of the gradients, and unlike Adam it does not amplify rounding errors.
OVERRIDES = {"train__steps": 3, "optimiser__name": "sgd", "optimiser__clip": "null", "optimiser__lr": 0.01}


def assert_same_training(actual_run, expected_run):
    """Compares every weight, buffer and momentum, including DINO's centre and EMA teacher."""
    for name in ("loss", "gradient_norm"):
        actual, expected = ([entry[name] for entry in read_metrics(run)] for run in (actual_run, expected_run))
        assert actual == pytest.approx(expected, rel=1e-4)
    actual, expected = (load_file(run / "state.safetensors") for run in (actual_run, expected_run))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("recipe", ["dino", "mae", "distill"])
def test_recipe_equals_the_whole_batch(recipe, dataset, export, tmp_path):
    expected_run = run_recipe(recipe, dataset, export, tmp_path / "whole", **OVERRIDES)
    actual_run = run_recipe(recipe, dataset, export, tmp_path / "split", train__accumulation_steps=4, **OVERRIDES)
    assert_same_training(actual_run, expected_run)


def test_segmentation_equals_the_whole_batch(dataset, export, tmp_path, monkeypatch):
    """Padding and class weights give each frame a different fraction of the loss."""
    flags = [f"--{name.replace('__', '.')}={value}" for name, value in OVERRIDES.items()]
    flags += ["--train.batch_size=4", "--train.log_every=1", "--train.precision=no", "--balance=1", "--views.size=48"]
    run_script("downstream.segmentation", build_segmenter_flags(dataset, export, tmp_path / "whole", *flags))

    checkpointed_encoders = []
    set_grad_checkpointing = Encoder.set_grad_checkpointing

    def record_checkpointing(encoder, enable=True):
        checkpointed_encoders.append(encoder)
        set_grad_checkpointing(encoder, enable)

    monkeypatch.setattr(Encoder, "set_grad_checkpointing", record_checkpointing)
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "3")  # It must not scale the loss.
    flags += ["--train.accumulation_steps=2", "--train.gradient_checkpointing=true"]
    run_script("downstream.segmentation", build_segmenter_flags(dataset, export, tmp_path / "split", *flags))
    assert len(checkpointed_encoders) == 1
    assert_same_training(tmp_path / "split", tmp_path / "whole")


def test_barlow_twins_rejects_accumulation(dataset, export, tmp_path):
    with pytest.raises(SystemExit, match="BarlowTwins is not a sum over frames.*gradient_checkpointing"):
        run_recipe("barlow", dataset, export, tmp_path, train__accumulation_steps=2)


def test_batch_norm_is_rejected_unless_frozen():
    task = Task()
    task.accumulable = True
    task.encoder = create_tiny_encoder()
    task.encoder.norm = nn.BatchNorm2d(3)
    with pytest.raises(InputError, match=r"1 batch norm layers, such as encoder\.norm"):
        check_accumulable(task.train(), 2)
    check_accumulable(task.requires_grad_(False).train(), 2)
    assert not task.encoder.norm.training


def test_micro_batches_hold_all_views_of_their_frames():
    batch = {"views": (torch.arange(8),), "names": list("abcd"), "scale": torch.tensor(2.0)}
    first, second = split_batch(batch, 4, 2)
    assert first["views"][0].tolist() == [0, 1, 4, 5] and second["views"][0].tolist() == [2, 3, 6, 7]
    assert second["names"] == ["c", "d"] and second["scale"] == 2
    with pytest.raises(InputError, match="'table'.*3 rows for 4 frames"):
        split_batch({"table": torch.zeros(3)}, 4, 2)


@pytest.mark.parametrize(("is_finite", "expected"), [(True, 3.0), (False, 1.0)])
def test_buffer_updates_are_averaged_or_discarded(is_finite, expected):
    buffer = torch.tensor([1.0, -torch.inf])
    updates = BufferUpdates([buffer])
    for increment in (1, 2):
        buffer[0] += increment
        updates.defer_update()
        assert buffer[0] == 1
    buffer[0] += 3
    updates.commit_update(torch.tensor(is_finite))
    assert buffer.tolist() == [expected, -torch.inf]


def test_launcher_option_sets_the_accumulation_steps():
    launch = parse_launch_arguments(["--cpu", "--gradient_accumulation_steps", "4", "script.py"])
    assert resolve_accumulation_steps(TrainSettings(batch_size=8), launch, 2) == 4
    with pytest.raises(InputError, match="is 2, but accelerate's --gradient_accumulation_steps is 4"):
        resolve_accumulation_steps(TrainSettings(accumulation_steps=2), launch, 1)
    with pytest.raises(InputError, match="multiple of the accumulation steps .4. times the processes .2., got 4"):
        resolve_accumulation_steps(TrainSettings(batch_size=4), launch, 2)
