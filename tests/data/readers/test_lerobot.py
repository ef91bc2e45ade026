import json
import pickle
import shutil

import datasets
import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from capture_helpers import SIZE, create_depth_mm, create_rgb, identify_frames, repeat_indices, write_video
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rgbd_ssl import open_dataset
from rgbd_ssl.data.readers.captures.lerobot_metadata import LeRobotMetadata
from rgbd_ssl.errors import InputError

FRONT, WRIST = "observation.images.front", "observation.images.wrist"
QUANTISATION = {"video.depth_min": 0.2, "video.depth_max": 4.0, "video.shift": 1.5, "video.use_log": True}


def quantise_depth(metres, near_m=0.2, far_m=4.0, shift_m=1.5, use_log=True):
    """LeRobot's encoder."""
    if use_log:
        fraction = np.log((metres + shift_m) / (near_m + shift_m)) / np.log((far_m + shift_m) / (near_m + shift_m))
    else:
        fraction = (metres - near_m) / (far_m - near_m)
    return np.rint(fraction * 4095).clip(0, 4095).astype(np.uint16)


def write_info(root, version, features, **fields):
    (root / "meta").mkdir(parents=True, exist_ok=True)
    info = {"codebase_version": version, "fps": 30, "chunks_size": 1, "features": features, **fields}
    (root / "meta/info.json").write_text(json.dumps(info))


def update_info(root, **fields):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture(scope="module")
def v3_source(tmp_path_factory):
    """Two episodes of 3 and 2 frames in one video per feature. The wrist camera has the frames 5 to 9."""
    root = tmp_path_factory.mktemp("v3")
    features = {}
    episodes = {"episode_index": [0, 1], "length": [3, 2], "data/chunk_index": [0, 0], "data/file_index": [0, 0]}
    for key, indices in ((FRONT, range(5)), (WRIST, range(5, 10))):
        write_video(root / f"videos/{key}/chunk-000/file-000.mp4", list(map(create_rgb, indices)))
        codes = [quantise_depth(create_depth_mm(index) / 1000) for index in indices]
        write_video(root / f"videos/{key}_depth/chunk-000/file-000.mp4", codes, "gray12le")
        features[key] = {"dtype": "video"}
        features[f"{key}_depth"] = {"dtype": "video", "info": {"is_depth_map": True, "depth_unit": "mm"} | QUANTISATION}
    for key in features:
        fields = {"chunk_index": [0, 0], "file_index": [0, 0], "from_timestamp": [0, 0.1]}
        episodes |= {f"videos/{key}/{name}": values for name, values in fields.items()}
    write_info(
        root,
        "v3.0",
        features,
        data_path="data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        video_path="videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        splits={"train": "0:1", "val": "1:2"},
    )
    (root / "meta/episodes/chunk-000").mkdir(parents=True)
    pq.write_table(pa.table(episodes), root / "meta/episodes/chunk-000/file-000.parquet")
    return root


@pytest.fixture
def v3(v3_source, tmp_path):
    return shutil.copytree(v3_source, tmp_path / "v3")


def test_episodes_and_cameras_are_recordings(v3):
    frames = pickle.loads(pickle.dumps(open_dataset(v3)))
    assert identify_frames(frames) == repeat_indices(range(10))
    assert [frames[index].id for index in (2, 3, 5)] == [
        "episode_000000/front/000002",
        "episode_000001/front/000000",
        "episode_000000/wrist/000000",
    ]
    assert not frames[0].depth[0, 0].any()
    assert (frames.info.unit_source, frames.info.unused_files) == ("stated", {})
    assert identify_frames(open_dataset(v3, "validation", cameras=["wrist"])) == repeat_indices([8, 9])
    assert identify_frames(open_dataset(v3, cameras=[WRIST, f"{FRONT}_depth"]))[0] == (5, 0)
    with pytest.raises(InputError, match="no camera or topic 'writs'.*front, wrist"):
        open_dataset(v3, cameras=["writs"])
    assert len(open_dataset(v3.parent)) == 10


def test_frames_without_video_are_dropped_and_reported(v3):
    (v3 / f"videos/{WRIST}/chunk-000/file-000.mp4").unlink()
    write_video(v3 / f"videos/{FRONT}/chunk-000/file-000.mp4", list(map(create_rgb, range(4))))
    frames = open_dataset(v3)
    assert identify_frames(frames) == repeat_indices(range(4))
    assert "episode_000001/front: dropped 1 of 2 frames" in " ".join(frames.info.notes)


