"""Spelling variants, square sizes, and `rgbd-ssl pretrain`."""

import json
import subprocess
import sys

import pytest
import torch
from helpers import build_recipe_flags, has_same_weights, read_metrics, run_recipe

from rgbd_ssl.cli import main, parse_options
from rgbd_ssl.cli.pretraining import resolve_process_count, split_recipe_arguments
from rgbd_ssl.config.spelling import normalise_flags
from rgbd_ssl.errors import InputError


@pytest.mark.parametrize(
    ("variant", "canonical"),
    [
        ("predict m d --inputs color --depth_unit=mm", "predict m d --inputs colour --depth-unit mm"),
        ("add_depth my_photos", "add-depth my_photos"),
        ("scenes --size 48 rooms", "scenes rooms --size 48 48"),
        ("scenes --size 48 64 rooms", "scenes rooms --size 48 64"),
        ("export m --size=56 --onnx", "export m --onnx --size 56 56"),
    ],
)
def test_spelling_variants_parse_equally(variant, canonical):
    assert parse_options(variant.split()) == parse_options(canonical.split())


def test_values_keep_their_spelling():
    options = parse_options(["predict", "color_model", "gray-frames", "--output=center_color-run"])
    assert (options.model, options.path, options.output.name) == ("color_model", "gray-frames", "center_color-run")


@pytest.mark.parametrize("arguments", ["", "inspect d --train.steps 2", "scenes d --size 0", "scenes d --size"])
def test_invalid_arguments_exit_with_usage(arguments):
    with pytest.raises(SystemExit, match="2"):
        parse_options(arguments.split())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", ("barlow", [])),
        ("frames", ("barlow", ["--data.path=frames"])),
        ("dino", ("dino", [])),
        ("--output mae dino --seed=1 frames", ("dino", ["--data.path=frames", "--output", "mae", "--seed=1"])),
        ("mae --data.path frames", ("mae", ["--data.path", "frames"])),
    ],
)
def test_pretrain_takes_an_optional_recipe_and_path(arguments, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert split_recipe_arguments(arguments.split()) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("barlo frames", "Did you mean barlow"),
        ("dino", "both a recipe and a path"),
        ("mae a --data.path b", "one PATH"),
    ],
)
def test_pretrain_rejects_ambiguous_arguments(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dino").mkdir()
    with pytest.raises(InputError, match=message):
        split_recipe_arguments(arguments.split())


@pytest.mark.parametrize(("gpu_count", "batch_size", "expected"), [(0, 8, 1), (4, 8, 4), (3, 8, 2), (16, 8, 8)])
def test_process_count_divides_the_batch(gpu_count, batch_size, expected):
    assert resolve_process_count(gpu_count, batch_size) == expected


def test_pretrain_help_lists_the_recipe_settings(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["pretrain", "dino", "--help"])
    output = capsys.readouterr().out
    assert "--processes" in output and "--dino.prototypes" in output


def test_pretrain_equals_the_recipe_script(dataset, export, tmp_path):
    expected = run_recipe("distill", dataset, export, tmp_path / "script", optimiser__lr=1e-3)
    flags = build_recipe_flags("distill", None, export, tmp_path / "command")
    main(["pretrain", "distill", str(dataset), *flags, "--optimizer.lr", "1e-3"])
    assert has_same_weights(tmp_path / "command", expected)


def test_pretrain_launches_several_processes(dataset, export, tmp_path):
    expected = run_recipe("barlow", dataset, export, tmp_path / "single")
    flags = build_recipe_flags("barlow", dataset, export, tmp_path / "distributed")
    command = [sys.executable, "-m", "rgbd_ssl.cli", "pretrain", "--processes", "2", *flags]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "2 processes" in result.stdout
    actual_losses, expected_losses = (
        [row["loss"] for row in read_metrics(run)] for run in (tmp_path / "distributed", expected)
    )
    torch.testing.assert_close(actual_losses, expected_losses, atol=1e-3, rtol=1e-3)
    assert json.loads((tmp_path / "distributed/results.json").read_text())["after"]


def test_a_value_that_holds_flags_is_unchanged():
    arguments = ["--finetune-flags", "--train.steps 3 --views.color.hue 0"]
    assert normalise_flags(arguments) == arguments
