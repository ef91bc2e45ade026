import itertools
import json
import math
import re
import shutil
from functools import partial
from statistics import mean

import pytest
import torch
from helpers import (
    TINY,
    build_recipe_flags,
    create_inputs,
    create_tiny_encoder,
    has_same_weights,
    read_metrics,
    run_recipe,
    run_script,
    write_dataset,
)
from rgbd_ssl.recipes import barlow, dino, distill, mae
from rgbd_ssl.recipes.barlow import BarlowTwins
from rgbd_ssl.recipes.distill import Distillation
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rgbd_ssl import load_encoder, outputs
from rgbd_ssl.cli import main
from rgbd_ssl.pretraining import pretrain
from rgbd_ssl.training import parse_settings

LOSS_NAMES = {"barlow": "barlow_loss", "dino": "anchor_loss", "distill": "anchor_loss", "mae": "depth_loss"}
METHOD_FACTORIES = {
    barlow: lambda settings, encoder: barlow.BarlowTwins(encoder, settings.barlow),
    dino: lambda settings, encoder: dino.Dino(encoder, settings.dino),
    distill: lambda settings, encoder: distill.Distillation(encoder),
    mae: lambda settings, encoder: mae.MaskedAutoencoder(encoder, settings.mae),
}


@pytest.mark.parametrize("recipe", LOSS_NAMES)
@pytest.mark.parametrize("kind", ["vit", "swin"])
def test_recipe_loss_decreases(recipe, kind, dataset, tmp_path):
    initial_encoder = create_tiny_encoder(kind).save_pretrained(tmp_path / "start")
    overrides = {"train__steps": 30, "train__batch_size": 8, "optimiser__lr": 2e-3, "probe__side": 64}
    run = run_recipe(recipe, dataset, initial_encoder, tmp_path / "run", **overrides)
    losses = [entry[LOSS_NAMES[recipe]] for entry in read_metrics(run)]
    assert mean(losses[-8:]) < mean(losses[:4])
    rgb, depth = create_inputs()
    assert not torch.allclose(load_encoder(run)(None, depth), load_encoder(initial_encoder)(None, depth))


def test_dino_objective_decreases_without_collapse(dataset, export, tmp_path):
    """Collapse also lowers the divergence. A slow, sharp teacher and mild views avoid it at this scale."""
    overrides = {"anchor__weight": 0, "train__steps": 120, "train__batch_size": 8}
    overrides |= {"optimiser__lr": 2e-3, "optimiser__head_lr": 3e-3}
    overrides |= {"dino__momentum": 0.999, "dino__centre_momentum": 0, "dino__teacher_temperature": "[0.005,0.005]"}
    overrides |= {"views__area": "[0.7,1]", "views__local_count": 0, "views__flip": 0}
    overrides |= {"views__colour__jitter": 0, "views__colour__grey": 0}
    entries = read_metrics(run_recipe("dino", dataset, export, tmp_path, **overrides))
    assert all("anchor_loss" not in entry and entry["loss"] == entry["dino_loss"] for entry in entries)
    initial_divergence = mean(entry["divergence"] for entry in entries[:10])
    final = {name: mean(entry[name] for entry in entries[-20:]) for name in entries[-1]}
    assert final["divergence"] < 0.5 * initial_divergence
    # The targets' mutual information with the views is 0 for both uniform and constant outputs.
    assert final["batch_entropy"] - final["teacher_entropy"] > 0.5
    # A student that ignores its input cannot get below the entropy of the mean target.
    assert final["dino_loss"] < final["batch_entropy"] - 0.2


