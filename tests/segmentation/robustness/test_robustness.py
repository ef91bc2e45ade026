import itertools
import json
import re
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import create_tiny_segmenter, run_script
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import rgbd_ssl
from rgbd_ssl import cli
from rgbd_ssl.augment.depth import compress_range
from rgbd_ssl.data import Frame
from rgbd_ssl.data.identity import merge_digests, read_digests
from rgbd_ssl.scenes import SceneFrames
from rgbd_ssl.scenes.objects import UNIT_M
from rgbd_ssl.scenes.sets import BASE_SET, DISTANCES, SCENE_SETS, ObjectDataset
from rgbd_ssl.segmentation import evaluate
from rgbd_ssl.segmentation.robustness import SweepSettings, as_candidate, measure_robustness
from rgbd_ssl.segmentation.robustness.candidates import load_candidates
from rgbd_ssl.segmentation.robustness.clutter import create_clutter_conditions, find_solid_components
from rgbd_ssl.segmentation.robustness.conditions import (
    blur_horizontally,
    cover_depth,
    create_frame_conditions,
    select_extremes,
)
from rgbd_ssl.segmentation.robustness.report import is_report
from rgbd_ssl.segmentation.robustness.samples import Sample, Target


def generate_frame(set_name, index=0, image_size=64):
    return ObjectDataset(set_name, 9, (image_size, image_size), 0)[index]


@given(st.floats(0.05, 1), st.floats(0, 1), st.integers(0, 99))
def test_range_compression_matches_thesis_formula_on_valid_pixels(ratio, offset_fraction, seed):
    generator = np.random.default_rng(seed)
    offset = offset_fraction * (1 - ratio)
    depth = generator.uniform(0.5, 8, (6, 7)) * (generator.random((6, 7)) > 0.3)
    near = depth[depth > 0].min()
    far = depth.max()
    expected = np.where(depth > 0, near + (far - near) * (ratio * (depth - near) / (far - near) + offset), 0)
    np.testing.assert_allclose(compress_range(torch.from_numpy(depth), ratio, offset), expected)


def test_condition_changes_only_its_modality():
    frame = generate_frame("coloured")
    frame.depth[:, :5] = 0
    for condition in create_frame_conditions()[1:]:
        (sample,) = condition.apply([Sample(0, frame, [])])
        assert torch.equal(sample.frame.rgb, frame.rgb) == (condition.modality == "depth"), condition.name
        assert torch.equal(sample.frame.depth, frame.depth) == (condition.modality == "colour"), condition.name
        moves_holes = condition.sweep in ("in place of depth", "depth rotation", "depth orientation")
        assert moves_holes or not sample.frame.depth[:, :5].any()


@given(st.integers(1, 9))
def test_motion_blur_matches_scipy_and_cover_is_the_nearest_surface(radius):
    frame = generate_frame("textured")
    expected = ndimage.uniform_filter1d(frame.rgb.double().numpy(), 2 * radius + 1)
    assert np.abs(blur_horizontally(frame.rgb, radius / 32).numpy() - expected)[..., radius:-radius].max() <= 0.501
    covered = cover_depth(frame.depth, radius / 64)
    assert (covered[..., :radius] == frame.depth.min() / 2).all()
    assert torch.equal(covered[..., radius:], frame.depth[..., radius:])


def test_select_extremes_keeps_outermost_levels():
    conditions = select_extremes(create_frame_conditions())
    actual = [condition.level for condition in conditions if condition.sweep in ("hue", "depth range", "holes")]
    assert actual == [-0.5, 0.5, 0.1, 0.75]


@given(st.integers(0, 99))
def test_solid_components_match_scipy_opening_and_closing(seed):
    mask = np.pad(ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(80, 80)), 5) > 0, 12)
    kernel = np.ones((5, 5))
    filtered_mask = ndimage.binary_closing(ndimage.binary_opening(mask, kernel, 2), kernel, 2)
    components, component_count = ndimage.label(filtered_mask, np.ones((3, 3)))
    large_labels = [label for label in range(1, component_count + 1) if (components == label).sum() >= 500]
    assert np.array_equal(find_solid_components(mask), np.isin(components, large_labels))


