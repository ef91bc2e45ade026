import json
import shutil
from dataclasses import fields
from itertools import product

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import yaml
from helpers import (
    build_segmenter_flags,
    create_inputs,
    create_tiny_encoder,
    create_tiny_segmenter,
    run_script,
    save_array,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file
from scipy import ndimage
from scipy.stats import zscore
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_jaccard_index

import rgbd_ssl
from rgbd_ssl import cli
from rgbd_ssl.augment.background import repaint_behind, segment_surfaces
from rgbd_ssl.augment.corruptions import CorruptionSettings
from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.data import Frame
from rgbd_ssl.data.classes import IGNORED, Classes
from rgbd_ssl.encoders import DropoutMix
from rgbd_ssl.evaluation.metrics import ConfusionMatrix
from rgbd_ssl.evaluation.upsampling import upsample_argmax
from rgbd_ssl.formats.migrations import migrate_settings_v4
from rgbd_ssl.geometry.cameras import backproject_depth, create_centred_intrinsics
from rgbd_ssl.scenes import CLASS_NAMES, SceneFrames
from rgbd_ssl.scenes.sets import ObjectDataset
from rgbd_ssl.segmentation import InferenceSettings, SegmenterConfig, evaluate
from rgbd_ssl.segmentation.config import SegmenterSettings
from rgbd_ssl.segmentation.data import open_labelled_frames
from rgbd_ssl.segmentation.inference import compute_window_starts, segment_frames
from rgbd_ssl.segmentation.networks.pyramid_head import encode_position
from rgbd_ssl.segmentation.run import create_segmenter, create_segmenter_encoder, train_segmenter
from rgbd_ssl.segmentation.settings import SegmentationSettings, resolve_settings
from rgbd_ssl.segmentation.task import LOSS_PIXELS, SegmentationTask, sample_logits
from rgbd_ssl.segmentation.views import SegmentationViews, SegmentationViewSettings
from rgbd_ssl.training.optimisers import create_optimiser

ROOM_CLASSES = Classes(list(CLASS_NAMES), list(range(len(CLASS_NAMES))), 255)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 40), st.integers(1, 40), st.integers(0, 999))
def test_upsample_argmax_matches_dense_interpolation(height, width, output_height, output_width, seed):
    logits = torch.randn(3, height, width, generator=torch.Generator().manual_seed(seed)).cumsum(1).cumsum(2)
    dense = F.interpolate(logits[None], (output_height, output_width), mode="bilinear")[0]
    selected_logits = dense.gather(0, upsample_argmax(logits, (output_height, output_width)).long()[None])[0]
    torch.testing.assert_close(selected_logits, dense.amax(0), atol=1e-4, rtol=0)


@given(st.sampled_from([2, 7, 300]), st.integers(0, 999))
def test_scores_match_torchmetrics(class_count, seed):
    generator = torch.Generator().manual_seed(seed)
    predicted, labels = torch.randint(class_count, (2, 20, 30), generator=generator)
    labels[:3] = IGNORED
    matrix = ConfusionMatrix(class_count, IGNORED)
    for rows in (slice(0, 10), slice(10, 20)):
        matrix.add_predictions(predicted[rows].short(), labels[rows].short())
    scores = matrix.compute_scores(list(map(str, range(class_count))))
    options = {"num_classes": class_count, "ignore_index": IGNORED}
    recalls = multiclass_accuracy(predicted, labels, average="none", **options)[labels[3:].unique()]
    expected = {
        "mIoU": multiclass_jaccard_index(predicted, labels, **options),
        "mean accuracy": recalls.mean(),
        "pixel accuracy": multiclass_accuracy(predicted, labels, average="micro", **options),
    }
    for name, fraction in expected.items():
        assert scores[name] == pytest.approx(100 * float(fraction))


def test_out_of_range_prediction_is_a_false_negative():
    matrix = ConfusionMatrix(2, IGNORED)
    matrix.add_predictions(torch.tensor([0, 2, 1, 1]), torch.tensor([0, 0, 1, 1]))
    assert matrix.compute_scores(["a", "b"])["mIoU"] == 75


@pytest.mark.parametrize("kind", ["vit", "dinov2", "swin", "dla"])
def test_segmenter_accepts_any_size_and_missing_modalities(kind):
    segmenter = create_tiny_segmenter(kind)
    rgb, depth = create_inputs()
    assert segmenter(rgb, depth).shape == (2, len(CLASS_NAMES), 45, 61)
    torch.testing.assert_close(segmenter(rgb, torch.zeros_like(depth)), segmenter(rgb, None))
    torch.testing.assert_close(segmenter(torch.zeros_like(rgb), depth), segmenter(None, depth))
    segmenter.train()(rgb, depth).square().sum().backward()
    assert all(parameter.grad is not None for parameter in segmenter.parameters() if parameter.requires_grad)


