import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import TINY, create_tiny_encoder, read_metrics, run_script
from safetensors.torch import load_file

import rgbd_ssl
from rgbd_ssl import cli
from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.data.annotations import FrameBoxes, derive_annotations
from rgbd_ssl.detection.config import DetectorConfig
from rgbd_ssl.detection.detector import Detector
from rgbd_ssl.detection.points.losses import RoomTargets, assign_cells
from rgbd_ssl.detection.settings import DetectionSettings, resolve_head, resolve_side
from rgbd_ssl.detection.task import DetectionTask
from rgbd_ssl.detection.views import DetectionViews, DetectionViewSettings, sample_repeated_images
from rgbd_ssl.encoders import DropoutMix
from rgbd_ssl.geometry.boxes import Boxes
from rgbd_ssl.geometry.cameras import create_centred_intrinsics
from rgbd_ssl.geometry.symmetries import Cuboids
from rgbd_ssl.scenes import CLASS_NAMES, SceneFrames
from rgbd_ssl.scenes.export import export_frames
from rgbd_ssl.training.task import Progress

SCENES = SceneFrames(3, (60, 80), tilted=0.5)
FLAGS = ["--detector.side=48", "--detector.width=32", "--detector.hidden=64", "--detector.queries=9"]
FLAGS += ["--train.batch_size=2", "--train.precision=no"]


@pytest.fixture(scope="module")
def tabletop(tmp_path_factory):
    """Generated rooms at a tenth of their size, so under a metre away."""
    directory = tmp_path_factory.mktemp("tabletop")
    export_frames({"train": SceneFrames(2, (48, 64), 0, 0.5), "val": SceneFrames(1, (48, 64), 1)}, directory)
    frames = []
    for split, scenes in (("train", SceneFrames(2, (48, 64), 0, 0.5)), ("val", SceneFrames(1, (48, 64), 1))):
        for frame in scenes:
            rows = zip(
                frame.boxes.centres / 10,
                frame.boxes.sizes / 10,
                frame.boxes.rotations,
                frame.boxes.classes,
                strict=True,
            )
            boxes = [
                {
                    "center": centre.tolist(),
                    "size": size.tolist(),
                    "R": rotation.tolist(),
                    "category": CLASS_NAMES[index],
                }
                for centre, size, rotation, index in rows
            ]
            name = f"{split}_{frame.id}.png"
            frames.append({"rgb": f"rgb/{name}", "depth": f"depth/{name}", "split": split, "boxes": boxes})
    for path in directory.glob("*.txt"):
        path.unlink()
    (directory / "boxes.json").write_text(
        json.dumps({"K": frame.intrinsics.tolist(), "depth_scale": 10_000, "frames": frames})
    )
    return directory


def train_detector(data, encoder, output, *flags):
    run_script(
        "downstream.cube_rcnn",
        [f"--data.path={data}", f"--encoder.name={encoder}", f"--output={output}", *FLAGS, *flags],
    )
    return rgbd_ssl.load_detector(output)