def test_clutter_replaces_only_pixels_behind_the_class():
    depth = torch.full((1, 60, 90), 4.0)
    labels = torch.zeros(60, 90, dtype=torch.int16)
    depth[:, 10:40, 10:40] = 2.0
    labels[10:40, 10:40] = 1
    # The next two components are below MIN_COMPONENT_PIXELS.
    depth[:, 50:55, 10:15] = 3.0
    labels[50:55, 10:15] = 1
    depth[:, 10:20, 60:70] = 1.0
    labels[10:20, 60:70] = 2
    original = Sample(0, Frame("a", torch.zeros(3, 60, 90).byte(), depth), [Target(labels)])
    control, cluttered = (list(condition.apply([original])) for condition in create_clutter_conditions(3))
    assert [target.class_index for target in control[0].targets] == [0, 1] and control[0].frame is original.frame
    frame = cluttered[1].frame
    (target,) = cluttered[1].targets
    assert torch.equal(frame.rgb.any(0), depth[0] > 2) and torch.equal(frame.depth[depth <= 2], depth[depth <= 2])
    assert 2 <= frame.depth[depth > 2].min() < frame.depth.max() <= 4.001
    assert torch.equal(target.labels, torch.where(depth[0] == 2, 1, 3).short())
    assert torch.equal(target.labels, control[0].targets[1].labels)


@pytest.mark.parametrize("index", range(3))
def test_scene_sets_differ_from_base_set_in_one_factor(index):
    base = generate_frame(BASE_SET, index)
    foreground = base.labels > 0
    for name, scene_set in SCENE_SETS.items():
        frame = generate_frame(name, index)
        if scene_set.sweep == "distance":
            near, far = UNIT_M * np.array(DISTANCES.get(name, (72.5, 77.5)))
            assert torch.equal(frame.rgb, base.rgb) and near - 0.45 < frame.depth[0][foreground].median() < far
            assert torch.equal(frame.depth[0][~foreground], base.depth[0][~foreground])
        elif scene_set.sweep == "background":
            assert torch.equal(frame.rgb * foreground, base.rgb * foreground) and not torch.equal(frame.rgb, base.rgb)
        else:
            assert not torch.equal(frame.rgb, base.rgb), name
        if scene_set.sweep.startswith(("light", "background")):
            assert torch.equal(frame.depth, base.depth)
        assert torch.equal(frame.labels, base.labels) == scene_set.sweep.startswith(("light", "background", "distance"))


def test_wall_has_lambertian_and_shadow_intensities():
    frame = generate_frame("light_angle_22", image_size=128)
    wall = frame.rgb[0][(frame.depth[0] - 5.5).abs() < 1e-4]
    expected = {round(255 * 0.92 * (0.35 + 0.65 * diffuse)) for diffuse in (np.cos(np.radians(22)), 0)}
    assert set(wall.tolist()) == expected


def segment_by_distance(rgb, depth):
    """Foreground logits from a depth threshold, which is exact on the base set."""
    near = ((depth > 0) & (depth < 4.3)).float()
    return torch.cat([1 - near, near], dim=1)


def segment_by_saturation(rgb, depth):
    coloured = (rgb.amax(1, keepdim=True) - rgb.amin(1, keepdim=True) > 0.02).float()
    return torch.cat([1 - coloured, coloured], dim=1)


class ForegroundDataset(ObjectDataset):
    def __init__(self, name):
        super().__init__(name, 3, (48, 48), 0)
        self.info.class_names = ["background", "<b>object</b>"]

    def read_frame(self, index):
        frame = super().read_frame(index)
        frame.labels = frame.labels.clamp(max=1)
        return frame


def test_resumed_sweep_reports_regret_against_best_baseline(tmp_path):
    call_counter = itertools.count(1)

    def segment_with_interrupt(rgb, depth):
        if next(call_counter) == 25:
            raise KeyboardInterrupt
        return segment_by_distance(rgb, depth)

    models = [
        as_candidate("<script>x", segment_with_interrupt, cache_key="1"),
        as_candidate("c", segment_by_saturation, "colour", cache_key="1"),
        as_candidate("d", segment_by_distance, "depth", cache_key="1"),
    ]
    arguments = ForegroundDataset(BASE_SET), tmp_path, SweepSettings(extremes=True), ForegroundDataset
    with pytest.raises(KeyboardInterrupt):
        measure_robustness(models, *arguments)
    cache_mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.glob("parts/*")}
    summary = measure_robustness(models, *arguments)
    assert len(cache_mtimes) > 20
    assert all(path.stat().st_mtime_ns == mtime for path, mtime in cache_mtimes.items())

    model, colour, depth = summary["models"]
    background_only_miou = 50 * float(
        torch.stack([frame.labels == 0 for frame in ForegroundDataset(BASE_SET)]).float().mean()
    )
    assert model["scores"]["clean"]["mIoU"] == colour["scores"]["distance: far"]["mIoU"] == 100
    assert (
        model["regret"]["missing: depth"] == pytest.approx(100 - background_only_miou)
        and "missing: depth" not in depth["scores"]
    )
    assert model["regret"]["background: coloured"] == 0 and model["regret"]["distance: far"] > 40
    assert model["regret"][model["worst_condition"]] == max(model["regret"].values())
    assert model["baselines"] == ["c", "d"]
    assert json.loads((tmp_path / "robustness.json").read_text())["models"] == summary["models"]

    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "<b>" not in page and "&lt;b&gt;object" in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    assert "Train × test: distance" in page and "depth rotation †" in page and "image/jpeg" in page
    assert """content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">""" in page
    assert is_report(tmp_path / "report.html")


