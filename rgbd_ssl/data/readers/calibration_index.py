"""Finding the calibration files that apply to a frame, and selecting its cameras among their entries."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from rgbd_ssl.data.decoders.calibration_fields import Words, split_key
from rgbd_ssl.data.decoders.calibration_files import (
    MAX_FILE_BYTES,
    CalibrationEntry,
    Role,
    get_name,
    read_calibration_file,
)
from rgbd_ssl.data.decoders.sidecars import (
    CALIBRATION_DIRECTORY,
    MAX_NUMBERED_FILES,
    PARENT_LEVELS,
    TEXT_SUFFIXES,
    is_outside_dataset,
)
from rgbd_ssl.errors import InputError

MAX_NAMED_CAMERAS = 64
"""More names in one directory are those of frames."""
_CALIBRATION_NAME = re.compile(r"calib|trinsic|cam(?!p)|sensor|_metadata\.csv", re.IGNORECASE)
"""Only these files are read above the dataset, and only their errors stop the opening."""
_DIGITS = re.compile(r"[0-9]+")


class Candidates(NamedTuple):
    """The entries that may describe one frame. Several of a kind must be equal, or differ in their image size."""

    colour: tuple[CalibrationEntry, ...] = ()
    depth: tuple[CalibrationEntry, ...] = ()
    extrinsics: tuple[CalibrationEntry, ...] = ()


@dataclass
class CalibrationFiles:
    """The calibration in one directory and in its subdirectories such as `calib/`."""

    entries: defaultdict[Words, list[CalibrationEntry]] = field(default_factory=lambda: defaultdict(list))
    """By name."""
    series: defaultdict[Words, list[Path]] = field(default_factory=lambda: defaultdict(list))
    """Numbered files by name. They are read on use, since there may be one per frame."""
    paths: set[Path] = field(default_factory=set)
    error: str = ""
    """Raised on use, so that the `intrinsics` option can replace an invalid file."""
    dataset_words: frozenset[str] | None = None
    """The words of the dataset's path, if the directory is outside it. Then its subdirectories and the entries with
    other names belong to other datasets."""

    def add_entries(self, entries: Iterable[CalibrationEntry]) -> None:
        for entry in entries:
            self.entries[entry.name].append(entry)
            self.paths.add(entry.path)

    def add_directory(self, directory: Path, is_above_root: bool = False, nesting: int = 0) -> None:
        series: defaultdict[str, list[str]] = defaultdict(list)
        for name in os.listdir(directory) if os.access(directory, os.R_OK | os.X_OK) else ():
            if "." not in name:
                is_searched = nesting < 2 and self.dataset_words is None
                if is_searched and CALIBRATION_DIRECTORY.fullmatch(name) and (directory / name).is_dir():
                    self.add_directory(directory / name, is_above_root, nesting + 1)
            elif name.lower().endswith((*TEXT_SUFFIXES, "_metadata.csv")) and name[0] != ".":
                series[_DIGITS.sub("", name)].append(name)
        for pattern, names in sorted(series.items()):
            is_named = bool(_CALIBRATION_NAME.search(f"{directory.name}/{pattern}" if nesting else pattern))
            paths = [directory / name for name in sorted(names)] if is_named or not is_above_root else []
            if len(paths) <= MAX_NUMBERED_FILES:
                self.add_entries(entry for path in paths for entry in self._read_file(path, is_named))
            elif self.dataset_words is None and self._read_file(paths[0], is_named):
                self.paths.update(paths)
                for path in paths:
                    self.series[get_name(split_key(path.stem), is_frame=True)].append(path)

    def _read_file(self, path: Path, is_named: bool) -> list[CalibrationEntry]:
        try:
            return read_calibration_file(path) if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES else []
        except InputError as error:
            self.error = self.error or (str(error) if is_named else "")
            return []

    def select_entries(self, names: Sequence[Words], words: frozenset[str]) -> list[list[CalibrationEntry]]:
        """Lists of entries, from the most specific to the least. `names` and `words` are those of a frame's path."""
        if self.error:
            raise InputError(self.error)
        matches = [
            self.entries.get(name, [])
            + [entry for path in self.series.get(name, ()) for entry in read_calibration_file(path)]
            for name in names
        ]
        is_per_frame = len(self.entries) > MAX_NAMED_CAMERAS
        others = [] if is_per_frame else [entry for entries in self.entries.values() for entry in entries]
        matches.append([entry for entry in others if entry.name and words.issuperset(entry.name)])
        if self.dataset_words is not None:
            others = [entry for entry in others if self.dataset_words.issuperset(entry.name)]
        # A number that matches nothing belongs to another frame or scene.
        return [*matches, self.entries.get((), []), [entry for entry in others if not "".join(entry.name).isdigit()]]