@pytest.mark.parametrize("inputs", ["both", "colour", "depth"])
def test_every_trainable_parameter_gets_a_gradient_for_ddp(inputs):
    segmenter = create_tiny_segmenter(inputs=inputs)
    segmenter(*create_inputs(1)).sum().backward()
    assert not [name for name, weight in segmenter.named_parameters() if weight.requires_grad and weight.grad is None]


def test_get_input_size_is_idempotent():
    segmenter = create_tiny_segmenter("dinov2", side=315)
    assert segmenter.get_input_size((480, 640)) == (308, 420)
    for size in np.random.default_rng(0).integers(20, 3000, (300, 2)).tolist():
        input_size = segmenter.get_input_size(tuple(size))
        assert segmenter.get_input_size(input_size) == input_size


def test_config_starts_with_the_architecture_fields():
    expected = [field.name for field in fields(SegmenterSettings)]
    assert [field.name for field in fields(SegmenterConfig)][: len(expected)] == expected


def test_multi_scale_flip_and_sliding_inference_match_their_definitions():
    segmenter = create_tiny_segmenter()
    frames = SceneFrames(1, (48, 64))
    rgb = frames[0].rgb[None]
    depth = frames[0].depth[None]
    intrinsics = frames[0].intrinsics

    def predict_classes(**options):
        return next(segment_frames(segmenter, frames, "both", InferenceSettings(**options)))[1]

    def matches_argmax(actual, scores):
        return (actual == scores[0].argmax(0)).float().mean() > 0.999

    logits = segmenter(rgb, depth, intrinsics)
    flipped_logits = segmenter(rgb.flip(3), depth.flip(3), intrinsics).flip(3)
    scaled_logits = F.interpolate(
        segmenter.compute_coarse_logits(rgb, depth, intrinsics, 1.5), (48, 64), mode="bilinear"
    )
    assert matches_argmax(predict_classes(), logits)
    assert not matches_argmax(predict_classes(), flipped_logits)
    assert matches_argmax(predict_classes(flip=True), logits.softmax(1) + flipped_logits.softmax(1))
    assert matches_argmax(predict_classes(scales=[1, 1.5]), logits.softmax(1) + scaled_logits.softmax(1))

    segmenter.config.window = (48, 48)
    left_logits = segmenter(rgb[..., :48], depth[..., :48], intrinsics)
    right_logits = segmenter(rgb[..., 16:], depth[..., 16:], frames[0].crop_frame(0, 16, 48, 48).intrinsics)
    assert matches_argmax(predict_classes(sliding=True), F.pad(left_logits, (0, 16)) + F.pad(right_logits, (16, 0)))
    assert compute_window_starts(730, 480) == [0, 250]
    assert compute_window_starts(900, 300) == [0, 200, 400, 600]


@given(st.integers(1, 9), st.integers(1, 9), st.integers(2, 40), st.integers(2, 40))
def test_loss_reads_the_logits_that_inference_gives_at_its_pixels(height, width, label_height, label_width):
    logits = torch.randn(2, 3, height, width)
    dense = F.interpolate(logits, (label_height, label_width), mode="bilinear")
    expected = dense[..., LOSS_PIXELS, LOSS_PIXELS].permute(0, 2, 3, 1).flatten(0, 2)
    torch.testing.assert_close(sample_logits(logits, (label_height, label_width)), expected)


@pytest.mark.parametrize("side", [56, 70, 126])
@torch.no_grad()
def test_pixel_branch_stays_centred_at_any_input_size(side):
    """With symmetric kernels and no encoder features, a mirrored image must give mirrored logits."""
    segmenter = create_tiny_segmenter("dinov2", side)
    for name, parameter in segmenter.network.named_parameters():
        if name.startswith(("pyramid", "linear")):
            parameter.zero_()
        elif parameter.ndim == 4:
            parameter.copy_(parameter + parameter.flip(3))
    rgb = torch.rand(1, 3, side, side)
    torch.testing.assert_close(segmenter(rgb.flip(3)).flip(3), segmenter(rgb), atol=1e-3, rtol=0)


