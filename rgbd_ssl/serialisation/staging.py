"""Replacing the files of an export as a unit."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

STAGING_DIRECTORY = ".export.partial"


@contextmanager
def stage_files(directory: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield a staging directory whose files then replace `names` in `directory`. Names not staged are removed.

    `names[0]` identifies an rgbd-ssl export, so it is never absent once it exists. The export must not load without
    `names[-1]`, which is removed first and moved last: a kill leaves the old export, the new one, or neither.
    """
    staging_directory = directory / STAGING_DIRECTORY
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        for name in reversed(names[1:]):
            (directory / name).unlink(missing_ok=True)
        for name in names:
            if (staging_directory / name).exists():
                (staging_directory / name).replace(directory / name)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