class CalibrationIndex:
    """Reads each directory once. Of the directories above a frame's files, the nearest that has a camera applies."""

    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.abspath(root))
        self.directories: dict[Path, CalibrationFiles] = {}
        self._shared_candidates: dict[tuple[str, str], Candidates] = {}
        self._chains: dict[str, list[tuple[Path, CalibrationFiles]]] = {}

    def list_files(self, directory: str) -> list[tuple[Path, CalibrationFiles]]:
        """The directories with calibration at or above `directory`, which is relative to the root; nearest first."""
        if directory not in self._chains:
            path = Path(os.path.normpath(self.root / directory))
            top_parents = self.root.parents[:PARENT_LEVELS]
            ancestors = [
                ancestor
                for level, ancestor in enumerate((path, *path.parents))
                if ancestor.is_relative_to(self.root)
                or ancestor in top_parents
                or (level <= PARENT_LEVELS and ancestor not in self.root.parents)
            ]
            chain = [(ancestor, self._read_directory(ancestor)) for ancestor in ancestors]
            self._chains[directory] = [(ancestor, files) for ancestor, files in chain if files.paths or files.error]
        return self._chains[directory]

    def _read_directory(self, directory: Path) -> CalibrationFiles:
        if directory not in self.directories:
            files = CalibrationFiles()
            if is_outside_dataset(directory, self.root):
                files.dataset_words = frozenset(get_name(split_key(" ".join(self.root.relative_to(directory).parts))))
            files.add_directory(directory, is_above_root=directory in self.root.parents)
            self.directories[directory] = files
        return self.directories[directory]

    def exclude_parents(self, path: Path) -> None:
        """Forget the calibration in the directories above `path`."""
        self.directories |= {directory: CalibrationFiles() for directory in Path(os.path.abspath(path)).parents}
        self._shared_candidates.clear()
        self._chains.clear()

    def get_relative_paths(self) -> set[str]:
        paths = (path for files in self.directories.values() for path in files.paths)
        return {path.relative_to(self.root).as_posix() for path in paths if path.is_relative_to(self.root)}

    def find_candidates(self, colour_path: str, depth_path: str) -> Candidates:
        """For the frame with these files, which are relative to the root."""
        directories = (os.path.dirname(colour_path), os.path.dirname(depth_path))
        if directories in self._shared_candidates:
            return self._shared_candidates[directories]
        colour_chain, depth_chain = map(self.list_files, directories)
        colour_parents = Path(os.path.normpath(self.root / colour_path)).parents
        colour = list_matches(colour_path, [files for _, files in colour_chain])
        depth = []
        for directory, files in depth_chain:
            for entries in list_matches(depth_path, [files]):
                # A camera of no stated role in the depth's own directory is the depth camera, as in EuRoC.
                is_depth_directory = directory not in colour_parents
                depth.append(
                    [
                        replace(entry, role="depth") if is_depth_directory and entry.role == "unknown" else entry
                        for entry in entries
                    ]
                )
        candidates = select_candidates(colour, depth)
        # Without named entries, nothing depends on the frame's name.
        if not any(files.series or any(files.entries) for _, files in (*colour_chain, *depth_chain)):
            self._shared_candidates[directories] = candidates
        return candidates


def list_matches(path: str, chain: Sequence[CalibrationFiles]) -> list[list[CalibrationEntry]]:
    """The entries of `chain` for the file or frame `path`, in lists from the most specific to the least."""
    directory, _, file_name = path.rpartition("/")
    stem = re.sub(r"\.[A-Za-z]\w*$", "", file_name)
    keys = [split_key(part) for part in (stem, *reversed(directory.split("/")))]
    names = [name for key in keys for is_frame in (False, True) if (name := get_name(key, is_frame))]
    words = frozenset(word for key in keys for word in get_name(key) if not word.isdigit())
    return [entries for files in chain for entries in files.select_entries(list(dict.fromkeys(names)), words)]


def select_candidates(colour: list[list[CalibrationEntry]], depth: list[list[CalibrationEntry]]) -> Candidates:
    """From the results of `list_matches` for a frame's colour and depth."""

    def select_role(matches: list[list[CalibrationEntry]], *roles: Role) -> tuple[CalibrationEntry, ...]:
        by_role = (tuple(entry for entry in entries if entry.role == role) for entries in matches for role in roles)
        return next(filter(None, by_role), ())

    return Candidates(
        select_role(colour, "colour", "unknown"),
        select_role(depth, "depth") or select_role(depth, "infrared"),
        select_role(depth, "extrinsics") or select_role(colour, "extrinsics"),
    )
