"""Continuing from a trained model, a frozen encoder, and evaluation during fine-tuning."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import build_segmenter_flags, create_inputs, create_tiny_encoder, read_metrics, run_script, save_array
from PIL import Image

import rgbd_ssl
from rgbd_ssl import cli
from rgbd_ssl.data.identity import DigestIndex, read_digests
from rgbd_ssl.detection.config import DetectorConfig
from rgbd_ssl.detection.detector import Detector
from rgbd_ssl.errors import InputError
from rgbd_ssl.finetuning.continuation import match_classes, transfer_weights
from rgbd_ssl.scenes import CLASS_NAMES
from rgbd_ssl.segmentation import Segmenter, SegmenterConfig
from rgbd_ssl.segmentation.run import load_starting_segmenter
from rgbd_ssl.segmentation.settings import SegmentationSettings
from rgbd_ssl.training import parse_settings

BRIEF_FLAGS = ["--train.steps=3", "--train.batch_size=2", "--train.precision=no"]
ZERO_LR_FLAGS = ["--train.steps=1", "--optimiser.lr=0", "--optimiser.head_lr=0"]


def run_task(script, data_path, output, *flags):
    run_script(f"downstream.{script}", [f"--data.path={data_path}", f"--output={output}", *BRIEF_FLAGS, *flags])
    return output


def read_results(run):
    return json.loads((run / "results.json").read_text())


@pytest.fixture(scope="module")
def frozen_run(dataset, export, tmp_path_factory):
    run = tmp_path_factory.mktemp("frozen")
    flags = [*BRIEF_FLAGS, "--freeze_encoder=true", "--eval.every=2"]
    run_script("downstream.segmentation", build_segmenter_flags(dataset, export, run, *flags))
    return run


def test_frozen_encoder_is_unchanged_while_the_head_trains(frozen_run, export):
    segmenter = rgbd_ssl.load_segmenter(frozen_run)
    expected = rgbd_ssl.load_encoder(export).state_dict()
    torch.testing.assert_close(segmenter.encoder.state_dict(), expected, rtol=0, atol=0)
    assert segmenter.network.adapter.up[0].any()


def test_periodic_scores_equal_final_scores_of_the_same_weights(frozen_run, dataset, export, tmp_path):
    entries = read_metrics(frozen_run)
    assert [entry["step"] for entry in entries if "eval/mIoU, depth" in entry] == [2]
    # Without a learning rate, the model at step 2 is the final one.
    flags = [f"--start.model={frozen_run}", *ZERO_LR_FLAGS, "--train.steps=3", "--eval.every=2"]
    run = run_task("segmentation", dataset, tmp_path, *flags)
    for inputs, scores in read_results(frozen_run)["scores"].items():
        assert read_metrics(run)[1][f"eval/mIoU, {inputs}"] == pytest.approx(scores["mIoU"])


def test_segmenter_continues_with_reordered_and_new_classes(frozen_run, dataset, tmp_path):
    relabelled = shutil.copytree(dataset, tmp_path / "data", ignore=shutil.ignore_patterns("train.txt", "val.txt"))
    class_names = ["cable", *(name.upper() for name in reversed(CLASS_NAMES))]
    (relabelled / "classes.txt").write_text("\n".join(class_names))
    for path in (relabelled / "labels").iterdir():
        labels = np.array(Image.open(path))
        labels = np.where(labels < len(CLASS_NAMES), len(CLASS_NAMES) - labels, labels).astype(np.uint8)
        labels[:8] = 0
        save_array(path, labels)
    flags = [f"--start.model={frozen_run}", *ZERO_LR_FLAGS, "--eval.held_out=0.5", "--encoder.drop_path=0.1"]
    run = run_task("segmentation", relabelled, tmp_path / "run", *flags)

    start, continued = map(rgbd_ssl.load_segmenter, (frozen_run, run))
    assert continued.config.class_names == class_names
    rgb, depth = create_inputs()
    for inputs in ((rgb, depth), (None, depth)):
        torch.testing.assert_close(continued(*inputs)[:, 1:].flip(1), start(*inputs))
    # Of the 4 frames that the first run did not train on, half are scored and half trained on.
    assert read_results(run)["scores"]["both"]["frame_count"] == 2
    is_trained = DigestIndex(continued.trained_frames).find_copies(read_digests(rgbd_ssl.open_dataset(relabelled)))
    assert is_trained.tolist() == [True] * 22 + [False] * 2

    run_task("segmentation", relabelled, run, f"--config={run}/config.yaml", "--train.steps=1")  # It is the same run.


def test_replaced_default_values_are_reported(frozen_run, capsys):
    default_width = SegmentationSettings().segmenter.width
    flags = [f"--start.model={frozen_run}", f"--segmenter.width={default_width}", "--segmenter.side=64"]
    settings, _ = load_starting_segmenter(parse_settings(SegmentationSettings, flags))
    output = capsys.readouterr().out
    assert settings.segmenter.width == 16 and f"segmenter.width 16 (not {default_width})" in output
    assert "segmenter.side" not in output and "inputs" not in output


def test_earlier_training_frames_are_never_scored(frozen_run, dataset, tmp_path):
    flags = [f"--start.model={frozen_run}", "--data.split=val", "--eval.split=train"]
    run = run_task("segmentation", dataset, tmp_path / "run", *flags)
    assert read_results(run)["scores"] == {}
    assert len(rgbd_ssl.load_segmenter(run).trained_frames) == 24
    with pytest.raises(SystemExit, match="eval.every is 1, but no frame can be scored"):
        run_task("segmentation", dataset, tmp_path / "other", *flags, "--eval.every=1")


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        ("segmentation", ["--segmenter.width=24"], "segmenter.width is 24, but start.model .* has 16"),
        ("segmentation", ["--encoder.name=dla34"], "encoder.name is dla34, but start.model"),
        ("segmentation", ["--inputs=depth"], "inputs is depth, but start.model .* has both"),
        ("segmentation", ["--freeze_encoder=true", "--optimiser.lr=0.1"], "freeze_encoder is true, but"),
        ("cube_rcnn", [], "holds a model of kind segmenter, not detector"),
        ("search", [], "the search does not support it"),
    ],
)
def test_conflicting_settings_are_rejected(script, flags, message, frozen_run, dataset, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run_task(script, dataset, tmp_path, f"--start.model={frozen_run}", *flags)


def test_duplicate_class_names_are_ambiguous():
    assert match_classes(["a", "a"], ["a", "a"]) == {0: 0, 1: 1}
    with pytest.raises(InputError, match="2 classes named 'A'"):
        match_classes(["A", "b"], ["a", "a"])


def test_comparison_model_keeps_the_logits_of_kept_classes():
    start, model = (
        Segmenter(None, SegmenterConfig("segformer_b0", 32, class_names=names, label_values=[0, 1])).eval()
        for names in (["a", "b"], ["b", "c"])
    )
    transfer_weights(start, model)
    rgb, _ = create_inputs(1)
    torch.testing.assert_close(model(rgb)[:, 0], start(rgb)[:, 1])


def test_detector_keeps_the_outputs_of_kept_classes_and_the_background():
    start, model = (
        Detector(
            create_tiny_encoder(),
            DetectorConfig(48, width=4, hidden=8, head="cube", class_names=names, category_ids=list(range(len(names)))),
        ).eval()
        for names in (["a", "b", "c"], ["c", "new", "a", "other"])
    )
    start.network.cube_head.size_priors.uniform_()
    transfer_weights(start, model)
    pooled = torch.randn(2, start.network.box_head.layers[0].in_features)
    expected_logits, expected_deltas = start.network.box_head(pooled)
    logits, deltas = model.network.box_head(pooled)
    torch.testing.assert_close(logits[:, [0, 2, 4]], expected_logits[:, [2, 0, 3]])
    torch.testing.assert_close(deltas[:, [0, 2]], expected_deltas[:, [2, 0]])
    rois = (pooled, torch.zeros(2, dtype=torch.int64), torch.tensor([[4.0, 4, 20, 30]] * 2))
    expected_cubes = start.network.cube_head(*rois, torch.tensor([2, 0]), torch.eye(3)[None], None)
    torch.testing.assert_close(
        model.network.cube_head(*rois, torch.tensor([0, 2]), torch.eye(3)[None], None), expected_cubes
    )


def test_detector_continues_on_a_renamed_class(export, tmp_path):
    cli.main(["scenes", str(tmp_path / "scenes"), "--count=2", "--size", "48", "64"])
    data_path = tmp_path / "scenes" / "Omni3D"
    flags = ["--detector.side=48", "--detector.width=8", "--detector.hidden=16", "--detector.rois=16"]
    flags += ["--detector.proposals=10", f"--encoder.name={export}", "--freeze_encoder=false"]
    first_run = run_task("cube_rcnn", data_path, tmp_path / "first", *flags)
    start = rgbd_ssl.load_detector(first_run)
    initial_weights = rgbd_ssl.load_encoder(export).state_dict()
    assert any(not torch.equal(tensor, initial_weights[name]) for name, tensor in start.encoder.state_dict().items())

    index = int((start.network.cube_head.size_priors != 1).any(1).nonzero()[0])
    for path in data_path.rglob("*.json"):
        path.write_text(path.read_text().replace(f'"{start.config.class_names[index]}"', '"pallet"'))
    flags = [f"--start.model={first_run}", "--optimiser.head_lr=0", "--eval.every=2"]
    run = run_task("cube_rcnn", data_path, tmp_path / "second", *flags)
    continued = rgbd_ssl.load_detector(run)
    assert continued.config.class_names[index] == "pallet" and continued.config.rois == 16
    is_kept = (continued.network.box_head.logits.weight == start.network.box_head.logits.weight).all(1)
    assert (~is_kept).nonzero().flatten().tolist() == [index]
    torch.testing.assert_close(continued.network.cube_head.size_priors, start.network.cube_head.size_priors)
    torch.testing.assert_close(continued.encoder.state_dict(), start.encoder.state_dict(), rtol=0, atol=0)
    assert read_metrics(run)[1]["eval/AP2D, both"] == pytest.approx(read_results(run)["scores"]["both"]["AP2D"])

    for flag, message in (
        ("--train.accumulation_steps=2", "DetectionTask is not a sum over frames"),
        ("--train.gradient_checkpointing=true", "the encoder is frozen"),
    ):
        with pytest.raises(SystemExit, match=message):
            run_task("cube_rcnn", data_path, run, *flags, flag)
