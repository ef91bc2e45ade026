"""Random access to the members of ZIP archives."""

import os
import zipfile
from functools import lru_cache
from pathlib import Path

MAX_OPEN_ARCHIVES = 8


def get_file_key(path: Path) -> tuple[int, ...]:
    """A cache key that changes with the file, and in a forked process, which must not share file offsets."""
    status = path.stat()
    return os.getpid(), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def open_archive(path: Path) -> zipfile.ZipFile:
    """A shared handle that threads may read from. Parsing a long capture's directory takes longer than a frame."""
    return _open_cached_archive(path, get_file_key(path))


@lru_cache(maxsize=MAX_OPEN_ARCHIVES)
def _open_cached_archive(path: Path, file_key: tuple[int, ...]) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)