def test_dino_teacher_matches_ema_closed_form(dataset, export, tmp_path, monkeypatch):
    """θt(T) = θs(0) Π λ(i) + Σ θs(i + 1) (1 − λ(i)) Π λ(j > i), with a cosine schedule of λ from 0.6 to 1."""
    step_count = 6
    student_weights = []
    begin_step = dino.Dino.begin_step

    def record_student(method, batch, progress):
        parameters = method.named_parameters()
        student_weights.append({name: value.detach().clone() for name, value in parameters if value.requires_grad})
        begin_step(method, batch, progress)

    monkeypatch.setattr(dino.Dino, "begin_step", record_student)
    overrides = {"anchor__weight": 0, "dino__momentum": 0.6, "optimiser__lr": 1e-2, "optimiser__head_lr": 1e-2}
    run = run_recipe("dino", dataset, export, tmp_path, train__steps=step_count, **overrides)
    state = load_file(run / "state.safetensors")
    student_weights.append({name: state[f"model/{name}"] for name in student_weights[0]})

    momenta = [1 - 0.4 * (1 + math.cos(math.pi * step / step_count)) / 2 for step in range(step_count)]
    coefficients = [math.prod(momenta)]
    coefficients += [(1 - momenta[step]) * math.prod(momenta[step + 1 :]) for step in range(step_count)]
    teacher_modules = {"encoder": "teacher", "head": "teacher_head"}
    for name in student_weights[0]:
        module_name, _, parameter_name = name.partition(".")
        actual = state[f"model/{teacher_modules[module_name]}.{parameter_name}"]
        terms = zip(coefficients, student_weights, strict=True)
        torch.testing.assert_close(actual, sum(coefficient * weights[name] for coefficient, weights in terms))
    for module_name, teacher_name in teacher_modules.items():
        names = [name.partition(".")[2] for name in student_weights[0] if name.startswith(f"{module_name}.")]
        lags = [(state[f"model/{module_name}.{name}"] - state[f"model/{teacher_name}.{name}"]).abs() for name in names]
        assert max(lag.max() for lag in lags) > 1e-3


@pytest.mark.parametrize("recipe", METHOD_FACTORIES, ids=lambda recipe: recipe.RECIPE_NAME)
def test_recipe_main_matches_pretrain(recipe, dataset, export, tmp_path):
    name = recipe.RECIPE_NAME
    expected_run = run_recipe(name, dataset, export, tmp_path / "main")
    actual_run = tmp_path / "pretrain"
    settings = parse_settings(recipe.Settings, build_recipe_flags(name, dataset, export, actual_run))
    assert pretrain(name, settings, partial(METHOD_FACTORIES[recipe], settings)) == actual_run / "encoder"
    assert has_same_weights(actual_run, expected_run)
    actual, expected = (load_file(run / "state.safetensors") for run in (actual_run, expected_run))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_run_writes_outputs_and_replays_from_config(dataset, export, tmp_path, capsys, monkeypatch):
    run = run_recipe("barlow", dataset, export, tmp_path / "run", eval__split="val", eval__every=2)
    output = capsys.readouterr().out
    card = (run / "encoder/README.md").read_text()
    assert re.search(r"20 frames from .*split train: metric depth, unit mm \(assumed\), median \d", output)
    assert f"load_encoder('{run / 'encoder'}')" in output
    for text in (output, card):
        assert all(name in text for name in ("probe mIoU, both", "effective rank, depth", "retrieval", "colour drift"))
    assert "(features.png)" in card and (run / "encoder/features.png").stat().st_size > 10_000
    assert str(tmp_path.parent) not in card + (run / "encoder/config.json").read_text()
    assert [entry["step"] for entry in read_metrics(run) if "eval/probe mIoU, depth" in entry] == [2]
    assert all(entry["frames_per_second"] > 0 and entry["loss"] > 0 for entry in read_metrics(run))
    tags = EventAccumulator(str(run / "tensorboard")).Reload().Tags()
    assert "loss" in tags["scalars"] and tags["images"] == ["views"]
    monkeypatch.chdir(run)
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1])
    run_script(
        "recipes.barlow", ["--config", run / "config.yaml", "--output", tmp_path / "again", "--data.cache=false"]
    )
    assert has_same_weights(run, tmp_path / "again")


@pytest.mark.parametrize("preset", ["barlow_paper", "barlow_published", "dino_paper", "dino_published"])
def test_presets_train_without_anchor_loss(preset, dataset, tmp_path):
    name, timm_options = TINY["vit"]
    overrides = {"encoder__pretrained": False, "encoder__timm_options": json.dumps(timm_options), "config": preset}
    run = run_recipe(preset.split("_")[0], dataset, name, tmp_path / "run", optimiser__lr=1e-4, **overrides)
    assert "anchor_loss" not in read_metrics(run)[-1] and read_metrics(run)[-1]["skipped_steps"] == 0


