import io
import json
import os
import shutil

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from helpers import create_colour, save_array
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from rgbd_ssl import open_dataset
from rgbd_ssl.data.converters.image_metadata import JPEG_SIGNATURE, PNG_SIGNATURE, strip_metadata
from rgbd_ssl.data.converters.packing import pack_dataset
from rgbd_ssl.data.decoders.omni3d import encode_omni3d
from rgbd_ssl.data.readers.table_dataset import FrameStream
from rgbd_ssl.errors import InputError
from rgbd_ssl.scenes import SceneFrames

NOISE = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
DEPTH = np.random.default_rng(0).integers(1000, 3000, (24, 32), np.uint16)


def write_pair(root, name="0.png", depth=DEPTH, **options):
    save_array(root / "rgb" / name, NOISE, **options)
    save_array(root / "depth" / f"{name.rpartition('.')[0]}.{'tif' if depth.dtype.kind == 'f' else 'png'}", depth)
    return root


def run_packing(source, output, split=None, unit=None):
    pack_dataset(source, output, split, unit)
    return output


def read_rows(output):
    return [row for shard in sorted((output / "data").iterdir()) for row in pq.read_table(shard).to_pylist()]


def test_omni3d_boxes_keep_their_ids_datasets_and_ignore_rules(tmp_path):
    scenes = SceneFrames(3, (48, 64))
    for first_id, name in ((700, "SUNRGBD_train"), (40, "rooms_train"), (900, "rooms_val")):
        files = [{"file_path": f"{name}/{i}.png", "depth_path": f"{i}.png", "depth_scale": "mm"} for i in range(3)]
        for file in files:
            save_array(tmp_path / "source" / file["file_path"], create_colour(size=(48, 64)))
        content = encode_omni3d(scenes.get_annotations(), files, first_id)
        content["info"]["name"] = name
        content["categories"] = [{"id": 18, "name": "chair"}, {"id": 37, "name": "table"}]
        content["annotations"] = [entry for entry in content["annotations"] if entry["image_id"] != first_id + 1]
        for index, entry in enumerate(content["annotations"]):
            entry["category_id"] = (18, 37)[index % 2]
        content["annotations"][0]["category_name"] = "dontcare"
        content["annotations"][1]["valid3D"] = False
        (tmp_path / "source" / f"{name}.json").write_text(json.dumps(content))
    for index, frame in enumerate(scenes):
        save_array(tmp_path / f"source/{index}.png", (frame.depth[0].numpy() * 1000).astype(np.uint16))
    output = run_packing(tmp_path / "source", tmp_path / "packed")
    for split in ("train", "val"):
        actual = open_dataset(output, split)
        expected = open_dataset(tmp_path / "source", split)
        actual_table = actual.get_annotations()
        expected_table = expected.get_annotations()
        assert actual_table.objects.tobytes() == expected_table.objects.tobytes()
        for field in ("id", "size", "intrinsics"):
            np.testing.assert_array_equal(actual_table.images[field], expected_table.images[field])
        assert [actual_table.datasets[index] for index in actual_table.images["dataset"]] == [
            expected_table.datasets[index] for index in expected_table.images["dataset"]
        ]
        assert actual.info.class_names == ["chair", "table"]
        for actual_frame, expected_frame in zip(actual, expected, strict=True):
            assert torch.equal(actual_frame.boxes.corners(), expected_frame.boxes.corners())
            assert torch.equal(actual_frame.boxes.classes, expected_frame.boxes.classes)
    assert sorted(open_dataset(output, "train").get_annotations().images["id"]) == [40, 41, 42, 700, 701, 702]
    assert datasets.load_dataset(str(output))["val"][0]["annotations"]["id"] == 900
    assert FrameStream(output, "val", None, held_out=0).head[0].id == "rooms_val/0"


def test_pooled_splits_of_a_box_list_have_distinct_image_ids(tmp_path):
    source = write_pair(write_pair(tmp_path / "source"), "1.png")
    box = {"category": "mug", "center": [0, 0, 2], "size": [1, 1, 1], "R": np.eye(3).tolist()}
    frames = [
        {"rgb": "rgb/0.png", "depth": "depth/0.png", "split": "train", "boxes": [box]},
        {"rgb": "rgb/1.png", "depth": "depth/1.png", "split": "val", "boxes": []},
    ]
    (source / "boxes.json").write_text(json.dumps({"K": [30, 30, 15.5, 11.5], "depth_scale": "mm", "frames": frames}))
    output = run_packing(source, tmp_path / "packed")
    assert open_dataset(output).get_annotations().images["id"].tolist() == [0, 1]
    assert len(open_dataset(output, "val")[0].boxes) == 0
    assert open_dataset(output, "train")[0].boxes.centres.tolist() == [[0, 0, 2]]


@pytest.mark.parametrize("depth", [DEPTH, DEPTH.astype(np.float32) / 1000])
def test_an_assumed_unit_stays_assumed_and_can_be_corrected(tmp_path, depth):
    source = write_pair(tmp_path / "source", depth=depth)
    output = run_packing(source, tmp_path / "packed")
    info = open_dataset(output).info
    assert (info.unit_source, info.depth_unit) == ("assumed", "mm" if depth is DEPTH else "m")
    corrected = open_dataset(output, depth_unit=2)
    assert corrected.info.unit_source == "specified"
    np.testing.assert_allclose(corrected[0].depth[0], depth / 2)


