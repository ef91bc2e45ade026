"""The reader of LeRobot datasets of format v2 and v3. Each episode of each camera is a recording."""

import glob
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rgbd_ssl.data.decoders.labels import convert_label_array
from rgbd_ssl.data.decoders.units import UNITS_PER_METRE, DepthUnit, parse_unit
from rgbd_ssl.data.decoders.video import VideoStream
from rgbd_ssl.data.readers.captures.lerobot_metadata import DEPTH_CODE_BITS, INFO_FILE, Episode, LeRobotMetadata
from rgbd_ssl.data.readers.captures.scan import CaptureScan
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, join_path
from rgbd_ssl.data.readers.recording import Recording
from rgbd_ssl.data.readers.table_rows import RowDecoder, find_image_columns
from rgbd_ssl.data.readers.tables import disable_decoding
from rgbd_ssl.errors import InputError, UnreadableFileError, get_first_line, require
from rgbd_ssl.files import contains_words

LAYOUT = "LeRobot"
MAX_EPISODE_FRAMES = 10_000_000


def is_dataset(directory: Path) -> bool:
    return (directory / INFO_FILE).is_file() and contains_words(directory / INFO_FILE, '"codebase_version"')


def find_captures(tree: DirectoryIndex) -> list[str]:
    parents = (directory.rpartition("/") for directory in tree.find_directories_with("info.json"))
    return [parent for parent, _, name in parents if name == "meta" and is_dataset(tree.root / parent)]