def crop_first_frame(frames, settings, seed, dropout=(0, 0, 1)):
    views = SegmentationViews(settings, DropoutMix(*dropout), 64, ROOM_CLASSES, frames)
    return views.crop_views([frames[0]], [np.random.default_rng(seed)])


@given(st.integers(0, 999))
def test_crops_keep_depth_labels_and_intrinsics_aligned(seed):
    frames = SceneFrames(2, (96, 128))
    settings = SegmentationViewSettings((64, 80), hazards=CorruptionSettings(0, 0, 0, 0, 0, 0, 0, 0))
    batch = crop_first_frame(frames, settings, seed)
    views = batch["views"]
    labels = batch["labels"][0]
    assert torch.equal(labels == IGNORED, views.depth[0, 0] == 0)
    floor = backproject_depth(views.depth, views.intrinsics)[0][:, labels == CLASS_NAMES.index("floor")].T
    if len(floor) > 50:
        assert torch.linalg.svdvals(floor - floor.mean(0))[-1] / len(floor) ** 0.5 < 0.02


def test_replacement_background_is_behind_the_foreground():
    frames = SceneFrames(4, (64, 64))
    batches = []
    for probability in (0, 1):
        corruptions = CorruptionSettings(background=probability, repaint=0, misregistration=probability, occlusion=0)
        batches.append(crop_first_frame(frames, SegmentationViewSettings((48, 48), (1, 1), hazards=corruptions), 1))
    before, after = (batch["views"] for batch in batches)
    foreground = before.depth == after.depth
    assert 0.1 < foreground.float().mean() < 0.9
    assert after.depth[~foreground].min() >= after.depth[foreground].max()
    assert torch.equal(before.rgb * foreground, after.rgb * foreground)
    assert torch.equal(*(batch["labels"] * foreground[0] for batch in batches))


@given(st.integers(0, 999))
def test_misregistration_shifts_only_depth_and_requires_both_modalities(seed):
    frames = SceneFrames(1, (64, 64))
    batches = []
    for probability in (0, 1):
        corruptions = CorruptionSettings(background=0, misregistration=probability, occlusion=0)
        settings = SegmentationViewSettings((60, 60), (1, 1), hazards=corruptions)
        batches.append(crop_first_frame(frames, settings, seed, (0.25, 0.25, 0.5)))
    before, after = batches
    assert torch.equal(before["labels"], after["labels"]) and torch.equal(before["views"].rgb, after["views"].rgb)
    depth, shifted_depth = (batch["views"].depth[0, 0].numpy() for batch in batches)
    matching_shifts = [
        shift
        for shift in product(range(-9, 10), repeat=2)
        if (ndimage.shift(depth, shift, order=0, mode="nearest") == shifted_depth).all()
    ]
    assert matching_shifts and ((0, 0) in matching_shifts) != bool(after["keep"].all())
    assert before["is_registered"].item() and after["is_registered"].item() != bool(after["keep"].all())


@given(st.integers(0, 999))
def test_repainting_changes_only_surfaces_beyond_the_distance(seed):
    frame = ObjectDataset("midway", 1, (128, 128), seed)[0]
    after = repaint_behind(frame, 4.5, np.random.default_rng(seed))
    background = frame.labels == 0
    assert torch.equal(after.rgb[:, ~background], frame.rgb[:, ~background]) and after.depth is frame.depth
    assert (after.rgb != frame.rgb).any(0)[background].float().mean() > 0.99
    regions = segment_surfaces(frame)
    foreground_counts = regions[~background].bincount(minlength=int(regions.max()) + 1)
    error_counts = foreground_counts.minimum(regions.flatten().bincount() - foreground_counts)
    assert len(regions.unique()) > 12 and error_counts.sum() < 0.08 * regions.numel()


@given(st.integers(0, 999), st.tuples(*[st.integers(8, 255)] * 3))
def test_repainting_is_independent_of_the_original_colour(seed, colour):
    results = []
    for levels in (colour, (255, 255, 255)):
        rgb = torch.tensor(levels, dtype=torch.uint8)[:, None, None].expand(3, 8, 8)
        results.append(repaint_behind(Frame("wall", rgb, torch.ones(1, 8, 8), ""), 0.5, np.random.default_rng(seed)))
    assert torch.equal(results[0].rgb, results[1].rgb)


@pytest.mark.parametrize("depth_m", [0.0, 2.0])
def test_constant_depth_is_one_surface(depth_m):
    frame = Frame("flat", torch.zeros(3, 20, 30, dtype=torch.uint8), torch.full((1, 20, 30), depth_m), "")
    assert len(segment_surfaces(frame).unique()) == 1