def test_class_colours_and_a_specified_unit_are_kept(tmp_path):
    source = write_pair(tmp_path / "source")
    save_array(source / "labels/0.png", np.full((24, 32, 3), (0, 0, 255), np.uint8))
    (source / "classes.txt").write_text("255 0 0 wall\n0 0 255 floor")
    frames = open_dataset(run_packing(source, tmp_path / "packed", unit=4000))
    assert frames.info.class_colours == {0x1FF0000: 0, 0x10000FF: 1}
    assert (frames.info.unit_source, frames[0].labels.unique().tolist()) == ("specified", [1])
    np.testing.assert_allclose(frames[0].depth[0], DEPTH / 4000, rtol=1e-6)


def test_format_1_opens_and_is_not_mixed_with_format_2(tmp_path):
    row = {"id": ["a"], "recording": ["r"], "rgb": [NOISE], "depth": [DEPTH], "depth_scale": [5000.0]}
    row |= {"depth_kind": ["metric"], "class_names": [["wall"]], "ignore_label": [255], "rgbd_ssl_format": [1]}
    images = {name: [Image.fromarray(row[name][0])] for name in ("rgb", "depth")}
    datasets.Dataset.from_dict(row | images).to_parquet(tmp_path / "old/data/val-00000-of-00001.parquet")
    frames = open_dataset(tmp_path / "old", "val")
    assert (frames.info.unit_source, frames.info.class_names, frames[0].boxes) == ("stated", ["wall"], None)
    np.testing.assert_allclose(frames[0].depth[0], DEPTH / 5000, rtol=1e-6)
    with pytest.raises(InputError, match="not of packed format 2"):
        run_packing(write_pair(tmp_path / "source"), tmp_path / "old")


def test_absolute_paths_are_not_stored(tmp_path):
    roots = [write_pair(tmp_path / name) for name in ("source/take", "alice", "bob")]
    lines = [f"{root}/rgb/0.png,{root}/depth/0.png" for root in roots]
    (tmp_path / "source/frames.csv").write_text("\n".join(["rgb,depth", *lines]))
    rows = read_rows(run_packing(tmp_path / "source", tmp_path / "packed"))
    assert len({row["id"] for row in rows}) == len({row["recording"] for row in rows}) == 3
    assert "take/0" in [row["id"] for row in rows]
    assert not any(word in repr(rows) for word in (tmp_path.name, "alice", "bob"))


def test_image_metadata_is_not_stored(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", "secret")
    exif = Image.Exif()
    exif[0x0112] = 3
    exif[0x013B] = "secret"
    source = write_pair(tmp_path / "source", "0.png", pnginfo=text)
    write_pair(source, "1.jpg", comment="secret", icc_profile=b"secret", progressive=True, restart_marker_blocks=1)
    write_pair(source, "2.jpg", exif=exif)
    with (source / "rgb/1.jpg").open("ab") as file:
        file.write(b"secret")
    output = run_packing(source, tmp_path / "packed")
    contents = [row["rgb"]["bytes"] for row in read_rows(output)]
    assert not any(b"secret" in content for content in contents)
    assert [Image.open(io.BytesIO(content)).format for content in contents] == ["PNG", "JPEG", "PNG"]
    for actual, expected in zip(open_dataset(output), open_dataset(source), strict=True):
        assert torch.equal(actual.rgb, expected.rgb)


@given(st.sampled_from([JPEG_SIGNATURE, PNG_SIGNATURE]), st.lists(st.sampled_from(b"\x00\x02\xff\xd9\xda\xe1IEND")))
def test_stripping_damaged_files_terminates_and_adds_nothing(signature, body):
    content = signature + bytes(body)
    assert len(strip_metadata(content) or b"") <= len(content)


@pytest.mark.parametrize("output_name", ["data", "data/data", "data/data/more", "."])
def test_output_directory_that_shadows_the_source_is_rejected(tmp_path, output_name):
    with pytest.raises(InputError, match="outside the dataset"):
        run_packing(write_pair(tmp_path / "data"), tmp_path / output_name)
    assert not list(tmp_path.rglob("*.parquet"))


@pytest.mark.parametrize(("name", "expected"), [("Validation", "val"), ("test", "test"), ("robot_test", "train")])
def test_a_split_directory_keeps_its_split(tmp_path, name, expected):
    output = run_packing(write_pair(tmp_path / name), tmp_path / "packed")
    assert [shard.name for shard in (output / "data").iterdir()] == [f"{expected}-00000-of-00001.parquet"]


def test_latin_1_names_are_escaped(tmp_path):
    source = write_pair(tmp_path / "source", os.fsdecode(b"caf\xe9.png"))
    output = run_packing(source, tmp_path / os.fsdecode(b"pack\xe9"))
    assert [row["id"] for row in read_rows(shutil.move(output, tmp_path / "packed"))] == ["caf\\xe9"]


def test_validation_rows_without_ids_never_become_training_rows(tmp_path):
    features = datasets.Features({"rgb": datasets.Image(), "depth": datasets.Image()})
    parts = {
        name: datasets.Dataset.from_dict({"rgb": [create_colour(value, (24, 32))], "depth": [DEPTH]}, features)
        for name, value in (("extra", 1), ("validation", 2))
    }
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "source")
    assert open_dataset(tmp_path / "source").info.unit_source == "assumed"
    output = run_packing(tmp_path / "source", tmp_path / "packed")
    assert [[int(frame.rgb.max()) for frame in open_dataset(output, name)] for name in ("train", "val")] == [[1], [2]]