def test_function_without_cache_key_is_rescored(tmp_path):
    def measure_clean_score(function):
        summary = measure_robustness(
            [as_candidate("a", function)], ForegroundDataset(BASE_SET), tmp_path, SweepSettings(sweeps=["missing"])
        )
        return summary["models"][0]["scores"]["clean"]["mIoU"]

    assert [
        measure_clean_score(segment_by_distance),
        measure_clean_score(lambda *inputs: -segment_by_distance(*inputs)),
    ] == [100, 0]
    with pytest.raises(ValueError, match="returns 5 channels"):
        measure_clean_score(lambda *inputs: F.pad(segment_by_distance(*inputs), (0, 0, 0, 0, 0, 3)))


def measure_missing_inputs(candidate, frames, directory, **options):
    return measure_robustness([candidate], frames, directory, SweepSettings(sweeps=["missing"], **options))


def test_functions_that_differ_only_without_colour_are_scored_separately(tmp_path):
    def invert_without_colour(rgb, depth):
        return segment_by_distance(rgb, depth) if rgb.any() else -segment_by_distance(rgb, depth)

    for function, expected in ((segment_by_distance, 100), (invert_without_colour, 0)):
        summary = measure_missing_inputs(as_candidate("a", function), ForegroundDataset(BASE_SET), tmp_path)
        assert summary["models"][0]["scores"]["missing: colour"]["mIoU"] == expected


def test_segmenter_cache_key_covers_weights_and_hooks(tmp_path):
    segmenter = create_tiny_segmenter(adapter_rank=2)
    frames = SceneFrames(2, (48, 64))

    def measure_segmenter():
        summary = measure_missing_inputs(as_candidate("a", segmenter), frames, tmp_path)
        return summary["seconds"]["forward"], summary["models"][0]["scores"]

    first_scores = measure_segmenter()[1]
    assert measure_segmenter() == (0, first_scores)
    for name, parameter in segmenter.named_parameters():
        if "adapter" in name:
            parameter.data.normal_()
    scores = measure_segmenter()[1]
    assert scores["clean"] == first_scores["clean"] and scores["missing: colour"] != first_scores["missing: colour"]
    assert scores["missing: colour"]["mIoU"] == pytest.approx(evaluate(segmenter, frames, "depth")["mIoU"], abs=0.1)
    segmenter.network.register_forward_hook(lambda *_: None)
    assert measure_segmenter()[0] > 0


def test_cache_key_covers_labels_and_scene_sets(tmp_path):
    class InvertedLabels(ForegroundDataset):
        def read_frame(self, index):
            frame = super().read_frame(index)
            frame.labels = 1 - frame.labels
            return frame

    def measure_scores(frames, scene_sets):
        candidate = as_candidate("a", segment_by_distance, cache_key="1")
        summary = measure_robustness([candidate], frames, tmp_path, SweepSettings(sweeps=["distance"]), scene_sets)
        return [summary["models"][0]["scores"][name]["mIoU"] for name in ("clean", "distance: far")]

    assert measure_scores(ForegroundDataset(BASE_SET), ForegroundDataset)[1] < 60
    assert measure_scores(ForegroundDataset(BASE_SET), lambda _: ForegroundDataset(BASE_SET)) == [100, 100]
    assert measure_scores(InvertedLabels(BASE_SET), ForegroundDataset)[0] == 0


