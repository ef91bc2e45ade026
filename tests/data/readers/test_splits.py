"""Split selection, and frame identity by content."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import build_segmenter_flags, run_recipe, run_script, save_array, write_dataset

import rgbd_ssl
from rgbd_ssl import cli, open_dataset
from rgbd_ssl.data.identity import DigestIndex, read_digests
from rgbd_ssl.data.readers.registry import open_for_scoring
from rgbd_ssl.training.datasets import DataSettings, open_training_split


def write_frames(root, *frame_ids):
    for index, frame_id in enumerate(frame_ids):
        directory, _, name = frame_id.rpartition("/")
        generator = np.random.default_rng(index)
        save_array(root / directory / "rgb" / f"{name}.png", generator.integers(256, size=(6, 8, 3), dtype=np.uint8))
        save_array(root / directory / "depth" / f"{name}.png", generator.integers(1000, 2000, (6, 8), dtype=np.uint16))
    return root


def list_ids(frames):
    return sorted(frame.id for frame in frames)


def list_training_ids(path, split=None):
    return list_ids(open_training_split(DataSettings(str(path), split), open_dataset)[0])


@pytest.mark.parametrize(
    ("training", "scored", "other"),
    [
        (["Train"], "val", ["test"]),
        (["training"], "Validation", ["test"]),
        (["train"], "valid", []),
        (["train_pbr", "train_real"], "test", ["test_primesense"]),
        (["train_pbr"], "test_primesense", []),
        (["scans"], "scans_test", []),
        (["kitchen", "train_station"], "val2017", []),
    ],
)
def test_directory_names_select_the_splits(tmp_path, training, scored, other):
    write_frames(tmp_path, *(f"{directory}/0" for directory in (*training, scored, *other)))
    assert list_training_ids(tmp_path) == [f"{directory}/0" for directory in training]
    assert list_ids(open_for_scoring(tmp_path, None, None)) == [f"{scored}/0"]


@pytest.mark.parametrize("directories", [["kitchen", "train_station"], ["test1", "test2"], ["contest", "oval"]])
def test_scene_names_are_not_splits(tmp_path, directories):
    write_frames(tmp_path, *(f"{directory}/0" for directory in directories))
    assert len(list_training_ids(tmp_path)) == 2


@pytest.mark.parametrize(
    ("lists", "expected_training"),
    [
        ({"val.txt": "b"}, ["a/0", "seq-01/0"]),
        ({"Valid.TXT": "b", "test.txt": "a"}, ["seq-01/0"]),
        ({"scannetv2_train.txt": "a\nnot_downloaded", "scannetv2_val.txt": "b\nmissing"}, ["a/0"]),
        ({"TrainSplit.txt": "sequence1", "TestSplit.txt": "b"}, ["seq-01/0"]),
    ],
)
def test_list_files_select_the_splits(tmp_path, lists, expected_training):
    write_frames(tmp_path, "a/0", "b/0", "seq-01/0")
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
    assert list_training_ids(tmp_path) == expected_training
    assert list_ids(open_for_scoring(tmp_path, None, None)) == ["b/0"]


@pytest.mark.parametrize("kind", ["latin-1", "utf-16", "prose", "binary", "directory", "dangling symlink"])
def test_qualified_file_that_is_not_a_list_is_skipped(tmp_path, kind, capsys):
    root = write_frames(tmp_path / "data", "a/0", "b/0", "c/0")
    (root / "val.txt").write_text("b")
    path = root / "test_notes.txt"
    if kind == "directory":
        path.mkdir()
    elif kind == "dangling symlink":
        path.symlink_to("missing")
    elif kind == "binary":
        path.write_bytes(bytes(range(128)))
    else:
        path.write_text('Recorded in the café.\n\n---\n"TODO", ;', encoding="utf-8" if kind == "prose" else kind)
    cli.main(["inspect", str(root), f"--output={tmp_path}/sheet.png"])
    assert "3 in 3 recordings" in capsys.readouterr().out
    assert list_ids(open_dataset(root, "train")) == ["a/0", "c/0"]
    warning_count = "".join(capsys.readouterr()).count("test_notes.txt, which is not UTF-8")
    assert warning_count == int(kind in ("latin-1", "utf-16"))


@pytest.mark.parametrize(("name", "split"), [("test", "train"), ("Validation", "train"), ("test_notes", "test_notes")])
def test_canonical_or_requested_list_must_be_utf8(tmp_path, name, split):
    write_frames(tmp_path, "a/0", "b/0")
    (tmp_path / f"{name}.txt").write_text("b", encoding="utf-16")
    assert len(open_dataset(tmp_path)) == 2
    with pytest.raises(ValueError, match=f"{name}.txt is not UTF-8"):
        open_dataset(tmp_path, split)


@pytest.mark.parametrize("training_name", ["training", "", "TRAIN"])
def test_manifest_values_select_the_splits(tmp_path, training_name):
    write_frames(tmp_path, "0", "1")
    rows = f"rgb,depth,split\nrgb/0.png,depth/0.png,{training_name}\nrgb/1.png,depth/1.png,validation"
    (tmp_path / "frames.csv").write_text(rows)
    assert list_training_ids(tmp_path) == ["0"]
    assert list_ids(open_for_scoring(tmp_path, None, None)) == ["1"]


def test_training_on_test_frames_requires_split_all(tmp_path):
    write_frames(tmp_path, "test/0", "test/1")
    with pytest.raises(ValueError, match="only val or test frames.*--data.split all"):
        list_training_ids(tmp_path)
    assert list_training_ids(tmp_path, "all") == ["test/0", "test/1"]


def test_packed_path_is_not_expanded_as_a_glob(tmp_path):
    for name, frame_id in (("set1", "neighbour"), ("set[1]", "expected")):
        cli.main(["pack", str(write_frames(tmp_path / frame_id, frame_id)), str(tmp_path / name)])
    assert list_ids(open_dataset(tmp_path / "set[1]")) == ["expected"]


def test_duplicate_detection_ignores_uniform_and_repeated_images(tmp_path):
    train = write_frames(tmp_path / "train", "0", "1", "2", "3")
    shutil.copy(train / "depth/2.png", train / "depth/3.png")
    save_array(train / "rgb/1.png", np.zeros((6, 8, 3), np.uint8))
    val = write_frames(tmp_path / "val", *"abcdefghi")
    for name in "abcd":
        (val / f"rgb/{name}.png").unlink()
    for source, target in (("rgb/0", "rgb/e"), ("depth/0", "depth/f"), ("rgb/1", "rgb/g"), ("depth/2", "depth/h")):
        shutil.copy(train / f"{source}.png", val / f"{target}.png")
    is_copy = DigestIndex(read_digests(open_dataset(train))).find_copies(read_digests(open_dataset(val)))
    assert is_copy.tolist() == [True, True, False, False, False]


@pytest.mark.parametrize("copy_method", ["subdirectory", "pack", "symlink", "stream"])
def test_validation_set_of_training_frames_is_rejected(copy_method, export, tmp_path):
    data = write_dataset(tmp_path / "data/take1", 4).parent
    validation_path = data / "take1"
    overrides = {}
    if copy_method in ("pack", "stream"):
        validation_path = tmp_path / "packed"
        cli.main(["pack", str(data), str(validation_path)])
    if copy_method == "stream":
        data = validation_path
        validation_path = tmp_path / "data"
        overrides = {"data__streaming": True}
    if copy_method == "symlink":
        validation_path = tmp_path / "latest"
        validation_path.symlink_to(data / "take1")
    with pytest.raises(SystemExit, match="also (training frames|a validation frame)"):
        run_recipe("distill", data, export, tmp_path / "run", eval__path=validation_path, **overrides)


def run_fine_tuning(data, encoder_path, output, *flags):
    run_script("downstream.segmentation", build_segmenter_flags(data, encoder_path, output, "--train.steps=2", *flags))
    return json.loads((output / "results.json").read_text())


def test_fine_tuning_holds_out_a_recording_and_evaluate_scores_only_that(export, tmp_path, capsys):
    source = write_dataset(tmp_path / "source", 10)
    for path in source.glob("*/*.png"):
        recording = "short" if int(path.stem) < 3 else "long"
        (tmp_path / "data" / recording / path.parent.name).mkdir(parents=True, exist_ok=True)
        path.rename(tmp_path / "data" / recording / path.parent.name / path.name)
    shutil.copy(source / "classes.txt", tmp_path / "data")
    results = run_fine_tuning(tmp_path / "data", export, tmp_path / "run")
    assert (results["frames"], results["scores"]["both"]["frame_count"]) == ("held-out frames", 3)
    assert len(rgbd_ssl.load_segmenter(tmp_path / "run").trained_frames) == 7

    cli.main(["evaluate", str(tmp_path / "run"), str(tmp_path / "data"), f"--output={tmp_path}/scores.json"])
    assert json.loads((tmp_path / "scores.json").read_text())["mIoU"] == results["scores"]["both"]["mIoU"]
    assert run_fine_tuning(tmp_path / "data", export, tmp_path / "all", "--eval.held_out=0")["scores"] == {}
    with pytest.raises(SystemExit, match="trained on all 10 frames"):
        cli.main(["evaluate", str(tmp_path / "all"), str(tmp_path / "data")])


def test_fine_tuning_scores_test_when_there_is_no_val(dataset, export, tmp_path):
    data = shutil.copytree(dataset, tmp_path / "data")
    (data / "val.txt").rename(data / "test.txt")
    results = run_fine_tuning(data, export, tmp_path / "run")
    assert (results["frames"], results["scores"]["both"]["frame_count"]) == ("validation frames", 4)


def test_frames_of_pretraining_are_not_scored_after_fine_tuning(dataset, export, tmp_path):
    encoder = run_recipe("distill", dataset, export, tmp_path / "encoder", data__split="all", eval__held_out=0)
    assert run_fine_tuning(dataset, encoder, tmp_path / "run")["scores"] == {}
    results = run_fine_tuning(dataset, encoder, tmp_path / "run", "--eval.include_pretrained=true")
    assert results["frames"] == "validation frames, 4 of them also used in pretraining"


def test_fine_tuning_reuses_held_out_frames_of_pretraining(export, tmp_path):
    data = write_dataset(tmp_path / "data", 16)
    encoder = run_recipe("distill", data, export, tmp_path / "encoder")
    assert run_fine_tuning(data, encoder, tmp_path / "run")["scores"]["both"]["frame_count"] == 4
    pretrained_frames = rgbd_ssl.load_encoder(encoder).trained_frames
    assert torch.equal(rgbd_ssl.load_segmenter(tmp_path / "run").trained_frames, pretrained_frames)


def test_the_probe_holds_out_frames_of_a_dataset_without_splits(export, tmp_path, capsys):
    data = write_dataset(tmp_path / "data", 10)
    run_script("downstream.probe", [f"--data.path={data}", f"--encoder.name={export}", "--probe.side=48"])
    output = capsys.readouterr().out
    assert "Holding 1 frames out" in output and "mIoU" in output
