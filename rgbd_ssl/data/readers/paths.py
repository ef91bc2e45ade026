"""Resolution of the `path` that a reader receives."""

from collections.abc import Sequence
from pathlib import Path

from rgbd_ssl.files import PathLike


def resolve_path(path: PathLike) -> Path:
    return Path(path).expanduser().resolve()


def resolve_index_file(path: PathLike, file_names: Sequence[str]) -> Path:
    """The first of `file_names` that the directory `path` contains, and otherwise `path` itself."""
    local_path = resolve_path(path)
    if not local_path.is_dir():
        return local_path
    candidates = (local_path / name for name in file_names)
    return next(filter(Path.is_file, candidates), local_path)


def is_file_with_suffix(path: Path, *suffixes: str) -> bool:
    return path.suffix.lower() in suffixes and path.exists() and not path.is_dir()
