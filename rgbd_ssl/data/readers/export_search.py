"""Finding the files that labelling tools wrote, below a dataset or beside a recording."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

from rgbd_ssl.data.decoders.units import subsample_indices
from rgbd_ssl.data.readers.directory_index import MEDIA_SUFFIXES, DirectoryIndex, get_stem, join_path
from rgbd_ssl.data.readers.names import ROLE_WORDS, parse_heading, split_words
from rgbd_ssl.data.readers.output_directories import is_output_directory
from rgbd_ssl.data.readers.roles import classify_files, group_directories

DEPTH_RECORDING_SUFFIXES = (".bag", ".mcap", ".db3", ".mkv", ".r3d")
RECORDING_SUFFIXES = (*DEPTH_RECORDING_SUFFIXES, ".mp4", ".mov", ".avi")
EXPORT_WORDS = ROLE_WORDS["labels"] | {
    "annotation", "annotations", "export", "exports", "labelled", "labeled", "boxes",
    "coco", "cvat", "labelme", "yolo", "voc",
}  # fmt: skip
CONTAINER_SUFFIXES = (".npz", ".h5", ".hdf5")
NEUTRAL_WORDS = frozenset({"my", "v", "round", "job", "studio", "class", "d"})
"""With `EXPORT_WORDS` and numbers, they name no other dataset: `labels_v2`, `label-studio`, `boxes_3d`."""
MAX_SIBLING_LEVELS = 4
MAX_SIBLING_DIRECTORIES = 300
"""A recording may lie in a home directory, which takes too long to list."""
_DIGITS = re.compile(r"[0-9]+")


def get_dataset_name(path: Path) -> str:
    return path.name if path.is_dir() else path.stem


def has_export_word(text: str) -> bool:
    return not EXPORT_WORDS.isdisjoint(split_words(text))


@lru_cache(maxsize=65536)
def _contains_name(text: str, name: str) -> bool:
    """Whether the words of `name` are consecutive words of `text`."""
    return f" {' '.join(split_words(name))} " in f" {' '.join(split_words(text))} "


class ExportSearch:
    """The files below `root` that may be exports. `recording` is set if they lie beside it, not in a dataset."""

    def __init__(self, root: Path, recording: Path | None = None, tree: DirectoryIndex | None = None) -> None:
        self.root = root
        self.recording = recording
        self.dataset_name = get_dataset_name(recording or root)
        self.tree = tree
        self.file_names: dict[str, list[str]] = {}
        """By directory relative to `root`."""
        self.sibling_names: set[str] = set()
        """The names of the other recordings in `root`."""
        if tree:
            self.file_names = {name: sorted([*tree.media[name], *tree.others[name]]) for name in tree.media}
        else:
            self._list_siblings()

    def _list_siblings(self) -> None:
        """List `root` breadth first, without the directories of other recordings and datasets."""
        assert self.recording
        queue = deque([""])
        for _ in range(MAX_SIBLING_DIRECTORIES):
            if not queue:
                break
            directory = queue.popleft()
            with suppress(OSError), os.scandir(self.root / directory) as iterator:
                entries = {entry.name: entry.is_dir() for entry in iterator}
                names = sorted(name for name in entries if name[0] != ".")
                is_inside_recording = not directory or (self.root / directory).is_relative_to(self.recording)
                is_capture = any(
                    parse_heading(name).role == "depth"
                    if entries[name]
                    else name.lower().endswith((*RECORDING_SUFFIXES, ".parquet"))
                    for name in names
                )
                if not is_inside_recording and is_capture:
                    self.sibling_names.add(directory.partition("/")[0])
                elif not (directory and is_output_directory(self.root / directory, entries)):
                    self.file_names[directory] = [name for name in names if not entries[name]]
                    if directory.count("/") + 1 < MAX_SIBLING_LEVELS:
                        children = [join_path(directory, name) for name in names if entries[name]]
                        queue.extendleft(child for child in children if self.is_related(f"{child}/"))
                        queue.extend(child for child in children if not self.is_related(f"{child}/"))
        suffixes = RECORDING_SUFFIXES + CONTAINER_SUFFIXES
        self.sibling_names.update(
            get_stem(name) for name in self.file_names.get("", ()) if name.lower().endswith(suffixes)
        )
        self.sibling_names -= {self.recording.name, self.dataset_name}

    def is_named_after_recording(self, path: str) -> bool:
        """Whether the first component of `path` contains the recording's name: `take1_labels` for `take1.bag`."""
        return _contains_name(path.partition("/")[0], self.dataset_name) and not self.is_named_after_sibling(path)

    def is_named_after_sibling(self, path: str) -> bool:
        """Beside `run.bag` and `run_2.bag`, `run_2_labels` is named after the second alone."""
        first_name = path.partition("/")[0]
        has_recording_name = _contains_name(first_name, self.dataset_name)
        return any(
            _contains_name(first_name, name) and (not has_recording_name or _contains_name(name, self.dataset_name))
            for name in self.sibling_names
            if split_words(name) != split_words(self.dataset_name)
        )

    def is_related(self, path: str) -> bool:
        """Whether the location of the file `path` shows that it is meant for this data."""
        directory, separator, _ = path.partition("/")
        if self.recording is None or not separator:
            return True
        words = {word for word in split_words(directory) if word.isalpha()}
        is_generic = has_export_word(directory) and words <= EXPORT_WORDS | NEUTRAL_WORDS
        return is_generic or self.is_named_after_recording(path)

    @cached_property
    def scene_names(self) -> set[str]:
        """The directory and file names that identify a scene, split or recording."""
        names = set(self.sibling_names)
        for directory, file_names in self.file_names.items():
            for name in file_names:
                if name.lower().endswith(RECORDING_SUFFIXES):
                    names.update(join_path(directory, get_stem(name)).split("/"))
        if self.tree:
            for directories in group_directories(self.tree):
                if any(file.role == "depth" for file in classify_files(self.tree, directories)):
                    names.update(directories[0][1].group.split("/"))
        return names - {""}

    def iter_series(self, suffix: str) -> Iterator[list[str]]:
        """The paths that end with `suffix`, grouped by directory and by their names without the digits."""
        for directory, names in self.file_names.items():
            series = defaultdict(list)
            for name in names:
                if name.lower().endswith(suffix):
                    series[_DIGITS.sub("", name)].append(join_path(directory, name))
            yield from series.values()

    def iter_images(self) -> Iterator[tuple[str, list[str]]]:
        """Each directory with the names of its image and array files."""
        for directory, names in self.file_names.items():
            yield directory, [name for name in names if name.lower().endswith(MEDIA_SUFFIXES)]

    def find_files(self, suffix: str, is_match: Callable[[Path], object]) -> list[str]:
        """The matching files. A numbered series, such as per-frame poses, is skipped if a sample has no match."""

        def is_readable_match(path: str) -> bool:
            with suppress(OSError):
                return (self.root / path).is_file() and bool(is_match(self.root / path))
            return False

        matches: list[str] = []
        for paths in self.iter_series(suffix):
            is_label_directory = has_export_word(paths[0])
            if is_label_directory or any(is_readable_match(paths[index]) for index in subsample_indices(len(paths))):
                matches += filter(is_readable_match, paths)
        return matches

    def find_nearest_file(self, directory: str, *names: str) -> str | None:
        """The first of `names` in `directory` or in its nearest parent that has one."""
        for name in names:
            if name in self.file_names.get(directory, ()):
                return join_path(directory, name)
        return self.find_nearest_file(directory.rpartition("/")[0], *names) if directory else None
