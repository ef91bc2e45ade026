"""Several datasets as one, subsampling, and the near duplicates of videos."""

import json

import numpy as np
import pytest
from bag_files import (
    COLOUR_TOPIC,
    DEPTH_TOPIC,
    PERIOD_NS,
    START_NS,
    create_bag,
    create_depth,
    create_rgb,
    get_depth_index,
    write_bag,
)
from helpers import build_recipe_flags, create_colour, create_millimetres, run_script, save_array

from rgbd_ssl import cli, open_dataset
from rgbd_ssl.cli.pretraining import split_recipe_arguments
from rgbd_ssl.data import subsampling
from rgbd_ssl.errors import InputError
from rgbd_ssl.pretraining import PretrainSettings
from rgbd_ssl.training import parse_settings
from rgbd_ssl.training.datasets import DataSettings, prepare_distinct_frames


def write_frame(root, name, labels=None):
    save_array(root / f"rgb/{name}.png", create_colour())
    save_array(root / f"depth/{name}.png", create_millimetres())
    if labels is not None:
        save_array(root / f"labels/{name}.png", np.full((6, 8), labels, np.uint8))


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    return write_bag(tmp_path_factory.mktemp("bags") / "run.bag", range(40))


@pytest.mark.parametrize(
    ("subsample", "expected"),
    [
        ("0.5s", [0, 15, 30]),
        ("500ms", [0, 15, 30]),
        ("3Hz", [0, 10, 20, 30]),
        ("1/13", [0, 13, 26, 39]),
        (2, [0, 39]),
        ("1000", list(range(40))),
        ("30hz", list(range(40))),
        ("all", list(range(40))),
    ],
)
def test_subsampling_by_time_or_count(bag, subsample, expected):
    assert [get_depth_index(frame) for frame in open_dataset(bag, subsample=subsample)] == expected


@pytest.mark.parametrize("subsample", ["0", "0s", "0.5", "-1", "1/0", "fast", "", True])
def test_invalid_subsample_lists_the_forms(bag, subsample):
    with pytest.raises(InputError, match=r"Unknown subsample.*0\.5s"):
        open_dataset(bag, subsample=subsample)


def test_image_files_are_subsampled_by_the_times_in_their_names(tmp_path, dataset):
    for index in range(7):
        write_frame(tmp_path, f"1700000000.{index}00000")
    expected_ids = [f"1700000000.{index}00000" for index in (0, 3, 6)]
    assert [frame.id for frame in open_dataset(tmp_path, subsample="0.3s")] == expected_ids
    with pytest.raises(InputError, match="no timestamps"):
        open_dataset(dataset, subsample="1s")


def test_dataset_without_splits_joins_the_training_split(bag, dataset):
    assert len(open_dataset([bag, dataset])) == 64
    assert len(open_dataset([bag, dataset], "val")) == 4
    train = open_dataset([bag, dataset], "train", cameras="camera")
    assert (len(train), train[0].id, train[40].id) == (60, "run/000000", f"{dataset.name}/0000")
    with pytest.raises(InputError, match="no camera or topic 'wrist'"):
        open_dataset([bag, dataset], "train", cameras="wrist")
    with pytest.raises(InputError, match="listed twice"):
        open_dataset([bag, bag])


def test_classes_of_several_datasets_are_merged_by_name(tmp_path):
    roots = [tmp_path / "a/data", tmp_path / "b/data"]
    for root, class_names in zip(roots, (["cup", "lid"], ["box", "cup"]), strict=True):
        for value in (0, 1, 255):
            write_frame(root, value, labels=value)
        (root / "classes.txt").write_text("\n".join(class_names))
    frames = open_dataset(roots)
    assert frames.info.class_names == ["cup", "lid", "box"]
    assert [int(frame.labels[0, 0]) for frame in frames] == [0, 1, 255, 2, 0, 255]
    assert frames[3].id == "b/data/0"