@contextmanager
def _translate_errors(root: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else get_first_line(error)
        raise InputError(f"{root} does not follow LeRobot's format: {cause}. Restore or repair meta/.") from error


def find_hub_dataset(hub_id: str) -> Path | None:
    """The cache directory of a Hub dataset, with only `INFO_FILE` downloaded, or None if it is not LeRobot's."""
    import huggingface_hub

    name, _, revision = hub_id.partition("@")
    try:
        info_path = huggingface_hub.hf_hub_download(name, INFO_FILE, repo_type="dataset", revision=revision or None)
    except Exception:  # The table reader is tried next, and reports a Hub that cannot be reached.
        return None
    root = Path(info_path).parents[1]
    return root if is_dataset(root) else None


def download_dataset(hub_id: str, cameras: Sequence[str]) -> Path:
    """Download the metadata and the files that the selected cameras need, and return the cache directory."""
    import huggingface_hub

    root = find_hub_dataset(hub_id)
    if root is None:
        raise InputError(f"{INFO_FILE} of {hub_id} did not download from the Hub. Check the connection.")
    with _translate_errors(hub_id):
        metadata = LeRobotMetadata(root)
        keys = [key for keys in metadata.select_features(cameras, hub_id).by_camera.values() for key in keys.values()]
        patterns = {f"*/{key}/*" if metadata.is_video(key) else "data/*" for key in keys}
    try:
        # The directory is named after the commit, so the files match the INFO_FILE that was read.
        huggingface_hub.snapshot_download(
            hub_id.partition("@")[0], repo_type="dataset", revision=root.name, allow_patterns=["meta/*", *patterns]
        )
    except Exception as error:  # Network and Hub errors have no common base class.
        raise InputError(f"{hub_id} did not download from the Hub: {get_first_line(error)}") from error
    return root


class EpisodeRecording(Recording):
    """`sources` has, for each role, a video or a table, and the index in it of each frame."""

    def __init__(
        self,
        name: str,
        paths: list[Path],
        sources: dict[str, tuple[Any, np.ndarray]],
        decoder: RowDecoder,
        frame_indices: np.ndarray,
    ) -> None:
        super().__init__(name, paths)
        self.frame_indices = frame_indices
        self.sources = sources
        self.decoder = decoder
        self.depth_table: np.ndarray | None = None
        """The depth in `unit` of each code of a quantised video."""

    def __len__(self) -> int:
        return len(self.frame_indices)

    def get_frame_name(self, index: int) -> str:
        return f"{self.frame_indices[index]:06d}"

    def _read_row(self, role: str, index: int) -> dict[str, Any]:
        table, row_indices = self.sources[role]
        return dict(table[int(row_indices[index])])

    def _describe_frame(self, index: int) -> str:
        return f"{self.decoder.source}, frame {self.name}/{self.get_frame_name(index)}"

    def read_colour(self, index: int) -> Tensor:
        source, indices = self.sources["colour"]
        if isinstance(source, VideoStream):
            return source.read_rgb(indices[index])
        return self.decoder.read_colour(self._read_row("colour", index), self._describe_frame(index))

    def read_stored_depth(self, index: int) -> np.ndarray:
        source, indices = self.sources["depth"]
        if not isinstance(source, VideoStream):
            return self.decoder.read_stored_depth(self._read_row("depth", index), self._describe_frame(index))
        values = source.read_plane(indices[index])
        return values if self.depth_table is None else self.depth_table.take(values, mode="clip")

    def has_labels(self) -> bool:
        return "labels" in self.sources

    def read_labels(self, index: int) -> Tensor | None:
        row = self._read_row("labels", index)
        return convert_label_array(self.decoder.decode_array(row, "labels", self._describe_frame(index), (), "stored"))

    def get_frame_key(self, index: int) -> object:
        indices = [int(indices[index]) for _, indices in self.sources.values()]
        return self.decoder.columns, indices


class _EpisodeFiles:
    """Opens each video and parquet file once, since in v3 many episodes share one."""

    def __init__(
        self, metadata: LeRobotMetadata, episodes: list[Episode], columns: list[str], notes: list[str]
    ) -> None:
        self.metadata = metadata
        self.notes = notes
        self.open_video = cache(self._open_video)
        self.get_depth_table = cache(self._create_depth_table)
        self.tables: dict[str, Any] = {}
        self.dtypes: dict[str, str] = {}
        self.rows_by_episode: defaultdict[int, list[int]] = defaultdict(list)
        paths = dict.fromkeys(episode.data_path for episode in episodes) if columns else {}
        if readable_paths := list(filter(self._is_readable_table, paths)):
            self._load_tables(readable_paths, columns)

    def _open_video(self, path: Path) -> VideoStream | None:
        try:
            if path.is_file():
                video = VideoStream(path)
                self.notes += video.describe_truncation()
                return video
            self.notes.append(f"{path} is missing.")
        except UnreadableFileError as error:
            self.notes.append(str(error))
        return None

    def _create_depth_table(self, key: str, unit: str) -> np.ndarray:
        return self.metadata.create_depth_table(key) * UNITS_PER_METRE[unit]

    def _is_readable_table(self, path: Path) -> bool:
        import pyarrow.parquet as pq

        try:
            return bool(pq.read_metadata(path).num_rows)
        except (OSError, ValueError) as error:
            self.notes.append(f"{path} is missing or truncated: {get_first_line(error)}")
            return False

    def _load_tables(self, paths: list[Path], columns: list[str]) -> None:
        import datasets

        try:
            # `datasets` reads each path as a glob pattern.
            table = disable_decoding(datasets.Dataset.from_parquet([glob.escape(str(path)) for path in paths]))
        except Exception as error:  # Arrow errors have no common base class.
            cause = get_first_line(error.__cause__ or error)
            raise InputError(f"The parquet files of {self.metadata.root} did not load: {cause}") from error
        self.dtypes = find_image_columns(table.features)
        self.tables = {column: table.select_columns(column) for column in columns}
        episode_indices = table.select_columns("episode_index").with_format("numpy")[:]["episode_index"]
        for row_index, episode_index in enumerate(np.stack(episode_indices).ravel().tolist()):
            self.rows_by_episode[episode_index].append(row_index)

    def locate_frames(self, episode: Episode, key: str) -> tuple[Any, np.ndarray]:
        """The video or table of the feature `key`, and the index in it of each frame; -1 where it is missing."""
        indices = np.full(episode.length, -1)
        if key not in episode.videos:
            row_indices = self.rows_by_episode[episode.episode_index][: episode.length]
            indices[: len(row_indices)] = row_indices
            return self.tables.get(key), indices
        path, start_s = episode.videos[key]
        video = self.open_video(path)
        if not video:
            return None, indices
        times_s = start_s + np.arange(episode.length) / self.metadata.fps
        tolerance_s = 0.5 / self.metadata.fps
        nearest = video.times_s.searchsorted(times_s - tolerance_s).clip(max=len(video) - 1)
        return video, np.where(abs(video.times_s[nearest] - times_s) < tolerance_s, nearest, -1)


def add_recordings(scan: CaptureScan, directory: str) -> None:
    root = scan.root / directory
    with _translate_errors(root):
        metadata = LeRobotMetadata(root)
        by_camera, unpaired = metadata.select_features(scan.cameras, root)
        keys = [key for by_role in by_camera.values() for key in by_role.values()]
        episodes = metadata.read_episodes(list(filter(metadata.is_video, keys)))
        for episode in episodes:
            require(
                0 <= episode.length <= MAX_EPISODE_FRAMES,
                f"An episode of {root} has {episode.length} frames, and the limit is {MAX_EPISODE_FRAMES}.",
            )
        files = _EpisodeFiles(metadata, episodes, [key for key in keys if not metadata.is_video(key)], scan.notes)
        for camera, by_role in by_camera.items():
            decoder = RowDecoder(files.dtypes, by_role, str(root))
            for episode in episodes:
                name = join_path(directory, "/".join(filter(None, (f"episode_{episode.episode_index:06d}", camera))))
                scan.recordings.append(_create_recording(name, episode, files, decoder, scan))
    scan.unpaired += [join_path(directory, f"column {key}") for key in unpaired]
    scan.used_paths += [*root.glob("meta/**/*"), *(episode.data_path for episode in episodes)]


def _create_recording(
    name: str, episode: Episode, files: _EpisodeFiles, decoder: RowDecoder, scan: CaptureScan
) -> EpisodeRecording:
    metadata = files.metadata
    sources = {role: files.locate_frames(episode, key) for role, key in decoder.columns.items()}
    frame_indices = np.flatnonzero(np.all([indices >= 0 for _, indices in sources.values()], axis=0))
    if len(frame_indices) < episode.length:
        scan.notes.append(
            f"{name}: dropped {episode.length - len(frame_indices)} of {episode.length} frames, whose data is missing."
        )
    paths = [episode.videos[key][0] if key in episode.videos else episode.data_path for key in decoder.columns.values()]
    sources = {role: (source, indices[frame_indices]) for role, (source, indices) in sources.items()}
    recording = EpisodeRecording(name, [metadata.info_path, *paths], sources, decoder, frame_indices)
    depth_key = decoder.columns["depth"]
    recording.times_s = frame_indices / metadata.fps
    recording.split = metadata.find_split(episode.episode_index)
    recording.unit = parse_unit(metadata.get_feature_info(depth_key).get("depth_unit"))
    recording.unit_group = (metadata.root, depth_key)
    depth_source = sources["depth"][0]
    if isinstance(depth_source, VideoStream) and _is_quantised(metadata, depth_key, depth_source, scan.unit):
        # In the recorded unit, so that a specified unit corrects it as it does for images.
        recording.unit = "mm" if recording.unit == "mm" else "m"
        recording.depth_table = files.get_depth_table(depth_key, recording.unit)
    return recording


def _is_quantised(metadata: LeRobotMetadata, key: str, video: VideoStream, unit: DepthUnit | None) -> bool:
    """False for video of raw values. Raises for video that gives no distances."""
    if video.pixel_format.endswith((f"{DEPTH_CODE_BITS}le", f"{DEPTH_CODE_BITS}be")) and metadata.is_depth_map(key):
        return True
    require(
        video.pixel_format.startswith("gray16") or unit == "relative",
        f"{key} in {metadata.root} is {video.pixel_format} video, which has no depth scale. Record depth as images "
        "or as LeRobot's 12-bit depth video. If brighter is farther, set the depth unit to relative.",
    )
    return False
