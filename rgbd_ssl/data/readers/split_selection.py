"""Selection of a split's frames by a list file, a column or directory names."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from rgbd_ssl.console import logger
from rgbd_ssl.data.readers.directory_index import MEDIA_SUFFIXES, get_stem, iter_ancestors, join_path
from rgbd_ssl.data.readers.names import parse_directory, parse_name
from rgbd_ssl.data.readers.pairing import Pair
from rgbd_ssl.data.split_names import (
    SCORED_SPLITS,
    classify_split_name,
    get_canonical_split,
    match_split_names,
    match_synonyms,
)
from rgbd_ssl.errors import InputError, require, suggest_choice
from rgbd_ssl.files import read_text

LIST_DIRECTORIES = ("", "splits", "ImageSets", "ImageSets/Main", "ImageSets/Segmentation", "Tasks/Benchmark")
MAX_QUALIFIED_LIST_BYTES = 50_000_000


class SplitNotFoundError(InputError):
    def __init__(self, source: object, split: str, available: list[str]) -> None:
        hint = suggest_choice(split, available) or (f" It has: {', '.join(available[:10])}." if available else "")
        remedy = f" List its frames in {split}.txt, or put them in a directory named {split}."
        super().__init__(f"{source} has no split {split!r}.{hint or remedy}")


def parse_split_name(text: str, location: str, strict: bool) -> str:
    """Normalise a CSV cell or JSON field. `strict` rejects a malformed name, which would match no split."""
    name = unicodedata.normalize("NFKC", text).strip().lower().rstrip(".")
    if strict and not re.fullmatch(r"[\w-]*", name):
        raise InputError(f"{location}: the split {text!r} must be one word, such as train.")
    return name


def select_by_column(pairs: list[Pair], splits: dict[str, str], split: str, source: Path) -> list[Pair]:
    """`splits` maps frame ids to split names. A `split` such as train+val selects the union."""
    selected = set()
    for requested in split.split("+"):
        names = match_split_names(requested, set(splits.values()))
        if not names:
            raise SplitNotFoundError(source, requested, sorted(set(splits.values()) - {""}))
        selected.update(names)
    return [pair for pair in pairs if splits[pair.id] in selected]


def select_split(pairs: list[Pair], root: Path, split: str) -> list[Pair]:
    """The pairs of a list file or a directory that `split` names. train+val selects the union."""
    if split.lower().endswith(".txt"):
        for path in filter(Path.is_file, (root / split, Path(split))):
            return _read_split_list(pairs, path)
    splits = _FileSplits(pairs, root)
    if selected := splits.find_pairs(split):
        return selected
    pooled: dict[str, Pair] = {}
    for requested in split.split("+"):
        selected = splits.find_pairs(requested)
        if not selected:
            raise SplitNotFoundError(root, requested, splits.list_names())
        pooled |= {pair.id: pair for pair in selected}
    return list(pooled.values())


class _FileSplits:
    """The splits that a dataset's list files and directory names define."""

    def __init__(self, pairs: list[Pair], root: Path) -> None:
        self.pairs = pairs
        paths = (
            path for name in reversed(LIST_DIRECTORIES) for path in sorted((root / name).glob("[!.]*.[tT][xX][tT]"))
        )
        self.list_files = {path.stem: path for path in paths}
        self.skipped_paths: set[Path] = set()
        self.directories: defaultdict[str, list[Pair]] = defaultdict(list)
        for pair in pairs:
            self.directories[posixpath.dirname(pair.depth)].append(pair)
        self.directory_names = {name for directory in self.directories for name in directory.split("/")} - {""}

    def list_names(self) -> list[str]:
        recordings = {pair.recording.split("/")[0] for pair in self.pairs}
        return sorted((self.list_files.keys() | recordings) - {"", "classes", "intrinsics"})

    def find_pairs(self, split: str) -> list[Pair]:
        if names := match_synonyms(split, self.list_files):
            return _read_split_list(self.pairs, self.list_files[names[0]])
        canonical = get_canonical_split(split)
        if selected := self._find_in_directories(match_synonyms(split, self.directory_names) or [split]):
            scored_names = SCORED_SPLITS if canonical == "train" else ()
            listed_ids = {pair.id for name in scored_names for pair in self._find_listed(name)}
            return [pair for pair in selected if pair.id not in listed_ids]
        if canonical is None:
            return []
        if selected := self._find_listed(canonical):
            return selected
        if canonical in SCORED_SPLITS:
            return self._find_qualified(canonical)
        # The complement, since a directory such as train_station may be a scene beside others.
        scored_ids = {
            pair.id for name in SCORED_SPLITS for pair in self._find_listed(name) + self._find_qualified(name)
        }
        return [pair for pair in self.pairs if pair.id not in scored_ids] if scored_ids else []

    def _find_in_directories(self, names: list[str]) -> list[Pair]:
        matching_directories = {path for path in self.directories if any(f"/{name}/" in f"/{path}/" for name in names)}
        return (
            [pair for pair in self.pairs if posixpath.dirname(pair.depth) in matching_directories]
            if matching_directories
            else []
        )

    def _find_qualified(self, split: str) -> list[Pair]:
        return self._find_in_directories([name for name in self.directory_names if classify_split_name(name) == split])

    def _find_listed(self, split: str) -> list[Pair]:
        selected: dict[str, Pair] = {}
        for name, path in self.list_files.items():
            if get_canonical_split(name) == split:
                selected |= {pair.id: pair for pair in _read_split_list(self.pairs, path)}
            elif classify_split_name(name) == split:
                selected |= {pair.id: pair for pair in self._read_qualified_list(path)}
        return list(selected.values())

    def _read_qualified_list(self, path: Path) -> list[Pair]:
        """A file such as scannetv2_val.txt may list frames that are absent, and test_notes.txt may not be a list."""
        if path in self.skipped_paths or not path.is_file() or path.stat().st_size > MAX_QUALIFIED_LIST_BYTES:
            return []
        try:
            return _read_split_list(self.pairs, path, strict=False)
        except InputError as error:
            if not isinstance(error.__cause__, UnicodeDecodeError):
                raise
            # If it is a split list after all, its frames would be trained on without notice.
            logger.warning(f"Skipped {path}, which is not UTF-8 text. If it lists a split, save it as UTF-8.")
            self.skipped_paths.add(path)
            return []