def test_default_output_directories_are_numbered(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rgbd_ssl.scenes.dataset.DEMO_FRAME_COUNTS", (3, 2))
    for seed in (0, 1, 1):
        run_recipe("distill", None, export, None, seed=seed, train__precision="no")
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["distill", "distill-2"]
    assert not has_same_weights(*(tmp_path / "checkpoints").iterdir())


def test_different_run_is_not_overwritten(dataset, export, tmp_path, monkeypatch):
    run = run_recipe("barlow", dataset, export, tmp_path / "run")
    original_contents = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for recipe, overrides in (("barlow", {"seed": 1}), ("barlow", {"train__steps": 9}), ("distill", {})):
        with pytest.raises(SystemExit, match="different run"):
            run_recipe(recipe, dataset, export, run, **overrides)
    with pytest.raises(SystemExit, match="not a run's"):
        run_recipe("barlow", dataset, export, dataset)
    monkeypatch.setattr(outputs, "LOCK_TIMEOUT_S", 0)
    with outputs.lock_directory(run), pytest.raises(SystemExit, match="in use"):
        run_recipe("barlow", dataset, export, run)
    assert all(path.read_bytes() == content for path, content in original_contents.items())


def inject_non_finite_loss(monkeypatch, should_inject):
    forward = BarlowTwins.forward
    call_numbers = itertools.count(1)

    def compute_non_finite_loss(self, batch):
        if should_inject(next(call_numbers)):
            self.projector.layers[1].running_mean.data.fill_(torch.nan)
            return forward(self, batch)[0] + torch.inf, forward(self, batch)[1]
        return forward(self, batch)

    monkeypatch.setattr(BarlowTwins, "forward", compute_non_finite_loss)


@pytest.mark.parametrize("optimiser", ["adamw", "lars"])
def test_non_finite_step_is_skipped(dataset, export, tmp_path, monkeypatch, optimiser):
    inject_non_finite_loss(monkeypatch, lambda call: call in (1, 3))
    run = run_recipe("barlow", dataset, export, tmp_path / "run", optimiser__name=optimiser)
    actual = [(entry["loss"] is None, entry["skipped_steps"]) for entry in read_metrics(run)]
    assert actual == [(True, 1), (False, 1), (True, 2), (False, 2)]
    assert all(tensor.isfinite().all() for tensor in load_file(run / "state.safetensors").values())


def test_consecutive_non_finite_steps_abort_run(dataset, export, tmp_path, monkeypatch):
    inject_non_finite_loss(monkeypatch, lambda call: call > 2)
    with pytest.raises(SystemExit, match="last 10 steps were not finite.*Not finite: loss.*optimiser.lr"):
        run_recipe("barlow", dataset, export, tmp_path / "run", train__steps=50)
    assert not (tmp_path / "run/encoder").exists()


def test_collapse_aborts_run(dataset, export, tmp_path, monkeypatch):
    def zero_final_norm(self, progress):
        self.encoder.backbone.model.norm.weight.data.zero_()

    monkeypatch.setattr(Distillation, "end_step", zero_final_norm)
    with pytest.raises(SystemExit, match="collapsed.*Lower optimiser.lr"):
        run_recipe("distill", dataset, export, tmp_path / "run")
    assert not (tmp_path / "run/encoder").exists()


@pytest.mark.parametrize("cache", [True, False])
def test_unreadable_frames_are_skipped_up_to_max_unreadable(dataset, export, tmp_path, capsys, cache):
    root = shutil.copytree(dataset, tmp_path / "frames")
    (root / "depth/0000.png").write_bytes(b"broken")
    run_recipe("distill", root, export, tmp_path / "tolerated", train__steps=12, data__cache=cache)
    assert capsys.readouterr().out.count("Skipped a frame. Cannot read " + str(root / "depth/0000.png")) == 1
    (root / "rgb/0005.png").write_bytes(b"broken")
    with pytest.raises(SystemExit, match="2 frames are unreadable"):
        run_recipe("distill", root, export, tmp_path / "rejected", train__steps=12, data__cache=cache, train__workers=1)


def test_training_on_relative_depth_with_fewer_frames_than_batch_size(export, tmp_path):
    run = run_recipe(
        "barlow", write_dataset(tmp_path / "frames", 2), export, tmp_path / "run", data__depth_unit="relative"
    )
    assert load_encoder(run).config.depth_kind == "relative" and read_metrics(run)[-1]["skipped_steps"] == 0


def test_streaming_weights_do_not_depend_on_worker_count(dataset, export, tmp_path):
    main(["pack", str(dataset), str(tmp_path / "packed")])
    for worker_count in (0, 2):
        overrides = {"data__streaming": True, "train__workers": worker_count, "train__steps": 7}
        run_script(
            "recipes.distill",
            build_recipe_flags("distill", tmp_path / "packed", export, tmp_path / str(worker_count), **overrides),
        )
    assert has_same_weights(tmp_path / "0", tmp_path / "2")
