import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import build_segmenter_flags, read_metrics, run_script, save_array
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

import rgbd_ssl
from rgbd_ssl.data.classes import Classes
from rgbd_ssl.data.identity import DigestIndex, read_digests
from rgbd_ssl.finetuning.unlabelled import exclude_held_out_neighbours
from rgbd_ssl.geometry.cameras import create_centred_intrinsics
from rgbd_ssl.scenes import CLASS_NAMES, SceneFrames
from rgbd_ssl.segmentation import pseudo_labels
from rgbd_ssl.segmentation.refinement import refine_probabilities


@pytest.fixture
def partly_labelled(dataset, tmp_path):
    """Frames 0 to 7 of the 20 training frames have labels, as do the 4 validation frames."""
    root = shutil.copytree(dataset, tmp_path / "frames")
    for index in range(8, 20):
        (root / f"labels/{index:04d}.png").unlink()
    return root


def train_segmenter(data, export, output, *flags):
    run_script("downstream.segmentation", build_segmenter_flags(data, export, output, "--train.steps=6", *flags))
    return output


def find_trained_indices(run, frames):
    trained_frames = rgbd_ssl.load_segmenter(run).trained_frames
    return np.flatnonzero(DigestIndex(trained_frames).find_copies(read_digests(frames))).tolist()


def read_weights(run):
    return load_file(run / "segmenter/model.safetensors")


def test_unlabelled_frames_are_used_by_default(partly_labelled, export, tmp_path):
    frames = rgbd_ssl.open_dataset(partly_labelled)
    run = train_segmenter(partly_labelled, export, tmp_path / "run")
    assert find_trained_indices(run, frames) == list(range(20))
    assert len(list((run / "teacher/pseudo_labels").iterdir())) == 12
    assert [read_metrics(directory)[-1]["step"] for directory in (run / "teacher", run)] == [1, 5]
    assert json.loads((run / "results.json").read_text())["scores"]["both"]["frame_count"] == 4
    supervised = train_segmenter(partly_labelled, export, tmp_path / "supervised", "--unlabelled.fraction=0")
    assert find_trained_indices(supervised, frames) == list(range(8)) and not (supervised / "teacher").exists()


def test_further_frames_exclude_scored_frames_and_ignore_labels(dataset, export, tmp_path):
    frames = rgbd_ssl.open_dataset(dataset)
    (tmp_path / "few.txt").write_text("0000\n0001\n0002\n")
    mislabelled = shutil.copytree(dataset, tmp_path / "mislabelled")
    for path in (mislabelled / "labels").iterdir():
        save_array(path, np.full_like(np.asarray(Image.open(path)), 200))
    runs = [
        train_segmenter(
            dataset,
            export,
            tmp_path / f"run_{source.name}",
            f"--data.split={tmp_path}/few.txt",
            f"--unlabelled.path={source}",
            "--unlabelled.split=all",
        )
        for source in (dataset, mislabelled)
    ]
    assert find_trained_indices(runs[0], frames) == list(range(20))
    assert len(list((runs[0] / "teacher/pseudo_labels").iterdir())) == 17
    torch.testing.assert_close(*map(read_weights, runs), rtol=0, atol=0)


def test_interrupted_labelling_resumes_exactly_and_rejects_changed_frames(
    partly_labelled, export, tmp_path, monkeypatch
):
    expected = train_segmenter(partly_labelled, export, tmp_path / "expected")
    predict_pseudo_labels = pseudo_labels.PseudoLabeller.predict_labels
    labelled_ids = []

    def predict_or_interrupt(labeller, frames):
        labelled_ids.append(frames[0].id)
        if len(labelled_ids) == 5:
            raise KeyboardInterrupt
        return predict_pseudo_labels(labeller, frames)

    monkeypatch.setattr(pseudo_labels.PseudoLabeller, "predict_labels", predict_or_interrupt)
    with pytest.raises(SystemExit):
        train_segmenter(partly_labelled, export, tmp_path / "run")
    path = partly_labelled / "rgb/0012.png"
    content = path.read_bytes()
    save_array(path, 255 - np.asarray(Image.open(path)))
    with pytest.raises(SystemExit, match="unlabelled frames changed"):
        train_segmenter(partly_labelled, export, tmp_path / "run")
    path.write_bytes(content)
    actual = train_segmenter(partly_labelled, export, tmp_path / "run")
    assert len(labelled_ids) == 13
    torch.testing.assert_close(read_weights(actual), read_weights(expected), rtol=0, atol=0)