def test_training_frames_are_excluded_and_conflicts_are_rejected(tmp_path):
    segmenter = create_tiny_segmenter()
    frames = SceneFrames(3, (48, 64))
    segmenter.trained_frames = merge_digests(read_digests(frames[:2]))
    candidate = as_candidate("a", segmenter)
    for include_trained, expected in ((False, 1), (True, 3)):
        summary = measure_missing_inputs(candidate, frames, tmp_path, include_trained=include_trained)
        assert (summary["frames"], summary["include_trained"]) == (expected, include_trained)
    with pytest.raises(ValueError, match="--labels.ignore is 0"):
        measure_missing_inputs(candidate, frames, tmp_path, ignore=0)
    with pytest.raises(ValueError, match="describe functions only"):
        as_candidate("a", segmenter, "colour")
    segmenter.config.depth_kind = "relative"
    with pytest.raises(ValueError, match="--data.depth_unit relative"):
        measure_missing_inputs(candidate, frames, tmp_path)
    (tmp_path / "report.html").write_text("<title>Robustness report</title>")
    with pytest.raises(ValueError, match="report.html exists"):
        measure_missing_inputs(candidate, frames, tmp_path)


def test_models_are_named_after_their_run(segmenters, tmp_path):
    run = shutil.copytree(segmenters / "depth", tmp_path / "segmenter")
    candidates = load_candidates([str(run), f"{segmenters}/colour/segmenter/"])
    assert [candidate.name for candidate in candidates] == ["segmenter", "colour"]


def test_script_compares_exports_and_functions(segmenters, dataset, tmp_path):
    source = f"import rgbd_ssl\nmodel = rgbd_ssl.load_segmenter({str(segmenters / 'both')!r})\n"
    (tmp_path / "custom.py").write_text(source + "def segment(rgb, depth):\n    return model(rgb, depth)\n")
    flags = [f"--data.path={dataset}", f"--output={tmp_path}", "--extremes", "--sweeps", "missing", "holes", "--model"]
    run_script("downstream.robustness", [*flags, *(segmenters / name for name in ("both", "colour", "depth"))])
    model = json.loads((tmp_path / "robustness.json").read_text())["models"][0]
    expected_scores = json.loads((segmenters / "both" / "results.json").read_text())["scores"]
    conditions = {"both": "clean", "colour": "missing: depth", "depth": "missing: colour"}
    assert model["baselines"] == ["colour", "depth"]
    for inputs, condition in conditions.items():
        assert model["scores"][condition]["mIoU"] == pytest.approx(expected_scores[inputs]["mIoU"], abs=0.1)

    run_script("downstream.robustness", [*flags, f"a={tmp_path}/custom.py:segment", f"a={segmenters}/both"])
    (model,) = json.loads((tmp_path / "robustness.json").read_text())["models"]
    assert model["repeats"] == 2 and model["scores"]["clean"]["spread"] < 0.5


def test_script_accepts_american_spelling_and_either_separator(tmp_path):
    (tmp_path / "custom.py").write_text("def segment(rgb, depth):\n    return rgb[:, :1].repeat(1, 2, 1, 1)\n")
    frames = ForegroundDataset(BASE_SET)
    flags = [f"--model=my_color={tmp_path}/custom.py:segment", f"--output={tmp_path}", "--sweeps=missing"]
    flags += ["--color_only", "my_color", "--data.path=frames", "--data.depth-unit=mm", "--include_trained"]
    with mock.patch("rgbd_ssl.downstream.robustness.open_test_frames", return_value=(frames, None)) as open_frames:
        run_script("downstream.robustness", flags)
    summary = json.loads((tmp_path / "robustness.json").read_text())
    selection = {"cameras": None, "subsample": None, "intrinsics": None, "assume_registered": False}
    open_frames.assert_called_once_with("frames", None, "mm", **selection)
    assert [(model["name"], model["inputs"]) for model in summary["models"]] == [("my_color", "colour")]
    assert summary["include_trained"]


def test_exported_scene_sets_match_generated_frames(tmp_path):
    cli.main(["scenes", str(tmp_path), "--sets", "--count=1", "--size", "32", "32"])
    assert {path.name for path in tmp_path.iterdir()} == set(SCENE_SETS)
    actual = rgbd_ssl.open_dataset(tmp_path / "far", "val")[0]
    expected = ObjectDataset("far", 1, (32, 32), 1)[0]
    assert torch.equal(actual.rgb, expected.rgb) and torch.equal(actual.labels, expected.labels)
    torch.testing.assert_close(actual.depth, expected.depth, atol=5.1e-4, rtol=0)