@given(st.floats(0.2, 5), st.integers(0, 999))
def test_position_encoding_matches_its_closed_form_and_ignores_holes(scale, seed):
    depth = (1 + torch.rand(1, 1, 6, 8, generator=torch.Generator().manual_seed(seed))) * (torch.arange(8) > 1)
    intrinsics = create_centred_intrinsics(6, 8)[None]
    valid_mask = depth[0, 0] > 0
    log_depth_score, camera_y = encode_position(depth * scale, intrinsics, None)[0]
    np.testing.assert_allclose(
        log_depth_score[valid_mask], zscore(depth[0, 0, valid_mask].log()).clip(-3, 3), atol=1e-3
    )
    torch.testing.assert_close(camera_y, backproject_depth(depth * scale, intrinsics)[0, 1].clamp(-3, 3))
    assert (
        not log_depth_score[~valid_mask].any()
        and not encode_position(depth, intrinsics, torch.tensor([[True, False]])).any()
    )


def test_format_version_1_run_loads_and_resumes(segmenters, tmp_path, capsys):
    run = shutil.copytree(segmenters / "both", tmp_path / "run")
    expected = rgbd_ssl.load_segmenter(segmenters / "both")
    expected.network.placement.weight.data.zero_()
    expected.network.adapter = None
    expected.config.gate = False
    for path in (run / "segmenter" / "model.safetensors", run / "state.safetensors"):
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if "placement" not in name and "adapter" not in name]  # noqa: SIM118
            tensors = {name: file.get_tensor(name).clone() for name in names}
            metadata = json.loads(file.metadata()["rgbd_ssl"])
        metadata = metadata | {"format_version": 1, "step": 118} if path.stem == "state" else {}
        save_file(tensors, path, {"rgbd_ssl": json.dumps(metadata)})
    config = run / "segmenter" / "config.json"
    config_values = json.loads(config.read_text()) | {"format_version": 1}
    del config_values["segmenter"]["adapter_rank"], config_values["segmenter"]["depth_kind"]
    for section in (config_values["encoder"], config_values["segmenter"]):
        del section["depth_unit"], section["depth_unit_source"]
    config.write_text(json.dumps(config_values))
    saved = yaml.safe_load((run / "config.yaml").read_text()) | {"format_version": 1}
    del saved["adapter"], saved["views"]["hazards"]["misregistration"]
    (run / "config.yaml").write_text(yaml.safe_dump(saved))
    rgb, depth = create_inputs(2)
    rgb[1] = 0
    assert torch.equal(rgbd_ssl.load_segmenter(run)(rgb, depth), expected(rgb, depth))
    run_script("downstream.segmentation", [f"--config={run}/config.yaml", f"--output={run}"])
    assert "after step 118" in capsys.readouterr().out


def test_trained_segmenter_reloads_with_the_reported_scores(segmenters, dataset, tmp_path):
    reported = json.loads((segmenters / "both" / "results.json").read_text())["scores"]
    segmenter = rgbd_ssl.load_segmenter(segmenters / "both")
    val = rgbd_ssl.open_dataset(dataset, "val")
    assert {inputs: evaluate(segmenter, val, inputs) for inputs in ("both", "depth", "colour")} == reported
    assert reported["both"]["pixel accuracy"] > 75
    cli.main(["evaluate", str(segmenters / "both"), str(dataset), f"--output={tmp_path}/scores.json"])
    assert json.loads((tmp_path / "scores.json").read_text())["mIoU"] == reported["both"]["mIoU"]


def test_predicted_masks_use_the_label_format(segmenters, dataset, tmp_path):
    cli.main(["predict", str(segmenters / "both"), str(dataset), "--split=val", f"--output={tmp_path}"])
    val = rgbd_ssl.open_dataset(dataset, "val")
    correct_masks = [
        np.array(Image.open(tmp_path / "masks" / f"{frame.id}.png")) == frame.labels.numpy() for frame in val
    ]
    expected = json.loads((segmenters / "both" / "results.json").read_text())["scores"]["both"]["pixel accuracy"]
    assert 100 * np.concatenate([mask.ravel() for mask in correct_masks]).mean() == pytest.approx(expected)
    assert len(list(tmp_path.glob("overlays/*.jpg"))) == len(val)
    (tmp_path / "masks" / "classes.txt").unlink()  # The masks are now indistinguishable from user labels.
    with pytest.raises(SystemExit, match="no predictions"):
        cli.main(["predict", str(segmenters / "both"), str(dataset), f"--output={tmp_path}"])