def test_neighbours_of_held_out_frames_are_excluded():
    class Videos(SceneFrames):
        def get_recording(self, index):
            return str(index // 10)

    frames = Videos(40)
    kept = exclude_held_out_neighbours(frames, frames[[0, 2, 25]], frames[[8, 13]])
    assert kept.indices.tolist() == [*range(5), *range(20, 40)]


def test_a_further_split_excludes_neighbours_of_held_out_frames(dataset, export, tmp_path):
    root = shutil.copytree(dataset, tmp_path / "frames")
    for name in ("train.txt", "val.txt"):
        (root / name).unlink()
    (root / "few.txt").write_text("\n".join(f"{index:04d}" for index in range(0, 24, 3)))
    run = train_segmenter(root, export, tmp_path / "run", "--data.split=few", "--unlabelled.split=all")
    # Frame 21 is held out, and frames 20, 22 and 23 are nearest to it.
    assert find_trained_indices(run, rgbd_ssl.open_dataset(root)) == list(range(20))


@given(st.integers(1, 60), st.integers(1, 60), st.floats(0.05, 0.95))
def test_dataset_has_every_frame_in_the_requested_ratio(labelled_count, unlabelled_count, fraction):
    frames = SceneFrames(120)
    classes = Classes(list(CLASS_NAMES), list(range(len(CLASS_NAMES))), 255)
    mixed = pseudo_labels.SelfTrainingDataset(
        frames[:labelled_count], classes, frames[60 : 60 + unlabelled_count], None, fraction
    )
    ids = [int(mixed.get_frame_id(index)) for index in range(len(mixed))]
    assert len(set(ids)) == labelled_count + unlabelled_count
    assert sum(frame_id >= 60 for frame_id in ids) == pytest.approx(fraction * len(ids), abs=1)


def test_second_teacher_labels_better_than_an_untrained_first_one(dataset, export, segmenters, tmp_path):
    """After one step at a learning rate of 0, the first teacher knows nothing."""
    teacher = rgbd_ssl.load_segmenter(segmenters / "both").encoder.save_pretrained(tmp_path / "encoder")
    ids = (dataset / "train.txt").read_text().split()
    (tmp_path / "labelled.txt").write_text("\n".join(ids[:16]))
    flags = [f"--data.split={tmp_path}/labelled.txt", "--unlabelled.split=train"]
    flags += ["--linear_init=false", "--optimiser.head_lr=1e-9", "--train.steps=2", f"--unlabelled.teacher={teacher}"]
    run = train_segmenter(dataset, export, tmp_path / "run", *flags)
    frames = rgbd_ssl.open_dataset(dataset, "train")[16:]
    classes = rgbd_ssl.load_segmenter(run).classes
    mixed = pseudo_labels.SelfTrainingDataset(frames, classes, frames, run / "teacher/pseudo_labels", 0.5)
    expected, actual = torch.cat([mixed.classes.encode_labels(frame).flatten() for frame in mixed]).chunk(2)
    assert (actual >= 0).float().mean() > 0.1 and (actual == expected)[actual >= 0].float().mean() > 0.5


def test_pseudo_labels_of_a_trained_teacher_match_the_ground_truth(dataset, segmenters, tmp_path):
    teacher = rgbd_ssl.load_segmenter(segmenters / "both")
    frames = rgbd_ssl.open_dataset(dataset, "val")
    labeller = pseudo_labels.PseudoLabeller(teacher, torch.ones(len(CLASS_NAMES)))
    pseudo_labels.write_pseudo_labels(labeller, frames, range(len(frames)), tmp_path)
    mixed = pseudo_labels.SelfTrainingDataset(frames, teacher.classes, frames, tmp_path, 0.5)
    labels = [mixed.classes.encode_labels(frame).flatten() for frame in mixed]
    expected = torch.cat([frame.labels.flatten() for frame in frames]).short()
    assert torch.equal(torch.cat(labels[:4]), expected)
    actual = torch.cat(labels[4:])
    assert (actual >= 0).float().mean() > 0.5 and (actual == expected)[actual >= 0].float().mean() > 0.75


@given(st.sampled_from(["colour", "depth"]), st.floats(0.1, 10), st.integers(1, 3))
def test_refinement_moves_a_boundary_to_the_edge(modality, distance_m, error_width):
    is_right = (torch.arange(48) >= 24).expand(1, 1, 32, 48)
    is_predicted = (torch.arange(48) >= 24 + error_width).expand(1, 1, 32, 48).float()
    rgb = is_right.float().expand(1, 3, -1, -1) if modality == "colour" else None
    depth = distance_m * (1 + is_right.float()) if modality == "depth" else None
    probabilities = torch.cat([1 - is_predicted, is_predicted], dim=1)
    refined = refine_probabilities(probabilities, rgb, depth, create_centred_intrinsics(32, 48)[None])
    torch.testing.assert_close(refined.sum(1), torch.ones(1, 32, 48))
    mismatched_columns = (refined.argmax(1, keepdim=True) != is_right).any(2).flatten().nonzero().flatten()
    # The normals next to a depth edge belong to neither surface.
    assert set(mismatched_columns.tolist()) <= ({24, 25} if modality == "depth" else set())


def test_refinement_treats_holes_as_missing_depth():
    frame = replace(SceneFrames(1, (32, 48))[0], depth=torch.zeros(1, 32, 48))
    arguments = torch.rand(1, 3, 32, 48).softmax(1), frame.rgb[None] / 255
    intrinsics = frame.intrinsics[None]
    actual = refine_probabilities(*arguments, frame.depth[None], intrinsics)
    torch.testing.assert_close(actual, refine_probabilities(*arguments, None, intrinsics))