@pytest.fixture(scope="module")
def trained_run(tabletop, export, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    train_detector(
        tabletop,
        export,
        directory,
        "--train.steps=120",
        "--views.variants=2",
        "--views.zoom=[1,1]",
        "--optimiser.head_lr=5e-3",
    )
    return directory


def create_detector(kind="vit", **options):
    config = DetectorConfig(
        side=48, width=16, hidden=16, queries=6, class_names=list(CLASS_NAMES), category_ids=list(range(9)), **options
    )
    return Detector(create_tiny_encoder(kind), config)


def create_batch(detector, **options):
    views = DetectionViews(DetectionViewSettings(**options), detector.config, SCENES, SCENES.get_annotations())
    return views, views.crop_views(list(SCENES), [np.random.default_rng(seed) for seed in range(3)])


def test_default_head_fits_tabletop_boxes(trained_run, tabletop):
    detector = rgbd_ssl.load_detector(trained_run)
    assert detector.config.head == "points" and 0.02 < detector.network.head.length_unit < 0.3
    scores = rgbd_ssl.detection.inference.evaluate_detector(detector, rgbd_ssl.open_dataset(tabletop, "train"))
    assert scores["AP3D"] > 40


def test_detections_scale_with_the_scene(trained_run, tabletop):
    detector = rgbd_ssl.load_detector(trained_run)
    frame = rgbd_ssl.open_dataset(tabletop, "train")[0]
    head = detector.network.head
    features = detector.extract_features(frame.rgb[None], None, frame.intrinsics)
    (expected,) = detector.network.detect_objects(features, frame.depth[None], frame.intrinsics[None], frame.size)
    head.length_unit *= 16
    head.log_depth_prior += np.log(16)
    (actual,) = detector.network.detect_objects(features, 16 * frame.depth[None], frame.intrinsics[None], frame.size)
    torch.testing.assert_close(actual.boxes.corners()[:3], 16 * expected.boxes.corners()[:3], atol=1e-2, rtol=0)


def test_onnx_detections_match_pytorch(trained_run, tabletop, tmp_path):
    cli.main(["export", str(trained_run), f"--onnx={tmp_path}/detector.onnx"])
    frame = rgbd_ssl.open_dataset(tabletop, "train")[0]
    inputs = {"rgb": frame.rgb[None] / 255, "depth": frame.depth[None], "intrinsics": frame.intrinsics[None]}
    session = onnxruntime.InferenceSession(tmp_path / "detector.onnx")
    centres, scores = session.run(["centres", "scores"], {name: tensor.numpy() for name, tensor in inputs.items()})
    (expected,) = rgbd_ssl.load_detector(trained_run)(**inputs)
    assert scores[:3] == pytest.approx(expected.scores[:3].numpy(), abs=1e-3)
    assert centres[:3] == pytest.approx(expected.boxes.centres[:3].numpy(), abs=1e-3)


def test_cells_are_assigned_by_their_point_or_else_by_their_ray():
    centres = torch.tensor([[[0.0, 0, 4], [0, 0, 4], [0, 0, 2], [9, 9, 9]]])
    boxes = Cuboids(
        centres, torch.tensor([4.0, 1, 0.2, 30])[None, :, None].expand(1, 4, 3), torch.eye(3).expand(1, 4, 3, 3)
    )
    targets = RoomTargets(boxes, torch.tensor([[0, 1, 2, -1]]), torch.zeros(1, 1, 4))
    points = torch.tensor([[[1.5, 0, 4], [0, 0, 4], [5, 0, 4], [0, 0, 9], [20, 0, 9]]])
    indices, surface_points = assign_cells(points, torch.tensor([[True, True, True, False, False]]), targets)
    assert indices.tolist() == [[0, 1, -1, 0, -1]]
    assert surface_points[0, 3].tolist() == pytest.approx([0, 0, 2 - 0.03 * 4], abs=1e-4)


@pytest.mark.parametrize("kind", TINY)
def test_trainable_parameters_get_gradients_with_and_without_boxes_or_depth(kind):
    task = DetectionTask(create_detector(kind), DropoutMix())
    views, batch = create_batch(task.detector)
    batch = views.augment_batch(batch)
    empty_targets = batch["targets"]._replace(classes=torch.full_like(batch["targets"].classes, -1))
    empty_views = batch["views"]._replace(depth=0 * batch["views"].depth)
    for changes in ({}, {"targets": empty_targets, "views": empty_views}):
        task.train().zero_grad()
        task(batch | changes)[0].backward()
        for name, parameter in task.named_parameters():
            assert not parameter.requires_grad or parameter.grad.isfinite().all(), name


@pytest.mark.parametrize("kind", ["dinov2", "swin"])
def test_cached_features_equal_the_encoders(kind):
    detector = create_detector(kind)
    detector.encoder.requires_grad_(False)
    views, batch = create_batch(detector, variants=4, zoom=(1, 1))
    task = DetectionTask(detector, DropoutMix(), views.augment_batch)
    inputs = views.augment_batch(batch)["views"]
    expected = detector.extract_features(*inputs[:3], task.dropout.sample_keep_mask(inputs.random_values[:, 0]))
    task.begin_step(dict(batch), Progress(0, 1))
    detector.encoder.backbone.forward = None  # A second pass must not encode.
    task.begin_step(batch, Progress(0, 1))
    torch.testing.assert_close(batch["features"], expected, atol=5e-3, rtol=1e-3)


def test_frames_without_boxes_are_background():
    annotations = SCENES.get_annotations()
    annotations.objects["unreliable"] = annotations.objects["image"] == 1
    assert 1 in sample_repeated_images(annotations, 0, 0, DetectionViewSettings().empty_frames)


def test_head_and_side_follow_the_data():
    def parse_flags(*flags):
        return parse_settings(DetectionSettings, ["--data.path=boxes", *flags])

    frame = SCENES[0]
    sparse_frame = rgbd_ssl.Frame("", frame.rgb, frame.depth * (torch.rand_like(frame.depth) < 0.05))
    assert resolve_head(parse_flags(), [frame]) == "points" and resolve_head(parse_flags(), [sparse_frame]) == "cube"
    for flag in ("--inputs=colour", "--detector.distance=virtual", "--config=cube_paper"):
        assert resolve_head(parse_flags(flag), [frame]) == "cube"
    with pytest.raises(ValueError, match=r"detector\.rois is 8, which needs detector\.head cube"):
        parse_flags("--detector.head=points", "--detector.rois=8")
    for size, expected in ((0.5, 224), (0.1, 336), (0.05, 448)):  # 100 pixels of 800 need a side of 42 × 8.
        boxes = Boxes(
            torch.tensor([[0.0, 0, 1]]), torch.tensor([[size, size, 1e-9]]), torch.eye(3)[None], torch.zeros(1)
        )
        intrinsics = create_centred_intrinsics(800, 800, 2 * np.degrees(np.arctan(0.401)))
        assert (
            resolve_side(parse_flags(), derive_annotations("", ["a"], [FrameBoxes((800, 800), intrinsics, boxes)]))
            == expected
        )


def test_self_training_continues_a_detector_and_resumes_exactly(trained_run, tabletop, export, tmp_path):
    export_frames({"train": SceneFrames(3, (48, 64), 7)}, tmp_path / "frames")
    (tmp_path / "frames/depth_scale.txt").write_text("10000")
    flags = [
        f"--unlabelled.path={tmp_path}/frames",
        f"--start.model={trained_run}",
        "--train.steps=6",
        "--views.variants=2",
    ]
    name = create_tiny_encoder().config.name
    expected = train_detector(tabletop, name, tmp_path / "run", *flags, "--eval.include_pretrained=true").state_dict()
    assert load_file(tmp_path / "run/teacher/pseudo_boxes.safetensors")["frames"][:, 0].tolist() == [0, 1, 2]
    assert len(rgbd_ssl.load_detector(tmp_path / "run").trained_frames) == 5
    shutil.copytree(
        tmp_path / "run",
        tmp_path / "resumed",
        ignore=lambda directory, _: ["state.safetensors"] * directory.endswith("run"),
    )
    actual = train_detector(tabletop, name, tmp_path / "resumed", *flags, "--eval.include_pretrained=true").state_dict()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_collapse_is_reported_and_the_default_avoids_it(tabletop, trained_run, export, tmp_path, capsys):
    assert "warning" not in json.loads((trained_run / "results.json").read_text())
    train_detector(tabletop, export, tmp_path, "--train.steps=10", "--optimiser.lr=0.3", "--train.log_every=1")
    assert "features collapsed" in json.loads((tmp_path / "results.json").read_text())["warning"]
    assert "--freeze_encoder true" in capsys.readouterr().out and read_metrics(tmp_path)[-1]["feature_rank"] > 0
