"""Frame ids and recordings as a packed dataset stores them: valid UTF-8, and without absolute paths."""

import hashlib
import os
import posixpath
from pathlib import Path, PureWindowsPath


def make_portable_names(frame_id: str, recording: str, root: Path | None, colour_path: str) -> tuple[str, str]:
    """`colour_path` is the frame's file as the dataset lists it, relative to `root` or absolute."""
    if _is_local_path(frame_id, colour_path):
        directory, name = posixpath.split(frame_id.replace("\\", "/"))
        frame_id = posixpath.join(_replace_directory(directory, root), name)
    if _is_local_path(recording, colour_path):
        recording = _replace_directory(recording, root)
    return _escape_undecodable(frame_id), _escape_undecodable(recording)


def _is_local_path(name: str, colour_path: str) -> bool:
    # PureWindowsPath accepts both separators, and drive letters.
    if PureWindowsPath(name).root or name.startswith("../"):
        return True
    # A manifest derives its ids from absolute paths without their leading slash.
    return "/" in name and colour_path.startswith(f"/{name.partition('/')[0]}/")


def _replace_directory(directory: str, root: Path | None) -> str:
    """Relative to `root` if it is inside, and otherwise a digest, which keeps distinct directories distinct."""
    path = Path("/", directory)
    if root is not None and path.is_relative_to(root):
        return "/".join(path.relative_to(root).parts)
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:12]


def _escape_undecodable(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
