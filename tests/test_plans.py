import json
import time
from dataclasses import replace

import pytest
import torch
import yaml
from helpers import build_recipe_flags, create_tiny_encoder, has_same_weights, read_metrics, run_recipe, run_script
from rgbd_ssl.recipes import barlow

import rgbd_ssl
from rgbd_ssl import plans
from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.devices.hardware import Hardware
from rgbd_ssl.pretraining import resolve_settings
from rgbd_ssl.training.run_length import RunLength
from rgbd_ssl.training.step import TrainStep


def resolve_on(hardware, monkeypatch, *flags, frame_count=10_000):
    monkeypatch.setattr(plans, "detect_hardware", lambda: hardware)
    with torch.device("meta"):
        encoder = rgbd_ssl.create_encoder(pretrained=False)
        encoder.config.base_model = f"timm/{encoder.config.name}"
        method = barlow.BarlowTwins(encoder, barlow.BarlowSettings())
    settings = parse_settings(barlow.Settings, ["--data.path=frames", *flags])
    return resolve_settings(settings, settings.data, method, frame_count)


def test_defaults_follow_the_device_its_memory_and_the_process_count(monkeypatch):
    cpu = resolve_on(Hardware("cpu", 2, 10**10), monkeypatch)
    gpu = resolve_on(Hardware("gpu", 1, 80 * 10**9), monkeypatch)
    assert (cpu.train.batch_size, cpu.views.size, cpu.anchor.teacher) == (8, 154, plans.DINOV2_BASE)
    assert (gpu.train.batch_size, gpu.views.size, gpu.anchor.teacher) == (128, 224, plans.DINOV2_LARGE)
    assert gpu.optimiser.lr == pytest.approx(4 * cpu.optimiser.lr) and gpu.train.steps == 400_000 / 128
    assert resolve_on(Hardware("gpu", 1, 6 * 10**9), monkeypatch).train.batch_size == 16
    assert resolve_on(Hardware("gpu", 3, 80 * 10**9), monkeypatch).train.batch_size == 3 * 128
    assert resolve_on(Hardware("gpu", 1, 80 * 10**9), monkeypatch, frame_count=40).train.batch_size == 16
    explicit = resolve_on(Hardware("gpu", 1, 10**9), monkeypatch, "--train.batch_size=256", "--anchor.teacher=null")
    assert (explicit.train.batch_size, explicit.optimiser.lr, explicit.anchor.teacher) == (256, 2e-5, None)


def test_the_cpu_plan_on_a_gpu_equals_the_defaults_of_a_cpu(monkeypatch):
    expected = resolve_on(Hardware("cpu", 1, 10**10), monkeypatch)
    actual = resolve_on(Hardware("gpu", 1, 80 * 10**9), monkeypatch, "--train.plan=cpu")
    assert replace(actual, train=replace(actual.train, plan=None)) == expected


def test_saved_settings_replay_on_another_device(monkeypatch, tmp_path):
    expected = resolve_on(Hardware("gpu", 4, 80 * 10**9), monkeypatch)
    (tmp_path / "config.yaml").write_text(rgbd_ssl.config.files.serialise_settings(expected))
    assert resolve_on(Hardware("cpu", 1, 10**9), monkeypatch, f"--config={tmp_path}/config.yaml") == expected


def test_time_budget_follows_the_clock_across_launches(monkeypatch):
    clock = iter([0, 6, 12, 100, 100, 130, 148])
    monkeypatch.setattr(time, "perf_counter", lambda: next(clock))
    length = RunLength(1000, minutes=1)
    assert [length.finish_step(step, float).total for step in (1, 2)] == [10, 10]
    resumed = RunLength(1000, minutes=1)
    resumed.restore_time(2, length.seconds)
    assert [resumed.finish_step(step, float) for step in (3, 4)] == [(3, 4), (4, 4)]


def test_run_with_a_time_budget_ends_and_stays_finished(dataset, export, tmp_path):
    overrides = {"train__steps": None, "train__minutes": 0.005}
    step_count = read_metrics(run_recipe("distill", dataset, export, tmp_path, **overrides))[-1]["step"]
    assert f"for {step_count} steps" in json.loads((tmp_path / "encoder/config.json").read_text())["results"]["summary"]
    assert read_metrics(run_recipe("distill", dataset, export, tmp_path, **overrides))[-1]["step"] == step_count
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["train"]["steps"] is None


def test_running_out_of_memory_names_the_settings(dataset, export, tmp_path, monkeypatch):
    monkeypatch.setattr(TrainStep, "__call__", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match=r"out of memory.*train\.batch_size"):
        run_recipe("distill", dataset, export, tmp_path)


def test_teacher_features_are_read_from_disk_by_later_runs(dataset, export, tmp_path, monkeypatch):
    teacher = create_tiny_encoder().save_pretrained(tmp_path / "teacher")
    overrides = {"data__cache_dir": tmp_path / "cache", "anchor__teacher": teacher, "anchor__memory_gb": 0}
    first = run_recipe("distill", dataset, export, tmp_path / "first", **overrides)
    damaged_path, *_ = (tmp_path / "cache").glob("teacher-*/*/*.safetensors")
    damaged_path.write_bytes(b"")
    calls = []
    original = rgbd_ssl.methods.teachers.Teacher.__call__
    monkeypatch.setattr(
        rgbd_ssl.methods.teachers.Teacher, "__call__", lambda *arguments: calls.append(1) or original(*arguments)
    )
    run_script("recipes.distill", build_recipe_flags("distill", dataset, export, tmp_path / "second", **overrides))
    assert len(calls) == 1 and has_same_weights(first, tmp_path / "second")
