"""One recursive listing of a dataset's directory, shared by all layouts."""

import os
import posixpath
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from rgbd_ssl.data.decoders.arrays import ARRAY_SUFFIXES, IMAGE_SUFFIXES
from rgbd_ssl.data.readers.names import parse_directory, parse_heading
from rgbd_ssl.data.readers.output_directories import is_output_directory
from rgbd_ssl.data.split_names import get_canonical_split
from rgbd_ssl.errors import InputError

MAX_NESTING = 32
MEDIA_SUFFIXES = IMAGE_SUFFIXES + ARRAY_SUFFIXES
SYSTEM_DIRECTORIES = ("__MACOSX", "lost+found", "System Volume Information")


def join_path(directory: str, name: str) -> str:
    return f"{directory}/{name}" if directory else name


def get_stem(name: str) -> str:
    return name.rpartition(".")[0]


def iter_ancestors(directory: str) -> Iterator[str]:
    """Yield `directory`, then each of its parents, ending with "" for the root."""
    while directory:
        yield directory
        directory = posixpath.dirname(directory)
    yield ""


def _is_more_informative(link: str, target: str) -> bool:
    """Whether the path of a symlink states a role or a split that its target's path lacks."""
    link_name = parse_directory(link)
    target_name = parse_directory(target)
    removes_qualifier = bool(target_name.remainder) and not link_name.remainder
    adds_role = link_name.role is not None and (target_name.role is None or removes_qualifier)
    link_has_split = any(map(get_canonical_split, link.split("/")))
    target_has_split = any(map(get_canonical_split, target.split("/")))
    return adds_role or (link_has_split and not target_has_split)


def _is_shared_between_scenes(link: Path) -> bool:
    """Whether a symlink pairs another scene's files with different ones: `fog/depth -> ../clear/depth`."""
    role = parse_heading(link.name).role
    if role is None or not link.is_symlink():
        return False
    scene = link.resolve().parent
    siblings = (path for path in link.parent.iterdir() if parse_heading(path.name).role not in (None, role))
    return scene != link.parent.resolve() and any(path.is_dir() and path.resolve().parent != scene for path in siblings)


def _is_chained_symlink(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and (Path(entry.path).parent / os.readlink(entry)).is_symlink()


class DirectoryIndex:
    """File names by directory. Paths are relative to `root`, with forward slashes; the root is "".

    The output directories of rgbd-ssl are excluded, and a directory that symlinks duplicate is listed once.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.media: dict[str, list[str]] = {}
        """Image and array files."""
        self.others: dict[str, set[str]] = {}
        """All other files that are not hidden."""
        self._directory_by_real_path: dict[str, str] = {}
        self._superseded: set[str] = set()
        self._symlinks: deque[tuple[str, tuple[str, ...]]] = deque([("", ())])
        try:
            # Symlinks are followed last, so that real names take precedence.
            while self._symlinks:
                link, ancestor_paths = self._symlinks.popleft()
                self._walk_directory(link, os.path.realpath(root / link), ancestor_paths)
        except OSError as error:
            raise InputError(f"Cannot list {error.filename}: {error.strerror}. Fix or move that directory.") from error
        directories = sorted(self.media.keys() - self._superseded, key=lambda directory: directory.split("/"))
        self.media = {directory: self.media[directory] for directory in directories}
        self.others = {directory: self.others[directory] for directory in directories}

    def _walk_directory(
        self, directory: str, real_path: str, ancestor_paths: tuple[str, ...], is_shared: bool = False
    ) -> None:
        if real_path in ancestor_paths:  # A symlink cycle.
            return
        if len(ancestor_paths) > MAX_NESTING:
            raise InputError(f"{self.root} nests directories over {MAX_NESTING} deep, at {directory}. Flatten it.")
        indexed_directory = self._directory_by_real_path.setdefault(real_path, directory)
        if indexed_directory != directory and not is_shared:
            is_shared = _is_shared_between_scenes(self.root / directory)
            if not is_shared:
                if not _is_more_informative(directory, indexed_directory):
                    return
                self._superseded.add(indexed_directory)
                self._directory_by_real_path[real_path] = directory
        media: list[str] = []
        others: set[str] = set()
        hidden: set[str] = set()
        children: list[os.DirEntry[str]] = []
        with os.scandir(self.root / directory) as entries:
            for entry in entries:
                name = entry.name
                if name[0] == "." or name in SYSTEM_DIRECTORIES:
                    hidden.add(name)
                elif entry.is_dir():
                    children.append(entry)
                elif name.lower().endswith(MEDIA_SUFFIXES):
                    media.append(name)
                else:
                    others.add(name)
        if directory and is_output_directory(self.root / directory, others | hidden):
            return
        self.media[directory] = media
        self.others[directory] = others
        ancestor_paths = (*ancestor_paths, real_path)
        # Of `latest -> take1` and `take1 -> /mnt/take1`, the direct link comes first.
        for child in sorted(children, key=lambda child: (_is_chained_symlink(child), child.name)):
            child_directory = join_path(directory, child.name)
            if child.is_symlink():
                self._symlinks.append((child_directory, ancestor_paths))
            else:
                self._walk_directory(child_directory, os.path.join(real_path, child.name), ancestor_paths, is_shared)

    def iter_paths(self) -> Iterator[str]:
        return (join_path(directory, name) for directory, names in self.media.items() for name in names)

    def get_paths_by_stem(self, directory: str) -> dict[str, str]:
        """The paths of the media files in `directory`, by file stem."""
        return {get_stem(name): join_path(directory, name) for name in sorted(self.media.get(directory, ()))}

    def find_directories_with(self, *names: str) -> list[str]:
        """The directories that contain all of the non-media files `names`."""
        return [directory for directory, others in self.others.items() if others.issuperset(names)]
