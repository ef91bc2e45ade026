"""Matching the image names in an export to the frames of a dataset."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

from rgbd_ssl.data.frame import FrameDataset
from rgbd_ssl.data.readers.directory_index import MEDIA_SUFFIXES, get_stem
from rgbd_ssl.data.readers.export_search import ExportSearch, has_export_word
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.names import parse_stem, split_words
from rgbd_ssl.data.split_names import classify_split_name, get_canonical_split
from rgbd_ssl.errors import InputError

SEPARATOR = "__"
"""Replaces the slashes of a frame id in a file name."""
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(?:-|__)")
"""Added by Label Studio."""
_ROBOFLOW_SUFFIX = re.compile(r"(?:_(?:jpe?g|png))?\.rf\.[0-9a-zA-Z]+$")
_TIMESTAMP = re.compile(r"(?<![0-9])[1-9][0-9]{9}")
"""Without leading zeros, which COCO's twelve-digit names have."""
_FRAME_INDEX = re.compile(r"[0-9]+$")


def create_image_stem(frame_id: str, dataset_name: str, is_recording: bool) -> str:
    """A file name for the frame that labelling tools keep unchanged, and that `FrameMatcher` resolves.

    A recording's exports may lie beside other recordings with the same frame ids, so its name is always included.
    """
    is_qualified = frame_id.startswith(f"{dataset_name}/") if is_recording else "/" in frame_id
    qualified_id = frame_id if is_qualified else f"{dataset_name}/{frame_id}"
    parts = (re.sub(r"[^\w.-]", "_", part) for part in qualified_id.split("/") if part.strip("."))
    return SEPARATOR.join(parts).lstrip(".")


@lru_cache(maxsize=4096)
def _normalise_scene(name: str) -> str:
    return get_canonical_split(name) or " ".join(split_words(name))


def _normalise_scenes(names: Iterable[str]) -> set[str]:
    return {_normalise_scene(part) for name in names for part in name.split(SEPARATOR)} - {""}


def _get_image_stem(path: str) -> str:
    name = posixpath.basename(path)
    return get_stem(name) if name.lower().endswith(MEDIA_SUFFIXES) else name


class FrameMatcher:
    def __init__(self, frames: FrameDataset, search: ExportSearch) -> None:
        self.frames = frames
        self.search = search
        self.dataset_names = [search.dataset_name, *(search.recording or search.root).parts[-2:]]
        self.assumed_paths: set[str] = set()
        """The exports that match only because no other recording lies beside this one."""
        self.unattributed_paths: set[str] = set()
        """The exports whose image names fit frames, but could as well be another recording's or dataset's."""

    def create_stem(self, index: int) -> str:
        return create_image_stem(self.frames.get_frame_id(index), self.search.dataset_name, bool(self.search.recording))

    def _list_frame_paths(self, index: int) -> list[str]:
        """The frame's id, and the path of its colour file if it has one."""
        colour_paths = [self.frames.get_pair(index).colour] if isinstance(self.frames, FileDataset) else []
        return [self.frames.get_frame_id(index), *colour_paths]

    @cached_property
    def _indices_by_name(self) -> tuple[dict[str, set[int]], dict[str, set[int]]]:
        """Frame indices by exact stem, and by the key that pairing uses, which ignores zeros and keywords."""
        by_stem = defaultdict(set)
        by_key = defaultdict(set)
        for index in range(len(self.frames)):
            frame_id, *colour_paths = self._list_frame_paths(index)
            stems = {posixpath.basename(frame_id), self.create_stem(index)}
            for stem in stems.union(map(_get_image_stem, colour_paths)):
                by_stem[stem].add(index)
                by_key[parse_stem(stem).remainder].add(index)
        return by_stem, by_key

    @cached_property
    def _scene_names(self) -> set[str]:
        return _normalise_scenes(self.search.scene_names)

    def _iter_candidates(self, stem: str) -> Iterator[tuple[set[int], set[str]]]:
        """For each reading of `stem`, the frames of that name, and the scene names that they must have."""
        by_stem, by_key = self._indices_by_name
        stem = _ROBOFLOW_SUFFIX.sub("", stem)
        variants = list(dict.fromkeys([stem, _UPLOAD_PREFIX.sub("", stem)]))
        readings = [(variant, set[str]()) for variant in variants]
        for variant in variants:
            scenes, separator, name = variant.rpartition(SEPARATOR)
            if separator:
                readings.append((name, _normalise_scenes([scenes])))
        for name, required_scenes in readings:
            yield by_stem.get(name, set()), required_scenes
        for name, required_scenes in readings:
            if key := parse_stem(name).remainder:
                yield by_key.get(key, set()), required_scenes

    def find_frame(self, export_path: str, image_names: Iterable[str]) -> int | None:
        """The frame that the export at `export_path` calls by one of `image_names`. Raises if several fit."""
        for image_name in image_names:
            image_path = image_name.replace("\\", "/")
            stem = _get_image_stem(image_path)
            export_stem = get_stem(posixpath.basename(export_path))
            export_split = "" if export_stem == stem else classify_split_name(export_stem) or export_stem
            location = _normalise_scenes([*export_path.split("/")[:-1], export_split])
            context = location | _normalise_scenes(image_path.split("/")[:-1])
            for candidates, required_scenes in self._iter_candidates(stem):
                if not candidates:
                    continue
                # A name that includes its recording's is unambiguous wherever the export lies.
                has_recording_name = self._has_recording_name(stem)
                if not required_scenes and not has_recording_name:
                    required_scenes = location & self._scene_names or context & self._scene_names
                indices = self._select_closest(candidates, required_scenes, context)
                if indices and (has_recording_name or self._attribute_export(export_path, stem)):
                    if len(indices) > 1:
                        raise self._create_ambiguity_error(export_path, image_name, indices)
                    return indices[0]
        return None

    def _has_recording_name(self, stem: str) -> bool:
        return bool(self.search.recording) and self.search.is_named_after_recording(_FRAME_INDEX.sub("", stem))

    def _attribute_export(self, export_path: str, stem: str) -> bool:
        """Whether an image name without the recording's means this one. Records what is assumed or rejected."""
        search = self.search
        if search.recording is None or _TIMESTAMP.search(stem) or search.is_named_after_recording(export_path):
            return True
        is_related = search.is_related(export_path)
        if is_related and not search.sibling_names:
            self.assumed_paths.add(export_path)
            return True
        directory = export_path.partition("/")[0]
        if (is_related or has_export_word(directory)) and not search.is_named_after_sibling(export_path):
            self.unattributed_paths.add(export_path)
        return False

    def _select_closest(self, candidates: set[int], required_scenes: set[str], context: set[str]) -> list[int]:
        """Of the `candidates` in `required_scenes`, those that share the most directory names with `context`."""
        scores = {}
        for index in sorted(candidates):
            directories = [name for path in self._list_frame_paths(index) for name in path.split("/")[:-1]]
            scenes = _normalise_scenes(directories)
            if required_scenes <= scenes | _normalise_scenes(self.dataset_names):
                scores[index] = len(scenes & context)
        return [index for index, score in scores.items() if score == max(scores.values())]

    def _create_ambiguity_error(self, export_path: str, image_name: str, indices: list[int]) -> InputError:
        first_id, second_id = map(self.frames.get_frame_id, indices[:2])
        return InputError(
            f"{self.search.root / export_path} labels {image_name!r}, which could be frame {first_id} or {second_id}. "
            f"Move the export into a directory named after its recording, or name the image "
            f"{self.create_stem(indices[0])}."
        )