def test_v2_pairs_colour_video_with_depth_in_parquet(tmp_path):
    depth_key = "observation.depth.front"
    for episode, indices in enumerate((range(2), range(2, 5))):
        path = f"chunk-{episode:03d}/{FRONT}/episode_{episode:06d}.mp4"
        write_video(tmp_path / "videos" / path, list(map(create_rgb, indices)))
        columns = {depth_key: list(map(create_depth_mm, indices)), "episode_index": [episode] * len(indices)}
        features = datasets.Features(
            {depth_key: datasets.Array2D(SIZE, "uint16"), "episode_index": datasets.Value("int64")}
        )
        (tmp_path / f"data/chunk-{episode:03d}").mkdir(parents=True)
        table = datasets.Dataset.from_dict(columns, features)
        table.to_parquet(tmp_path / f"data/chunk-{episode:03d}/episode_{episode:06d}.parquet")
    write_info(
        tmp_path,
        "v2.1",
        {
            FRONT: {"dtype": "video"},
            depth_key: {"dtype": "uint16", "shape": SIZE},
            "action": {"dtype": "float32", "shape": [6]},
        },
        data_path="data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        video_path="videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    )
    (tmp_path / "meta/episodes.jsonl").write_text(
        '{"episode_index": 0, "length": 2}\n{"episode_index": 1, "length": 3}\n'
    )
    frames = open_dataset(tmp_path)
    assert identify_frames(frames) == repeat_indices(range(5))
    assert (frames[2].recording, frames.info.unit_source) == ("episode_000001", "assumed")
    path = tmp_path / "data/chunk-001/episode_000001.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    frames = open_dataset(tmp_path)
    assert len(frames) == 2 and "truncated" in frames.info.notes[0]


def test_8_bit_depth_video_is_rejected(v3):
    write_video(v3 / f"videos/{FRONT}_depth/chunk-000/file-000.mp4", list(map(create_rgb, range(5))))
    with pytest.raises(InputError, match="yuv420p video, which has no depth scale"):
        open_dataset(v3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"codebase_version": "v1.6"}, "only v2 and v3"),
        ({"fps": 0}, "fps .* must be positive"),
        ({"features": {FRONT: {"dtype": "video"}}}, "without both colour and depth"),
        ({"features": {FRONT: {}}}, "'dtype' is missing"),
        ({"video_path": "../{video_key}.mp4"}, "must be inside the dataset"),
        ({"video_path": "{video_key.__class__}"}, "must have plain fields"),
    ],
)
def test_invalid_metadata_is_rejected(v3, fields, message):
    update_info(v3, **fields)
    with pytest.raises(InputError, match=message):
        open_dataset(v3)


def test_hub_id_downloads_only_the_selected_camera(v3_source, tmp_path, monkeypatch):
    snapshot = tmp_path / ("a" * 40)
    names = [path.relative_to(v3_source).as_posix() for path in v3_source.rglob("*.*") if path.is_file()]

    def download_file(repo_id, filename, repo_type, revision):
        assert (repo_id, repo_type) == ("me/robot", "dataset") and revision in ("v3.0", snapshot.name)
        (snapshot / filename).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(v3_source / filename, snapshot / filename)

    def download_snapshot(repo_id, allow_patterns, **options):
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            download_file(repo_id, name, **options)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    frames = open_dataset("me/robot@v3.0", cameras=["wrist"])
    assert identify_frames(frames) == repeat_indices(range(5, 10))
    assert sorted(path.name for path in (snapshot / "videos").iterdir()) == [WRIST, f"{WRIST}_depth"]
    assert frames.info.source == "me/robot@v3.0, cameras wrist"


@given(st.floats(0.01, 1), st.floats(2, 20), st.floats(0, 5), st.booleans())
def test_depth_table_inverts_the_encoder(v3_source, near_m, far_m, shift_m, use_log):
    metadata = LeRobotMetadata(v3_source)
    metadata.features[FRONT]["info"] = dict(zip(QUANTISATION, (near_m, far_m, shift_m, use_log), strict=True))
    table = metadata.create_depth_table(FRONT)
    np.testing.assert_array_equal(quantise_depth(table[1:-1], near_m, far_m, shift_m, use_log), np.arange(1, 4095))
    assert not table[quantise_depth(np.array([1e-9, 65.535]), near_m, far_m, shift_m, use_log)].any()


@pytest.mark.parametrize("name", ["lerobot_video", "lerobot_two_cameras"])
def test_real_datasets_match_their_source_frames(shared, name):
    entry = json.loads((shared / "captures/expected.json").read_text())[name]
    frames = open_dataset(shared / "captures" / name)
    depth_paths = [shared / path for path in entry["derived_from"] if "depth" in path]
    assert len({frame.recording for frame in frames}) == entry["expected"]["episodes"]
    for frame, path in zip(frames, depth_paths, strict=True):
        expected_m = np.array(Image.open(path))[::2, ::2] % 65535 / 1000
        np.testing.assert_allclose(frame.depth[0], expected_m, atol=0.0011)
        expected_rgb = np.array(Image.open(str(path).replace("depth.png", "color.jpg")))[::2, ::2]
        assert np.abs(frame.rgb.permute(1, 2, 0).numpy().astype(int) - expected_rgb).mean() < 6
