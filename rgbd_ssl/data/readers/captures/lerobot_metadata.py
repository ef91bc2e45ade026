"""A LeRobot dataset's `meta/` directory: its features, episodes, file names and splits."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from rgbd_ssl.data.readers.columns import CameraColumns, is_image_shape, select_columns
from rgbd_ssl.data.readers.names import Role, parse_heading
from rgbd_ssl.errors import require
from rgbd_ssl.files import read_json, read_text

INFO_FILE = "meta/info.json"
SUPPORTED_VERSIONS = ("v2", "v3")
DEPTH_CODE_BITS = 12
QUANTISATION_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
_TEMPLATE_FIELD = re.compile(r"\{\w+(?::0?[0-9]?d)?\}")


class Episode(NamedTuple):
    episode_index: int
    length: int
    data_path: Path
    videos: dict[str, tuple[Path, float]]
    """The file of each video feature, and the time in seconds at which the episode starts in it."""


class LeRobotMetadata:
    """Raises `KeyError`, `TypeError` or `ValueError` for fields that do not follow the format."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.info_path = root / INFO_FILE
        self.info = read_json(self.info_path)
        self.version = str(self.info["codebase_version"]).partition(".")[0]
        require(
            self.version in SUPPORTED_VERSIONS,
            f"{self.info_path} has the codebase_version {self.info['codebase_version']!r}, and only v2 and v3 are "
            "supported. Convert the dataset with LeRobot.",
        )
        self.fps = float(self.info["fps"])
        require(0 < self.fps < math.inf, f"fps in {self.info_path} must be positive, got {self.fps}.")
        self.features: dict[str, dict[str, Any]] = self.info["features"]

    def get_feature_info(self, key: str) -> dict[str, Any]:
        return (self.features[key].get("video_info") or {}) | (self.features[key].get("info") or {})

    def is_video(self, key: str) -> bool:
        return bool(self.features[key]["dtype"] == "video")

    def is_depth_map(self, key: str) -> bool:
        info = self.get_feature_info(key)
        return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))

    def select_features(self, cameras: Sequence[str], source: object) -> CameraColumns:
        roles: dict[str, Role] = {}
        for key, feature in self.features.items():
            is_visual = feature["dtype"] in ("image", "video")
            if is_visual or is_image_shape(feature.get("shape") or ()):
                role = parse_heading(key).role or ("colour" if is_visual else "other")
                # Lossy video does not keep class indices.
                role = "other" if role == "labels" and self.is_video(key) else role
                roles[key] = "depth" if self.is_depth_map(key) else role
        columns = select_columns(roles, source, cameras, roles)
        require(
            columns.by_camera,
            f"{source} is a LeRobot dataset without both colour and depth: its images are {list(roles)}. "
            "Use a dataset that was recorded with a depth camera.",
        )
        return columns

    def read_episodes(self, video_keys: list[str]) -> list[Episode]:
        episodes = []
        for row in self._read_episode_rows(video_keys):
            episode_index = int(row["episode_index"])
            videos = {
                key: (
                    self._format_path("video_path", row, f"videos/{key}", key),
                    float(row.get(f"videos/{key}/from_timestamp", 0)),
                )
                for key in video_keys
            }
            episodes.append(
                Episode(episode_index, int(row["length"]), self._format_path("data_path", row, "data"), videos)
            )
        return sorted(episodes, key=lambda episode: episode.episode_index)

    def _read_episode_rows(self, video_keys: list[str]) -> list[dict[str, Any]]:
        if self.version == "v2":
            lines = read_text(self.root / "meta/episodes.jsonl").split("\n")
            return [json.loads(line) for line in lines if line.strip()]
        import pyarrow.parquet as pq

        paths = sorted(self.root.glob("meta/episodes/*/[!.]*.parquet"))
        require(paths, f"{self.root} has no meta/episodes/*/*.parquet. Download it again, or finalise the recording.")
        columns = ["episode_index", "length", "data/chunk_index", "data/file_index"]
        fields = ("chunk_index", "file_index", "from_timestamp")
        columns += [f"videos/{key}/{name}" for key in video_keys for name in fields]
        return [row for path in paths for row in pq.read_table(path, columns=columns).to_pylist()]

    def _format_path(self, template_key: str, row: dict[str, Any], prefix: str, video_key: str = "") -> Path:
        template = self.info[template_key]
        require(
            "{" not in _TEMPLATE_FIELD.sub("", template),
            f"{template_key} in {self.info_path} must have plain fields such as {{file_index:03d}}, got {template!r}.",
        )
        relative_path = PurePosixPath(
            template.format(
                video_key=video_key,
                episode_index=row["episode_index"],
                episode_chunk=row["episode_index"] // (self.info.get("chunks_size") or 1000),
                chunk_index=row.get(f"{prefix}/chunk_index"),
                file_index=row.get(f"{prefix}/file_index"),
            )
        )
        require(
            not relative_path.is_absolute() and ".." not in relative_path.parts,
            f"{template_key} in {self.info_path} must be inside the dataset, got {relative_path}.",
        )
        return self.root / relative_path

    def find_split(self, episode_index: int) -> str:
        """The episode's split, or "". A lone split holds all episodes, since merging tools leave its range stale."""
        splits = self.info.get("splits") or {}
        for name, episode_range in splits.items():
            start, _, stop = str(episode_range).partition(":")
            if len(splits) == 1 or int(start or 0) <= episode_index < float(stop or math.inf):
                return str(name)
        return ""

    def create_depth_table(self, key: str) -> np.ndarray:
        """(4096,) float32 metres of each code of a depth video. The encoder clips, so both end codes are holes."""
        info = self.get_feature_info(key)
        near_m, far_m, shift_m, use_log = (
            default if info.get(f"video.{name}") is None else info[f"video.{name}"]
            for name, default in QUANTISATION_DEFAULTS.items()
        )
        require(
            near_m < far_m < math.inf and (near_m + shift_m > 0 or not use_log),
            f"{key} in {self.info_path} needs depth_min < depth_max and depth_min + shift > 0, "
            f"got {near_m}, {far_m} and {shift_m}.",
        )
        code_count = 1 << DEPTH_CODE_BITS
        if use_log:
            table = np.geomspace(near_m + shift_m, far_m + shift_m, code_count) - shift_m
        else:
            table = np.linspace(near_m, far_m, code_count)
        table[[0, -1]] = 0
        return table.astype(np.float32)
