"""A run resumes only with the inputs that it began with, and applies or rejects every explicit option."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
import yaml
from helpers import (
    ACCELERATE,
    ROOT,
    build_recipe_flags,
    build_segmenter_flags,
    create_tiny_encoder,
    run_recipe,
    run_script,
    save_array,
)
from PIL import Image
from safetensors.torch import load_file

import rgbd_ssl
from rgbd_ssl.methods.teachers import Teacher
from rgbd_ssl.training import TrainSettings, accelerator, launcher


def train_segmenter(data, initial_encoder, output, *extra_flags):
    run_script(
        "downstream.segmentation", build_segmenter_flags(data, initial_encoder, output, "--train.steps=2", *extra_flags)
    )
    return output


def swap_first_classes(data):
    names = (data / "classes.txt").read_text().splitlines()
    (data / "classes.txt").write_text("\n".join([names[1], names[0], *names[2:]]))
    for path in data.glob("labels/*.png"):
        save_array(path, np.array([1, 0, *range(2, 256)], np.uint8)[np.asarray(Image.open(path))])


INPUT_CHANGES = {
    "classes changed": lambda data, initial_encoder: swap_first_classes(data),
    "labels of 1 frames": lambda data, initial_encoder: shutil.copy(data / "labels/0001.png", data / "labels/0002.png"),
    "depth images of 1 frames": lambda data, initial_encoder: shutil.copy(
        data / "depth/0001.png", data / "depth/0002.png"
    ),
    "starting encoder's weights": lambda data, initial_encoder: create_tiny_encoder().save_pretrained(initial_encoder),
}


@pytest.mark.parametrize("cause", INPUT_CHANGES)
def test_resume_rejects_changed_inputs(cause, dataset, export, tmp_path):
    data = shutil.copytree(dataset, tmp_path / "data")
    initial_encoder = shutil.copytree(export, tmp_path / "start")
    run = train_segmenter(data, initial_encoder, tmp_path / "run")
    original_contents = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    INPUT_CHANGES[cause](data, initial_encoder)
    with pytest.raises(SystemExit, match=cause):
        train_segmenter(data, initial_encoder, run)
    assert all(path.read_bytes() == content for path, content in original_contents.items())


def test_resume_without_inputs_record_checks_exported_classes(dataset, export, tmp_path):
    data = shutil.copytree(dataset, tmp_path / "data")
    run = train_segmenter(data, export, tmp_path / "run")
    (run / "inputs.safetensors").unlink()
    swap_first_classes(data)
    with pytest.raises(SystemExit, match="classes changed"):
        train_segmenter(data, export, run)
    assert not (run / "inputs.safetensors").exists()


def test_fine_tuning_rejects_assumed_unit_that_differs_from_pretraining(dataset, export, tmp_path):
    encoder = run_recipe("distill", dataset, export, tmp_path / "encoder", data__depth_unit=4000)
    with pytest.raises(SystemExit, match="1/4000 m.*--data.depth_unit 4000"):
        train_segmenter(dataset, encoder, tmp_path / "run")


@pytest.mark.parametrize("version", [2, 3])
def test_inputs_flag_overrides_colour_only_config(version, segmenters, tmp_path):
    config = yaml.safe_load((segmenters / "colour/config.yaml").read_text())
    if version == 2:
        config |= {"format_version": 2, "dropout": {"colour_only": 1.0, "depth_only": 0.0, "both": 0.0}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    extra_flags = f"--config={tmp_path}/config.yaml", "--inputs=both", f"--output={tmp_path}/run", "--train.steps=1"
    run_script("downstream.segmentation", extra_flags)
    assert rgbd_ssl.load_segmenter(tmp_path / "run").config.inputs == "both"


def test_head_lr_applies_to_comparison_model_decoder(dataset, export, tmp_path):
    common_flags = [f"--data.path={dataset}", "--segmenter.model=segformer_b0", "--train.steps=1", "--optimiser.lr=0"]
    for name in ("0", "0.01"):
        run_script(
            "downstream.segmentation", [*common_flags, f"--optimiser.head_lr={name}", f"--output={tmp_path / name}"]
        )
    initial, trained = (dict(rgbd_ssl.load_segmenter(tmp_path / name).named_parameters()) for name in ("0", "0.01"))
    changed = {name.split(".")[1] for name in initial if not torch.equal(initial[name], trained[name])}
    assert changed == {"head"}
    with pytest.raises(SystemExit, match="encoder.name is .*segformer_b0 has its own backbone"):
        run_script("downstream.segmentation", [*common_flags, f"--encoder.name={export}"])


@pytest.mark.parametrize(("precision", "expected"), [("no", False), ("bf16", True)])
def test_teacher_uses_training_precision(precision, expected, dataset, export, tmp_path, monkeypatch):
    autocast_states = set()
    original_call = Teacher.__call__

    def record_autocast(teacher, rgb):
        autocast_states.add(torch.is_autocast_enabled("cpu"))
        return original_call(teacher, rgb)

    monkeypatch.setattr(Teacher, "__call__", record_autocast)
    run = run_recipe(
        "distill", dataset, export, tmp_path, train__precision=precision, train__steps=1, data__cache="false"
    )
    assert autocast_states == {expected} and load_file(run / "state.safetensors")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python /venv/bin/accelerate launch --mixed_precision no script.py", "no"),
        ("python -m accelerate.commands.launch --mixed-precision=no script.py", "no"),
        ("python /venv/bin/accelerate launch -q script.py --mixed_precision no", "bf16"),
    ],
)
def test_only_explicit_mixed_precision_overrides_default(command, expected, monkeypatch):
    options = launcher.parse_launch_arguments(launcher.find_launch_arguments(command.split()))
    monkeypatch.setattr(accelerator, "get_launch_options", lambda: options)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert accelerator.create_accelerator(TrainSettings(), bf16_on_cpu=True).mixed_precision == expected


def test_launcher_process_count_mismatch_is_rejected(dataset, export, tmp_path):
    script = ROOT / "recipes/distill.py"
    command = [
        *ACCELERATE,
        "--cpu",
        "--num_processes=2",
        "-q",
        script,
        *build_recipe_flags("distill", dataset, export, tmp_path),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "torchrun --nproc-per-node 2" in result.stderr