def test_colour_only_model_predicts_without_depth(segmenters, tmp_path):
    image = save_array(tmp_path / "a.png", SceneFrames(1, (48, 64))[0].rgb.permute(1, 2, 0))
    cli.main(["predict", str(segmenters / "colour"), str(image), f"--output={tmp_path}"])
    assert Image.open(tmp_path / "masks" / "a.png").size == (64, 48)
    with pytest.raises(SystemExit, match="trained on colour alone"):
        cli.main(["predict", str(segmenters / "colour"), str(image), "--inputs=depth"])


@pytest.mark.parametrize("inputs", ["both", "depth"])
def test_onnx_matches_torch_on_resized_and_black_images(inputs, segmenters, tmp_path):
    flags = [f"--inputs={inputs}", "--size", "45", "61"]
    cli.main(["export", str(segmenters / "both"), f"--onnx={tmp_path}/model.onnx", *flags])
    rgb, depth = create_inputs(2)
    rgb[1] = 0
    images = {"depth": depth} | ({"rgb": rgb} if inputs == "both" else {})
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(None, {name: image.numpy() for name, image in images.items()})
    expected = rgbd_ssl.load_segmenter(segmenters / "both")(**images)
    torch.testing.assert_close(torch.from_numpy(actual), expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "flags", "lr_factor"),
    [("dinov2", [], 0.8**12), ("dinov2", ["--optimiser.layer_decay=1"], 1), ("vit", [], 1)],
)
def test_default_layer_decay_applies_to_both_dinov2_patch_embeddings(kind, flags, lr_factor, dataset, tmp_path):
    encoder_directory = create_tiny_encoder(kind).save_pretrained(tmp_path / "start")
    settings = parse_settings(
        SegmentationSettings, build_segmenter_flags(dataset, encoder_directory, tmp_path / "run", *flags)
    )
    data = open_labelled_frames(settings)
    encoder = create_segmenter_encoder(settings, data.splits)
    settings = resolve_settings(settings, data.splits, encoder, len(data.train))
    segmenter = create_segmenter(settings, encoder, data)
    task = SegmentationTask(segmenter, torch.ones(9), settings.adapter)
    groups = create_optimiser(task, settings.optimiser).param_groups
    learning_rates = {parameter: group["peak_lr"] for group in groups for parameter in group["params"]}
    for embedding in (segmenter.encoder.backbone.embedding, segmenter.encoder.depth_embedding):
        assert learning_rates[embedding.proj.weight] == pytest.approx(lr_factor * settings.optimiser.lr, rel=0.02)


def test_train_segmenter_equals_the_script(dataset, export, tmp_path):
    run_script(
        "downstream.segmentation", build_segmenter_flags(dataset, export, tmp_path / "script", "--train.steps=2")
    )
    flags = build_segmenter_flags(dataset, export, tmp_path / "function", "--train.steps=2")
    actual = rgbd_ssl.load_segmenter(train_segmenter("segmentation", parse_settings(SegmentationSettings, flags)))
    expected = rgbd_ssl.load_segmenter(tmp_path / "script")
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert actual.config == expected.config
    assert torch.equal(actual.trained_frames, expected.trained_frames)


def test_script_defaults_to_generated_scenes(export, tmp_path, monkeypatch):
    monkeypatch.setattr("rgbd_ssl.scenes.sets.generate_scene_set.__defaults__", ((48, 48), (4, 2), 0))
    run_script("downstream.segmentation", build_segmenter_flags(None, export, tmp_path, "--train.steps=2"))
    assert rgbd_ssl.load_segmenter(tmp_path).config.class_names[:2] == ["background", "plain cube"]


@pytest.mark.parametrize("preset", ["seg_plain", "seg_standard"])
def test_baseline_presets_disable_modality_dropout_and_corruptions(preset):
    settings = parse_settings(SegmentationSettings, [f"--config={preset}"])
    assert settings.dropout.both == 1 and settings.views.hazards == CorruptionSettings(
        0, 0, 0, 0, misregistration=0, hue=0, occlusion=0
    )


def test_reliable_depth_preset_equals_what_an_earlier_run_migrates_to():
    settings = parse_settings(SegmentationSettings, ["--config=seg_reliable_depth"])
    expected = migrate_settings_v4({"views.hazards.light": settings.views.hazards.light})
    assert {name: getattr(settings.views.hazards, name.rpartition(".")[2]) for name in expected} == expected
