"""Commands keep other files intact, score what they claim to, and apply or reject every option."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import create_colour, create_tiny_encoder, create_tiny_segmenter, save_array, write_dataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import rgbd_ssl
from rgbd_ssl.cli import main
from rgbd_ssl.data.frame import Subset
from rgbd_ssl.data.identity import merge_digests, read_digests
from rgbd_ssl.data.parallel import check_unreadable_count
from rgbd_ssl.detection.config import DetectorConfig
from rgbd_ssl.detection.detector import Detections, Detector
from rgbd_ssl.detection.inference import evaluate_detector, predict_boxes
from rgbd_ssl.errors import InputError, UnreadableFileError
from rgbd_ssl.outputs import MARKER_FILE, check_probe_output, replace_output_directory
from rgbd_ssl.scenes import CLASS_NAMES, SceneFrames
from rgbd_ssl.segmentation import InferenceSettings, evaluate
from rgbd_ssl.segmentation.evaluation import format_scores
from rgbd_ssl.segmentation.masks import predict_masks


def run_command(*arguments):
    main(list(map(str, arguments)))


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def create_detector():
    options = {"side": 48, "width": 16, "hidden": 16, "proposals": 5}
    config = DetectorConfig(**options, class_names=list(CLASS_NAMES), category_ids=list(range(len(CLASS_NAMES))))
    return Detector(create_tiny_encoder(), config).eval()


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    return create_tiny_segmenter().save_pretrained(tmp_path_factory.mktemp("segmenter"))


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return create_detector().save_pretrained(tmp_path_factory.mktemp("detector"))


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data", 4, val=2)


class DamagedFrames(Subset):
    def __init__(self, count, unreadable_indices):
        super().__init__(SceneFrames(count, (48, 64)), range(count))
        self.unreadable_indices = unreadable_indices

    def read_frame(self, index):
        if index in self.unreadable_indices:
            raise UnreadableFileError(f"Frame {index} is damaged.")
        return super().read_frame(index)


def test_file_outputs_replace_only_themselves(data, segmenter, export, tmp_path):
    run_command("scenes", tmp_path / "rooms", "--count=1", "--size", 48, 64)
    truth = tmp_path / "rooms/Omni3D/scenes_train.json"
    predictions = tmp_path / "predictions.json"
    predictions.write_text("[]")
    np.savez(tmp_path / "user.npz", features=np.ones(2), ids=np.ones(2))
    (tmp_path / "results.json").write_text('{"format_version": 1, "scores": {}}')
    (tmp_path / "user.onnx").write_text("Not a graph.")
    cases = [
        (("score", truth, predictions, "--output"), [truth, predictions], "score.json"),
        (("evaluate", segmenter, data, "--output"), [truth, tmp_path / "results.json", data], "evaluate.json"),
        (("inspect", data, "--output"), [data / "rgb/0000.png", truth], "sheet.png"),
        (("inspect", data, "--output"), [save_array(tmp_path / "photo.jpg", create_colour())], "sheet.jpg"),
        (("embed", export, data), [tmp_path / "user.npz"], "features.npz"),
        (("export", export, "--onnx"), [tmp_path / "user.onnx"], None),
    ]
    for command, other_paths, output_name in cases:
        expected = read_files(tmp_path)
        for path in other_paths:
            with pytest.raises(SystemExit, match=f"{path.name} exists and is not recognised"):
                run_command(*command, path)
        assert read_files(tmp_path) == expected
        if output_name:
            run_command(*command, tmp_path / output_name)
            run_command(*command, tmp_path / output_name)


@given(st.binary(min_size=1) | st.text(min_size=1).map(lambda text: f'"format_version"{text}'.encode()))
def test_arbitrary_content_is_not_probe_output(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "probe.json"
    path.write_bytes(content)
    with pytest.raises(InputError, match="not recognised"):
        check_probe_output(path)
    path.write_text('{"format_version": 1, "mIoU": {"both": 1.0}}')
    check_probe_output(path)


def test_predictions_replace_the_previous_run_whole(data, segmenter, detector, tmp_path):
    output = tmp_path / "output"
    run_command("predict", segmenter, data, "--split=train", "--output", output)
    (output / "notes.txt").write_text("notes")
    (output / "masks/.DS_Store").write_text("hidden")
    run_command("predict", segmenter, data, "--split=val", "--pictures=0", "--output", output)
    preserved = {MARKER_FILE, "notes.txt", "masks/.DS_Store"}
    assert set(read_files(output)) == preserved | {"masks/classes.txt", "masks/0002.png", "masks/0003.png"}
    predict_boxes(rgbd_ssl.load_detector(detector), SceneFrames(1, (48, 64)), output, "both", 0.5, 1)
    assert set(read_files(output)) == preserved | {"predictions.json", "pictures/000000.jpg"}


@pytest.mark.parametrize("name", ["masks/0000.png", "masks/user.png", "overlays/user.jpg"])
def test_added_or_edited_files_are_never_deleted(name, data, segmenter, tmp_path):
    command = "predict", segmenter, data, "--output", tmp_path / "output"
    run_command(*command)
    save_array(tmp_path / "output" / name, create_colour())
    expected = read_files(tmp_path)
    with pytest.raises(SystemExit, match=f"{name} was not written by rgbd-ssl"):
        run_command(*command)
    assert read_files(tmp_path) == expected


def test_outputs_without_a_marker_are_recognised(detector, tmp_path):
    """As written by 0.4.0."""
    frames = SceneFrames(2, (48, 64))
    predict_masks(create_tiny_segmenter(), frames, tmp_path, "both", InferenceSettings(), 2)
    (tmp_path / MARKER_FILE).unlink()
    model = rgbd_ssl.load_detector(detector)
    predict_boxes(model, frames, tmp_path, "both", 0.5, 2)
    (tmp_path / MARKER_FILE).unlink()
    predict_boxes(model, frames, tmp_path, "both", 0.5, 1)
    assert set(read_files(tmp_path)) == {MARKER_FILE, "predictions.json", "pictures/000000.jpg"}
    (tmp_path / MARKER_FILE).unlink()
    shutil.rmtree(tmp_path / "pictures")
    (tmp_path / "predictions.json").write_text('[\n{"image_id": 0, "category_id": 1}\n]\n')
    with pytest.raises(InputError, match="predictions.json was not written"):
        predict_boxes(model, frames, tmp_path, "both", 0.5, 1)


@pytest.mark.parametrize("failing_rename", range(1, 7))
def test_a_failure_at_any_rename_restores_the_previous_output(failing_rename, tmp_path, monkeypatch):
    def write_output(text):
        with replace_output_directory(tmp_path, ("a", "b"), lambda _: ()) as staging:
            for name in "ab":
                (staging / name).write_text(text)

    write_output("old")
    expected = read_files(tmp_path)
    original_rename = Path.rename
    sources = []

    def rename_or_fail(source, target):
        sources.append(source)
        if len(sources) == failing_rename:
            raise KeyboardInterrupt
        return original_rename(source, target)

    monkeypatch.setattr(Path, "rename", rename_or_fail)
    with pytest.raises(KeyboardInterrupt):
        write_output("new")
    assert read_files(tmp_path) == expected


def test_a_failed_or_concurrent_run_writes_nothing(tmp_path):
    arguments = tmp_path / "output", ("a",), lambda _: ()
    with pytest.raises(InputError, match="Another process"), replace_output_directory(*arguments) as staging:
        (staging / "a").write_text("first")
        with replace_output_directory(*arguments):
            pass
    assert not list(tmp_path.iterdir())


def test_predictions_never_join_a_dataset(data, segmenter):
    expected = read_files(data)
    image = data / "rgb/0000.png", "--depth", data / "depth/0000.png"
    for source, output in (((data,), data), ((data,), data / "labels"), (image, data)):
        with pytest.raises(SystemExit, match="holds a dataset's files"):
            run_command("predict", segmenter, *source, "--output", output)
    assert read_files(data) == expected
    for _ in range(2):
        run_command("predict", segmenter, data, "--output", data / "predictions")
    frames = rgbd_ssl.open_dataset(data)
    assert len(frames) == 4 and not frames.info.unpaired


def test_frame_ids_with_equal_paths_get_separate_files(tmp_path):
    class RenamedFrames(SceneFrames):
        def read_frame(self, index):
            return replace(super().read_frame(index).resize_frame((48, 64 + index)), id=("a:b", "a/b")[index])

    predict_masks(create_tiny_segmenter(), RenamedFrames(2, (48, 64)), tmp_path, "both", InferenceSettings(), 2)
    for name in ("masks/a/b{}.png", "overlays/a/b{}.jpg"):
        assert [Image.open(tmp_path / name.format(suffix)).width for suffix in ("", "~2")] == [64, 65]


def test_scores_count_only_readable_frames():
    segmenter = create_tiny_segmenter()
    scores = evaluate(segmenter, DamagedFrames(3, {1}))
    assert scores["frame_count"] == 2 and scores == evaluate(segmenter, SceneFrames(3, (48, 64))[[0, 2]])
    with pytest.raises(InputError, match="19 of the 20 frames"):
        evaluate(segmenter, DamagedFrames(20, range(19)))
    check_unreadable_count(196, 200, "data")
    with pytest.raises(InputError):
        check_unreadable_count(195, 200, "data")


def test_unreadable_frames_are_not_detector_misses(tmp_path):
    frames = DamagedFrames(3, {1})
    truth = frames.get_annotations()
    detector = create_detector()

    def detect_ground_truth(*_):
        for rows in map(truth.get_object_rows, (0, 2)):
            bounds = torch.from_numpy(truth.objects["bounds"][rows].copy())
            yield Detections(truth.get_boxes(rows), torch.ones(len(bounds)), bounds)

    detector.forward = detect_ground_truth
    scores = evaluate_detector(detector, frames)
    assert (scores["AP3D"], scores["frame_count"]) == (pytest.approx(100), 2)
    assert predict_boxes(detector, frames, tmp_path, "both", 0.5, 0) == ["000000", "000002"]
    with pytest.raises(InputError, match="19 of the 20 frames"):
        evaluate_detector(create_detector(), DamagedFrames(20, range(19)))


def test_a_detector_needs_a_known_depth_unit(data, detector, tmp_path):
    command = "predict", detector, data, "--split=val", "--intrinsics=50,50,32,24", "--output", tmp_path / "output"
    with pytest.raises(SystemExit, match="Pass --depth-unit mm"):
        run_command(*command)
    run_command(*command, "--depth-unit=mm")
    run_command(*command, "--inputs=colour")


def test_commands_check_and_print_the_depth_unit(data, tmp_path, capsys):
    segmenter = create_tiny_segmenter()
    encoder = create_tiny_encoder()
    for model, name in ((segmenter, "segmenter"), (encoder, "encoder")):
        model.config.depth_kind = "metric"
        model.config.depth_unit = "1/4000 m"
        model.config.depth_unit_source = "specified"
        model.save_pretrained(tmp_path / name)
    for command in (
        ("predict", tmp_path / "segmenter", data, "--output", tmp_path / "output"),
        ("evaluate", tmp_path / "segmenter", data),
        ("embed", tmp_path / "encoder", data, tmp_path / "features.npz"),
    ):
        with pytest.raises(SystemExit, match="--depth-unit 4000"):
            run_command(*command)
        run_command(*command, "--inputs=colour")
        capsys.readouterr()
        run_command(*command, "--depth-unit=4000")
        printed = capsys.readouterr().out
        assert "1/4000 m" in printed and "specified" in printed


def test_evaluate_excludes_training_frames(data, tmp_path):
    segmenter = create_tiny_segmenter()
    segmenter.trained_frames = merge_digests(read_digests(rgbd_ssl.open_dataset(data)[:3]))
    command = "evaluate", segmenter.save_pretrained(tmp_path / "model"), data, "--output", tmp_path / "scores.json"
    for flags, expected in (((), (1, False)), (("--include-trained",), (2, True)), (("--split=train",), (2, True))):
        run_command(*command, *flags)
        scores = json.loads((tmp_path / "scores.json").read_text())
        assert (scores["frame_count"], scores["include_trained"]) == expected


def test_options_without_effect_are_rejected(data, segmenter, detector, export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image = data / "rgb/0000.png", "--inputs=colour"
    for command, options in (
        (("predict", detector, data), ["--flip", "--sliding", "--scales=2"]),
        (("evaluate", detector, data), ["--flip"]),
        (("predict", segmenter, data), ["--min-score=0"]),
        (("predict", segmenter, *image), ["--split=val", "--depth-unit=mm", "--depth=a.png", "--intrinsics=9,9,4,3"]),
        (("export", export, "--timm=timm"), ["--inputs=depth", "--intrinsics", "--size 32 32"]),
        (("push", segmenter, "owner/name"), ["--with-picture"]),
    ):
        for option in options:
            with pytest.raises(SystemExit, match=f"{option.split()[0].partition('=')[0]} has no effect"):
                run_command(*command, *option.split())
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_terminal_tables_print_names_verbatim():
    scores = {"mIoU": 1.0, "mean accuracy": 1.0, "pixel accuracy": 1.0}
    assert "cup (tall) & 'lid'" in format_scores(
        {"both": scores | {"per_class": [{"name": "cup (tall) & 'lid'", "IoU": 1.0}]}}
    )
