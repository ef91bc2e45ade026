import json
import os
import subprocess
import sys

import pytest
import torch
from helpers import (
    ROOT,
    SMALL,
    TINY,
    build_recipe_flags,
    build_segmenter_flags,
    create_inputs,
    create_tiny_encoder,
    read_metrics,
    run_recipe,
    run_script,
)

from rgbd_ssl import cli
from rgbd_ssl.detection.cube.pooling import pool_rois
from rgbd_ssl.geometry.boxes import compute_corners
from rgbd_ssl.geometry.iou import iou3d
from rgbd_ssl.geometry.rotations import decode_rotation_6d

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def run_script_on_gpu(script, arguments):
    command = [sys.executable, ROOT / script, *arguments, "--train.workers=1"]
    environment = os.environ | {"ACCELERATE_USE_CPU": "false"}
    assert "on cuda" in subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def run_recipe_on_gpu(recipe, *arguments, **overrides):
    run_script_on_gpu(f"recipes/{recipe}.py", build_recipe_flags(recipe, *arguments, **overrides))
    return arguments[-1]


def read_losses(run):
    return [entry["loss"] for entry in read_metrics(run)]


def read_pixel_accuracy(run):
    return json.loads((run / "results.json").read_text())["scores"]["both"]["pixel accuracy"]


@pytest.mark.parametrize("kind", TINY)
def test_encoder_matches_cpu(kind):
    encoder = create_tiny_encoder(kind)
    rgb, depth = create_inputs()
    expected = encoder.forward_features(rgb, depth)
    actual = encoder.cuda().forward_features(rgb.cuda(), depth.cuda()).cpu()
    assert (actual - expected).norm() < 5e-3 * expected.norm()


@pytest.mark.parametrize("recipe", SMALL)
@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_recipe_losses_match_cpu(recipe, use_cuda_graph, dataset, export, tmp_path):
    overrides = {"train__steps": 10, "train__batch_size": 8, "train__precision": "no", "optimiser__lr": 1e-3}
    overrides["train__cuda_graph"] = use_cuda_graph
    cpu_losses = read_losses(run_recipe(recipe, dataset, export, tmp_path / "cpu", **overrides))
    gpu_losses = read_losses(run_recipe_on_gpu(recipe, dataset, export, tmp_path / "gpu", **overrides))
    assert gpu_losses == pytest.approx(cpu_losses, rel=0.02)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_loss_decreases(precision, dataset, export, tmp_path):
    overrides = {"train__steps": 40, "train__precision": precision, "optimiser__lr": 2e-3}
    entries = read_metrics(run_recipe_on_gpu("barlow", dataset, export, tmp_path / "run", **overrides))
    losses = [entry["loss"] for entry in entries if entry["loss"] is not None]
    assert len(losses) > 25 and sum(losses[-5:]) < sum(losses[:5])


def test_iou3d_matches_cpu():
    corners = compute_corners(torch.rand(60, 3), 0.5 + torch.rand(60, 3), decode_rotation_6d(torch.randn(60, 6)))
    actual = iou3d(corners.cuda(), corners.cuda())
    assert actual.is_cuda and (actual.cpu() - iou3d(corners, corners)).abs().max() < 1e-6


def test_roi_pooling_matches_cpu():
    feature_maps = [torch.randn(2, 8, 64 >> level, 96 >> level) for level in range(4)]
    strides = [3.5, 7, 14, 28]
    corners = 100 * torch.rand(50, 2)
    image_indices = torch.randint(2, (50,))
    bounds = torch.cat([corners, corners + 1 + 120 * torch.rand(50, 2)], dim=1)
    actual = pool_rois([level.cuda() for level in feature_maps], strides, image_indices.cuda(), bounds.cuda())
    torch.testing.assert_close(
        actual.cpu(), pool_rois(feature_maps, strides, image_indices, bounds), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_segmenter_losses_and_scores_match_cpu(use_cuda_graph, dataset, export, tmp_path):
    flags = "--train.steps=20", "--train.precision=no", "--train.log_every=1", f"--train.cuda_graph={use_cuda_graph}"
    run_script("downstream.segmentation", build_segmenter_flags(dataset, export, tmp_path / "cpu", *flags))
    run_script_on_gpu("downstream/segmentation.py", build_segmenter_flags(dataset, export, tmp_path / "gpu", *flags))
    assert read_losses(tmp_path / "gpu") == pytest.approx(read_losses(tmp_path / "cpu"), rel=0.02)
    assert read_pixel_accuracy(tmp_path / "gpu") == pytest.approx(read_pixel_accuracy(tmp_path / "cpu"), abs=2)


@pytest.mark.parametrize("model", ["segformer_b0", "cmx_b0", "tokenfusion_b0", "dformer_tiny"])
def test_comparison_model_loss_decreases(model, dataset, export, tmp_path):
    flags = f"--segmenter.model={model}", "--train.steps=40"
    run_script_on_gpu("downstream/segmentation.py", build_segmenter_flags(dataset, None, tmp_path, *flags))
    assert read_metrics(tmp_path)[-1]["loss"] < 0.8 * read_metrics(tmp_path)[0]["loss"]


def test_detector_loss_decreases(export, tmp_path):
    cli.main(["scenes", str(tmp_path / "scenes"), "--count=2", "--size", "48", "64"])
    arguments = [f"--data.path={tmp_path}/scenes/Omni3D", f"--encoder.name={export}", f"--output={tmp_path}/run"]
    run_script_on_gpu(
        "downstream/cube_rcnn.py", [*arguments, "--detector.side=48", "--detector.anchor=8", "--train.steps=150"]
    )
    assert read_metrics(tmp_path / "run")[-1]["loss"] < 0.6 * read_metrics(tmp_path / "run")[0]["loss"]
