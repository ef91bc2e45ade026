import itertools

import datasets
import numpy as np
import pytest
import torch
from helpers import create_colour, create_millimetres, save_array
from PIL import Image

from rgbd_ssl import open_dataset
from rgbd_ssl.cli import main
from rgbd_ssl.data.converters import packing
from rgbd_ssl.data.readers.table_dataset import FrameStream


@pytest.fixture(scope="module")
def packed(dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("packed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "SHARD_BYTES", 1)
        patch.setattr(packing, "GROUP_ROWS", 14)
        main(["pack", str(dataset), str(directory)])
    return directory


def test_packing_round_trips_splits_and_values(dataset, packed):
    for split in ("train", "val"):
        for actual, expected in zip(open_dataset(packed, split), open_dataset(dataset, split), strict=True):
            assert actual.id == expected.id
            assert all(
                torch.equal(getattr(actual, name), getattr(expected, name)) for name in ("rgb", "depth", "labels")
            )
    assert open_dataset(packed).info.class_names == open_dataset(dataset).info.class_names
    with pytest.raises(SystemExit, match="has a train split"):
        main(["pack", str(dataset), str(packed)])


def test_datasets_opens_a_pack_with_16_bit_depth(dataset, packed):
    loaded = datasets.load_dataset(str(packed))
    assert {name: len(split) for name, split in loaded.items()} == {"train": 20, "val": 4}
    np.testing.assert_array_equal(loaded["train"][0]["depth"], Image.open(dataset / "depth/0000.png"))


def test_float_depth_and_intrinsics_survive_packing(tmp_path):
    depth = np.random.default_rng(0).uniform(1, 90, (6, 8)).astype(np.float32)
    save_array(tmp_path / "in/rgb/0.jpg", create_colour())
    save_array(tmp_path / "in/depth/0.tif", depth)
    (tmp_path / "in/intrinsics.txt").write_text("9 8 4 3")
    main(["pack", str(tmp_path / "in"), str(tmp_path / "out")])
    (frame,) = open_dataset(tmp_path / "out", "train")
    np.testing.assert_array_equal(frame.depth[0], depth)
    assert frame.intrinsics[1].tolist() == [0, 8, 3]


@pytest.mark.parametrize("feature", [datasets.Image(), datasets.Array2D((6, 8), "uint16")])
def test_third_party_tables_open(tmp_path, feature):
    features = datasets.Features({"image": datasets.Image(), "depth_map": feature, "label": datasets.Value("int32")})
    table = datasets.Dataset.from_dict(
        {"image": [create_colour()], "depth_map": [create_millimetres(4321)], "label": [1]}, features
    )
    table.to_parquet(tmp_path / "one.parquet")
    datasets.DatasetDict({"validation": table}).save_to_disk(tmp_path / "saved")
    for frames in (open_dataset(tmp_path / "one.parquet"), open_dataset(tmp_path / "saved", "val")):
        assert frames[0].depth.unique().tolist() == pytest.approx([4.321]) and frames[0].labels is None
    table.remove_columns("depth_map").to_parquet(tmp_path / "two.parquet")
    with pytest.raises(ValueError, match="needs image or array columns"):
        open_dataset(tmp_path / "two.parquet")


def write_table(path, rgb, depth, **columns):
    features = {"rgb": datasets.Array2D((6, 8), "uint16"), "depth": datasets.Array2D((6, 8), "float32")}
    features |= {name: datasets.Value("float64") for name in columns}
    datasets.Dataset.from_dict({"rgb": rgb, "depth": depth, **columns}, datasets.Features(features)).to_parquet(path)
    return path


def test_a_depth_scale_column_and_one_white_level_apply_to_every_row(tmp_path):
    greys = [create_millimetres(4095), create_millimetres(273)]
    path = write_table(tmp_path / "a.parquet", greys, [create_millimetres(10000)] * 2, depth_scale=[5000, 0.0001])
    frames = open_dataset(path)
    assert frames.info.unit_source == "stated"
    assert [(float(frame.depth.max()), int(frame.rgb.max())) for frame in frames] == [(2, 255), (1, 17)]


def test_a_row_in_another_unit_is_an_error(tmp_path):
    depths = [create_millimetres(2000 if index == 1 else 2) for index in range(40)]
    with pytest.raises(ValueError, match="mixes units"):
        list(open_dataset(write_table(tmp_path / "a.parquet", [create_millimetres(4095)] * 40, depths)))


@pytest.mark.parametrize("world_size", [2, 3])
def test_stream_is_sharded_by_rank_and_repeats(packed, world_size):
    stream = FrameStream(packed, "train", None, held_out=2)
    first_epoch_ids = []
    for rank in range(world_size):
        rows = list(itertools.islice(stream.iter_rows(0, rank, world_size), 40))
        assert len(rows) == 40
        first_epoch_ids += [stream.decode_frame(row).id for epoch, row in rows if epoch == 0]
    assert sorted(first_epoch_ids) == [f"{index:04d}" for index in range(2, 20)]


def test_hub_id_calls_load_dataset(packed, monkeypatch):
    load_dataset = datasets.load_dataset
    calls = []

    def load_packed_dataset(name, revision, streaming):
        calls.append((name, revision, streaming))
        return load_dataset(str(packed), streaming=streaming)

    monkeypatch.setattr(datasets, "load_dataset", load_packed_dataset)
    frame = open_dataset("me/frames@v2", "validation")[0]
    stream = FrameStream("me/frames", "val", None, held_out=0)
    assert calls == [("me/frames", "v2", False), ("me/frames", None, True)]
    assert frame.id == "0020" and torch.equal(frame.depth, stream.head[0].depth)


def test_depth_is_paired_with_its_own_camera(shared):
    frames = open_dataset(shared / "captures/lerobot_two_cameras")
    wrist = np.array(Image.open(shared / "kitchen/frame-000500.color.jpg"))[::2, ::2]
    assert np.abs(frames[0].rgb.permute(1, 2, 0).numpy().astype(int) - wrist).mean() < 1
    assert frames.info.unpaired == ["column observation.images.front"]


def test_several_cameras_are_several_recordings(tmp_path):
    columns = {
        "left_rgb": [create_colour()] * 2,
        "left_depth": [create_millimetres(1000), create_millimetres(2000)],
        "wrist_rgb": [create_colour()] * 2,
        "wrist_depth": [create_millimetres(3000), create_millimetres(4000)],
    }
    features = datasets.Features({name: datasets.Image() for name in columns} | {"id": datasets.Value("string")})
    path = tmp_path / "train.parquet"
    datasets.Dataset.from_dict(columns | {"id": ["a", "b"]}, features).to_parquet(path)
    expected = {"left/a": 1, "left/b": 2, "wrist/a": 3, "wrist/b": 4}
    frames = open_dataset(path)
    assert {frame.id: frame.depth.max() for frame in frames} == expected
    assert list(map(frames.get_recording, range(4))) == ["left", "left", "wrist", "wrist"]
    assert [frame.id for frame in open_dataset(path, cameras=["wrist"])] == ["wrist/a", "wrist/b"]
    assert [frame.depth.max() for frame in open_dataset(path, cameras=["left_rgb", "wrist_depth"])] == [3, 4]
    stream = FrameStream(path, None, None, held_out=0)
    streamed = [stream.decode_frame(row) for _, row in itertools.islice(stream.iter_rows(0, 0, 1), 4)]
    assert {frame.id: frame.depth.max() for frame in streamed} == expected
