"""Distributed training and signal handling, in real processes."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from helpers import (
    ACCELERATE,
    ROOT,
    build_recipe_flags,
    build_torchrun_command,
    count_logged_steps,
    has_same_weights,
    read_metrics,
    run_recipe,
    wait_until,
)
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

from rgbd_ssl.cli import main
from rgbd_ssl.files import read_json

LONG_RUN_OVERRIDES = {"train__steps": 60, "train__threads": 1}


def get_recipe_path(recipe):
    return str(ROOT / "recipes" / f"{recipe}.py")


def read_losses(run):
    return [entry["loss"] for entry in read_metrics(run)]


def load_first_moments(run):
    """Adam's first moments, which are a weighted sum of the gradients."""
    state = load_file(run / "state.safetensors")
    return torch.cat([state[name].flatten() for name in sorted(state) if name.endswith("exp_avg")])


@pytest.mark.parametrize("recipe", ["barlow", "dino"])
def test_distributed_loss_and_gradients_match_single_process(recipe, dataset, export, tmp_path, port):
    overrides = {"train__steps": 2, "train__batch_size": 8, "optimiser__clip": "null"}
    overrides |= {f"optimiser__{name}": 0 for name in ("lr", "depth_lr", "head_lr")}
    reference_run = run_recipe(recipe, dataset, export, tmp_path / "single", **overrides)
    command = [
        *build_torchrun_command(port),
        get_recipe_path(recipe),
        *build_recipe_flags(recipe, dataset, export, tmp_path / "distributed", **overrides),
    ]
    assert "in 2 processes" in subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert read_losses(reference_run) == pytest.approx(read_losses(tmp_path / "distributed"), rel=1e-5)
    expected = load_first_moments(reference_run)
    actual = load_first_moments(tmp_path / "distributed")
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_sharded_processes_resume_and_match_a_single_process(dataset, export, tmp_path, port):
    """The linear probe is divided among the processes too."""
    overrides = {"train__batch_size": 8, "optimiser__lr": 1e-3, "eval__split": "val", "optimiser__clip": 0.1}
    reference_run = run_recipe("dino", dataset, export, tmp_path / "single", **overrides)
    run = tmp_path / "sharded"

    def request_stop(optimiser, *_):
        if isinstance(optimiser, torch.optim.AdamW):  # The probe has its own.
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(request_stop), pytest.raises(SystemExit):
        run_recipe("dino", dataset, export, run, **overrides)
    flags = build_recipe_flags("dino", dataset, export, run, train__shard="true", **overrides)
    subprocess.run([*build_torchrun_command(port), get_recipe_path("dino"), *flags], check=True)
    assert read_losses(run) == pytest.approx(read_losses(reference_run), rel=1e-4)
    expected = load_first_moments(reference_run)
    assert (load_first_moments(run) - expected).norm() < 1e-3 * expected.norm()
    for name in ("state.safetensors", "encoder/model.safetensors"):
        torch.testing.assert_close(load_file(run / name), load_file(reference_run / name), atol=3e-3, rtol=0)
    actual_scores, expected_scores = (read_json(path / "results.json")["after"] for path in (run, reference_run))
    assert actual_scores == pytest.approx(expected_scores, abs=0.3)


def test_resume_after_signals_matches_uninterrupted_run(dataset, export, tmp_path):
    overrides = LONG_RUN_OVERRIDES | {"encoder__drop_path": 0.2}
    reference_run = run_recipe("dino", dataset, export, tmp_path / "reference", **overrides)
    run = tmp_path / "run"

    def start_process(launcher, **extra_overrides):
        command = [
            *launcher,
            get_recipe_path("dino"),
            *build_recipe_flags("dino", dataset, export, run, **overrides, **extra_overrides),
        ]
        return psutil.Popen(command, start_new_session=True, stdout=subprocess.PIPE, text=True)

    def has_temporary_file():
        return any(path.name.startswith(".") and path.name != ".lock" for path in run.iterdir())

    process = start_process([sys.executable], train__save_every=1)
    wait_until(lambda: count_logged_steps(run) >= 5 and has_temporary_file(), process)
    os.killpg(process.pid, signal.SIGKILL)  # During a save.
    process.wait()

    process = start_process([sys.executable], train__workers=1)
    wait_until(lambda: count_logged_steps(run) >= 15, process)
    os.killpg(process.pid, signal.SIGINT)  # As a terminal does: to the workers too.
    assert process.wait() == 130
    assert f"Stopped and saved at step {count_logged_steps(run)} " in process.stdout.read()

    process = start_process(ACCELERATE)
    initial_step_count = count_logged_steps(run)
    wait_until(lambda: count_logged_steps(run) >= initial_step_count + 3, process)
    process.terminate()  # Reaches only the launcher.
    assert "Stopped and saved" in process.stdout.read()

    run_recipe("dino", dataset, export, run, **overrides)
    assert has_same_weights(run, reference_run)
    assert read_losses(run) == read_losses(reference_run)
    assert [path.name for path in run.glob(".*")] == [".lock"]


def test_sigterm_to_one_streaming_rank_saves_checkpoint(dataset, export, tmp_path, port):
    main(["pack", str(dataset), str(tmp_path / "packed")])
    run = tmp_path / "run"
    overrides = LONG_RUN_OVERRIDES | {"data__streaming": True}
    command = [
        *build_torchrun_command(port),
        get_recipe_path("barlow"),
        *build_recipe_flags("barlow", tmp_path / "packed", export, run, **overrides),
    ]
    process = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
    wait_until(lambda: count_logged_steps(run) >= 8, process)
    next(child for child in process.children() if child.environ().get("RANK") == "1").terminate()
    assert "Stopped and saved" in process.communicate(timeout=120)[0]
    run_recipe("barlow", tmp_path / "packed", export, run, **overrides)
    assert [entry["step"] for entry in read_metrics(run)] == list(range(1, 61))


def test_sigterm_to_process_group_saves_without_traceback(dataset, export, tmp_path):
    command = [
        sys.executable,
        get_recipe_path("distill"),
        *build_recipe_flags("distill", dataset, export, tmp_path, **LONG_RUN_OVERRIDES, train__workers=3),
    ]
    process = psutil.Popen(command, start_new_session=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    wait_until(lambda: count_logged_steps(tmp_path) >= 2, process)
    os.killpg(process.pid, signal.SIGTERM)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 143 and "Stopped and saved" in output and "Traceback" not in output