def _read_split_list(pairs: list[Pair], path: Path, strict: bool = True) -> list[Pair]:
    """The pairs that the file `path` lists, in its order. Without `strict`, a line that names no pair is skipped."""
    by_id = {pair.id: pair for pair in pairs}
    aliases: defaultdict[str, list[Pair]] = defaultdict(list)
    selected: dict[str, Pair] = {}
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        line = line.strip().replace("\\", "/")
        if not line.strip('",;') or line.startswith("#"):
            continue
        # The depth and label files may follow on the same line, and a name may contain spaces.
        entries = [entry.strip(' "') for entry in (line, re.split(r"[\t,;]", line)[0], line.split()[0])]
        matches = [by_id[entry] for entry in entries if entry in by_id][:1]
        if not matches:
            aliases = aliases or _build_alias_index(pairs)
            candidates = (_lookup_entry(aliases, entry) for entry in reversed(entries))
            matches = next(filter(None, candidates), [])
        if strict and not matches:
            raise InputError(
                f"{path}, line {line_number}: {line[:80]!r} names no colour and depth pair. Correct or remove it."
            )
        selected |= {pair.id: pair for pair in matches}
    require(selected or not strict, f"{path} lists no frames. Write one frame id per line.")
    return list(selected.values())


def _get_frame_key(entry: str) -> str:
    """Equal for a frame's id and its files' paths, with or without the zeros that spreadsheets drop."""
    directory, name = posixpath.split(posixpath.normpath(entry))
    stem = get_stem(name) if name.lower().endswith(MEDIA_SUFFIXES) else name
    return join_path(parse_directory(directory).group, parse_name(stem).remainder)


def _build_alias_index(pairs: list[Pair]) -> defaultdict[str, list[Pair]]:
    """Pairs by frame key, by its base name, and by each directory of their recording with a trailing slash."""
    index: defaultdict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        key = _get_frame_key(pair.id)
        scenes = {
            name for directory in iter_ancestors(pair.recording) for name in (directory, posixpath.basename(directory))
        }
        scene_aliases = (unicodedata.normalize("NFC", f"{name}/") for name in scenes if name)
        for alias in {key, posixpath.basename(key), *scene_aliases}:
            index[alias].append(pair)
    return index


def _lookup_entry(index: defaultdict[str, list[Pair]], entry: str) -> list[Pair]:
    """All frames of the recording that `entry` names, or else the single frame that it matches."""
    frames = index.get(_get_frame_key(entry), [])
    recording = unicodedata.normalize("NFC", posixpath.normpath(entry))
    # 7-Scenes lists the directory seq-01 as sequence1.
    sequence = re.sub(r"^sequence(\d+)$", lambda match: f"seq-{int(match[1]):02d}", recording)
    return index.get(f"{recording}/") or index.get(f"{sequence}/") or (frames if len(frames) == 1 else [])