def test_boxes_of_several_datasets_are_merged_by_name(tmp_path):
    for name, category in (("a", "mug"), ("b", "bowl")):
        write_frame(tmp_path / name, 0)
        box = {"category": category, "center": [0, 0, 1.5], "size": [1, 1, 1], "R": np.eye(3).tolist()}
        frame = {"rgb": "rgb/0.png", "depth": "depth/0.png", "K": [[9, 0, 4], [0, 9, 3], [0, 0, 1]], "boxes": [box]}
        (tmp_path / name / "boxes.json").write_text(json.dumps({"frames": [frame]}))
    frames = open_dataset([tmp_path / "a", tmp_path / "b"])
    annotations = frames.get_annotations()
    assert list(annotations.categories.values()) == ["mug", "bowl"]
    assert annotations.images["id"].tolist() == [0, 1]
    for index in range(2):
        assert frames[index].boxes.classes.tolist() == annotations.get_usable_boxes(index).classes.tolist() == [index]


def test_cameras_select_directories_of_image_files(tmp_path):
    for camera in ("front", "wrist"):
        write_frame(tmp_path / camera, 0)
    assert [frame.id for frame in open_dataset(tmp_path, cameras="wrist")] == ["wrist/0"]


def test_default_pretraining_skips_near_duplicates(tmp_path, monkeypatch):
    monkeypatch.setattr(subsampling, "MIN_VIDEO_FRAMES", 4)
    monkeypatch.setattr(subsampling, "MIN_DISTINCT_FRAMES", 2)
    with create_bag(tmp_path / "run.bag") as bag:
        for index in range(60):
            noisy_rgb = create_rgb(max(index, 39)) // 2 + index % 3  # The camera is idle for 40 frames.
            bag.write_image(COLOUR_TOPIC, START_NS + index * PERIOD_NS, noisy_rgb)
            bag.write_image(DEPTH_TOPIC, START_NS + index * PERIOD_NS, create_depth(index))
    frames = open_dataset(tmp_path / "run.bag")
    distinct_frames = prepare_distinct_frames(frames, DataSettings(path="run.bag", cache=False))
    assert [get_depth_index(frame) for frame in distinct_frames] == [0, 42, 48, 54]
    assert len(prepare_distinct_frames(frames, DataSettings(path="run.bag", cache=False, subsample="all"))) == 60


def test_flags_take_several_paths(bag):
    for flags in (["--data.path", "a.bag", "2024"], ["--data.path", '[a.bag,"2024"]']):
        assert parse_settings(PretrainSettings, [*flags, "--seed", "1"]).data.path == ["a.bag", "2024"]
    assert parse_settings(PretrainSettings, ["--data.path", "2024"]).data.path == "2024"
    assert split_recipe_arguments([str(bag), "b.bag"]) == ("barlow", [f"--data.path={bag}", "b.bag"])
    assert split_recipe_arguments(["--data.path", "a", "b", "mae"]) == ("mae", ["--data.path", "a", "b"])


def test_commands_and_recipes_take_the_options(bag, dataset, export, tmp_path, capsys):
    options = ["--cameras", "camera", "--subsample", "1/10", "--side", "16"]
    cli.main(["embed", str(export), str(bag), str(dataset), str(tmp_path / "features.npz"), *options])
    assert {len(array) for array in np.load(tmp_path / "features.npz").values() if array.ndim} == {
        4 + 24
    }  # The labelled frames are all kept.
    cli.main(["pack", str(bag), str(tmp_path / "packed"), "--subsample", "1/10"])
    assert [get_depth_index(frame) for frame in open_dataset(tmp_path / "packed")] == [0, 10, 20, 30]
    flags = build_recipe_flags("barlow", bag, export, tmp_path / "run", **{"train.steps": 1})
    flags += ["--data.path", str(bag), str(dataset), "--data.subsample", "1/4", "--data.cameras", "camera"]
    for _ in range(2):  # The second run compares its settings with the saved ones.
        run_script("recipes.barlow", flags)
    assert "30 frames from" in capsys.readouterr().out
