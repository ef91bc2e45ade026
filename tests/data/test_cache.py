import os
import pickle
import shutil
from types import SimpleNamespace

import pytest
import torch
from helpers import create_millimetres, save_array, write_dataset

from rgbd_ssl import open_dataset
from rgbd_ssl.data import cache
from rgbd_ssl.data.cache_shards import map_shard, write_shard


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_SHARD_FRAMES", 2)
    return write_dataset(tmp_path / "frames", 6)


@pytest.fixture
def fill_cache(root, capsys):
    """A function that caches `root`, and returns the frames and the log."""

    def cache_frames(short_side=512):
        frames = open_dataset(root)
        capsys.readouterr()
        return cache.cache_dataset(frames, short_side, root.parent / "cache"), capsys.readouterr().out

    return cache_frames


def assert_matches_files(frames, root, short_side=512):
    for actual, expected in zip(frames, open_dataset(root), strict=True):
        expected = expected.downscale_frame(short_side)
        assert actual.id == expected.id
        assert all(torch.equal(getattr(actual, name), getattr(expected, name)) for name in ("rgb", "depth", "labels"))


@pytest.mark.parametrize("short_side", [512, 50])
def test_cached_frames_match_source_files_and_survive_their_deletion(root, fill_cache, short_side):
    frames, log = fill_cache(short_side)
    assert "Caching 6 frames" in log and "GB" in log
    assert_matches_files(pickle.loads(pickle.dumps(frames)), root, short_side)
    assert fill_cache(short_side)[1] == ""
    shutil.rmtree(root)
    assert len(list(frames)) == 6


def test_modified_file_invalidates_its_shard_despite_unchanged_mtime(root, fill_cache):
    fill_cache()
    path = root / "depth/0001.png"
    original_stat = path.stat()
    save_array(path, create_millimetres(1234, (48, 64)))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    frames, log = fill_cache()
    assert "Caching 2 frames" in log
    assert_matches_files(frames, root)


def test_partial_and_truncated_shards_are_rewritten(root, fill_cache):
    fill_cache()
    first, second, _ = sorted(root.parent.glob("cache/*/*.safetensors"))
    temporary_directory = first.with_name(f".{first.name}.partial")
    temporary_directory.mkdir()
    first.rename(temporary_directory / first.name)
    second.write_bytes(second.read_bytes()[:-10])
    frames, log = fill_cache()
    assert "Caching 4 frames" in log and not list(root.parent.glob("cache/*/.*partial"))
    assert_matches_files(frames, root)


def test_insufficient_disk_space_disables_cache(root, fill_cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    frames, log = fill_cache()
    assert "without a cache" in log and not list(root.parent.glob("cache/*/*.safetensors"))
    assert_matches_files(frames, root)


def test_corrupt_frame_does_not_affect_other_frames(root, fill_cache):
    (root / "rgb/0002.png").write_bytes(b"broken")
    frames, _ = fill_cache()
    assert [frame.id for frame in frames.iter_readable()] == ["0000", "0001", "0003", "0004", "0005"]
    with pytest.raises(ValueError, match="0002.png"):
        frames[2]


def test_safetensors_reads_a_streamed_shard_with_odd_sizes(tmp_path):
    entry = {
        "rgb": torch.randint(256, (3, 5, 7), dtype=torch.uint8).permute(1, 2, 0),
        "depth": torch.rand(1, 5, 7),
        "digest": torch.tensor([-1, 2**62]),
        "labels": torch.randint(-1, 999, (5, 7), dtype=torch.int32),
    }
    write_shard(tmp_path / "shard", iter([entry, {}, entry]), 3)
    shard, names = map_shard(tmp_path / "shard")
    assert names == ["rgb depth digest labels", "", "rgb depth digest labels"]
    torch.testing.assert_close({name: shard.get_tensor(f"2.{name}") for name in entry}, entry, rtol=0, atol=0)


def test_subsets_under_different_names_do_not_evict_each_other(root):
    frames = open_dataset(root)
    labelled = cache.cache_dataset(frames[:2], 512, root.parent / "cache")
    cache.cache_dataset(frames[2:], 512, root.parent / "cache", "unlabelled")
    shutil.rmtree(root)
    assert len(list(labelled)) == 2
