"""Commands overwrite only what rgbd-ssl wrote, recognised by content, and replace it whole or not at all."""

import hashlib
import os
import shutil
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from rgbd_ssl.console import logger
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.files import contains_words, read_json, write_json
from rgbd_ssl.formats.versions import check_format_version

MARKER_FILE = ".rgbd-ssl-output.json"
MARKER_VERSION = 1
STAGING_DIRECTORY = ".rgbd-ssl-output.partial"
SEGMENTATION_SCORE_KEYS = frozenset(("mIoU", "per_class"))
DETECTION_SCORE_KEYS = frozenset(("AP3D", "per_dataset"))
LOCK_TIMEOUT_S = 45
"""A stopped run may still be saving, and the workers of a killed run take seconds to exit."""


def check_output_file(path: Path, is_previous_output: Callable[[Path], bool], description: str) -> None:
    """Raise unless `path` is absent, is empty, or satisfies `is_previous_output`. Call it before any slow work."""
    require(
        not os.path.lexists(path) or (path.is_file() and (not path.stat().st_size or is_previous_output(path))),
        f"{path} exists and is not recognised as {description} written by rgbd-ssl. Choose another output path, "
        "or delete it.",
    )


def check_json_output(path: Path, description: str, version: int, *key_sets: Collection[str]) -> None:
    """A previous output has a format version up to `version`, and every key of one of `key_sets`."""

    def is_previous_output(path: Path) -> bool:
        try:
            content = read_json(path) if contains_words(path, '"format_version"') else None
        except InputError:
            return False
        if not isinstance(content, dict) or not any(content.keys() >= set(keys) for keys in key_sets):
            return False
        check_format_version(content.get("format_version"), version, path)
        return True

    check_output_file(path, is_previous_output, description)


def check_probe_output(path: Path, version: int = 1) -> None:
    check_json_output(path, "probe scores", version, ("mIoU",))


def check_npz_output(path: Path, description: str, array_names: Collection[str]) -> None:
    def is_previous_output(path: Path) -> bool:
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return set(archive.namelist()) == {f"{name}.npy" for name in array_names}
        return False

    check_output_file(path, is_previous_output, description)


@contextmanager
def replace_output_directory(
    directory: Path, entry_names: Collection[str], list_legacy_files: Callable[[Path], Collection[str]]
) -> Iterator[Path]:
    """Yield an empty directory whose entries, all in `entry_names`, then replace the previous output in `directory`.

    The marker records each written file's digest. `list_legacy_files` gives the relative paths of the output in
    a directory without one. Other entries of `directory` are not touched.
    """
    with _lock_staging_directory(directory) as staging:
        new_directory = staging / "new"
        new_directory.mkdir()
        _find_previous_output(directory, entry_names, list_legacy_files)
        yield new_directory
        digests = {name: _hash_file(new_directory / name) for name in _list_files(new_directory)}
        write_json(new_directory / MARKER_FILE, {"format_version": MARKER_VERSION, "files": digests})
        # Checked again, because files may have been added during inference.
        previous_names, hidden_files = _find_previous_output(directory, entry_names, list_legacy_files)
        for name in hidden_files:
            (new_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(directory / name, new_directory / name, follow_symlinks=False)
        _swap_entries(directory, previous_names, new_directory, staging / "old")


@contextmanager
def _lock_staging_directory(directory: Path) -> Iterator[Path]:
    require(directory.is_dir() or not os.path.lexists(directory), f"{directory} is a file. Choose another --output.")
    existed = directory.exists()
    staging = directory / STAGING_DIRECTORY
    staging.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(staging / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is writing to {directory}. Choose another --output.") from None
    try:
        with lock:
            try:
                for name in ("new", "old"):  # Left by a killed process.
                    shutil.rmtree(staging / name, ignore_errors=True)
                yield staging
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    finally:
        if not existed:
            with suppress(OSError):
                directory.rmdir()  # Succeeds only if nothing was written.


def _find_previous_output(
    directory: Path, entry_names: Collection[str], list_legacy_files: Callable[[Path], Collection[str]]
) -> tuple[list[str], list[str]]:
    """The entries to replace, and the hidden files within them (such as .DS_Store), which are preserved."""
    marker = directory / MARKER_FILE
    check_json_output(marker, "an output marker", MARKER_VERSION, ("files",))
    digests = read_json(marker)["files"] if marker.exists() else dict.fromkeys(list_legacy_files(directory))
    require(isinstance(digests, dict), f"{marker} is damaged. Delete it, or choose another --output.")
    candidates = {*entry_names, *(name.partition("/")[0] for name in digests)}
    previous_names = sorted(candidates.intersection(os.listdir(directory)) - {STAGING_DIRECTORY, MARKER_FILE})
    hidden_files = []
    for name in (name for entry in previous_names for name in _list_files(directory, entry)):
        path = directory / name
        if name not in digests and "/." in name:
            hidden_files.append(name)
            continue
        require(
            name in digests and path.is_file() and not path.is_symlink() and digests[name] in (None, _hash_file(path)),
            f"{path} was not written by rgbd-ssl, or has changed since. Move it, or choose another --output.",
        )
    return previous_names, hidden_files


def _swap_entries(directory: Path, previous_names: list[str], new_directory: Path, old_directory: Path) -> None:
    """Moves all previous entries out before any new entry in, so that even SIGKILL cannot mix two outputs."""
    old_directory.mkdir()
    old_names = [*previous_names, MARKER_FILE] if (directory / MARKER_FILE).exists() else previous_names
    new_names = sorted(os.listdir(new_directory), key=lambda name: name != MARKER_FILE)
    moves = [(directory / name, old_directory / name) for name in old_names]
    moves += [(new_directory / name, directory / name) for name in new_names]
    with ExitStack() as rollback:
        for source, target in moves:
            source.rename(target)
            rollback.callback(target.rename, source)
        rollback.pop_all()


def _list_files(directory: Path, name: str = "") -> Iterator[str]:
    """Paths relative to `directory` of the files at or below `name`. Symbolic links count as files."""
    path = directory / name
    if name and (path.is_symlink() or not path.is_dir()):
        yield name
        return
    for child in sorted(os.listdir(path)):
        yield from _list_files(directory, f"{name}/{child}" if name else child)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".lock")
    try:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            logger.warning(f"Another process is using {directory}. Waiting up to {LOCK_TIMEOUT_S} s for it to end.")
            lock.acquire(timeout=LOCK_TIMEOUT_S)
    except Timeout:
        raise InputError(f"{directory} is in use by a running job. Stop it, or choose another --output.") from None
    try:
        yield
    finally:
        lock.release()
