"""Selecting and locking a run's directory without ever overwriting another run."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rgbd_ssl.config.fields import flatten_values, list_settings, replace_values
from rgbd_ssl.config.files import read_settings_file, serialise_settings
from rgbd_ssl.errors import InputError
from rgbd_ssl.files import write_text
from rgbd_ssl.outputs import lock_directory
from rgbd_ssl.training.settings import RunSettings

CONFIG_FILE = "config.yaml"
RESULTS_FILE = "results.json"
MAX_REPORTED_CHANGES = 3


def select_run_directory(settings: Any, name: str) -> Path:
    """`settings.output`, or the directory in checkpoints/ that has this run, or else a new one there."""
    if settings.output:
        directory = Path(settings.output).expanduser()
        _check_same_run(directory, settings)
        return directory
    default_path = Path("checkpoints", name)
    existing_paths = sorted(path for path in default_path.parent.glob(f"{name}*") if (path / CONFIG_FILE).is_file())
    numbered_paths = (default_path.with_name(f"{name}-{suffix}") for suffix in itertools.count(2))
    candidates = itertools.chain(existing_paths, [default_path], numbered_paths)
    return next(path for path in candidates if not _find_conflict(path, settings))


@contextmanager
def lock_run_directory(directory: Path, settings: Any) -> Iterator[None]:
    """Lock `directory` for this process, and write `settings` into it."""
    with lock_directory(directory):
        _check_same_run(directory, settings)
        write_text(directory / CONFIG_FILE, serialise_settings(settings))
        yield


def _check_same_run(directory: Path, settings: Any) -> None:
    if conflict := _find_conflict(directory, settings):
        raise InputError(f"{directory} {conflict}. Choose another --output; nothing there was changed.")


def _find_conflict(directory: Path, settings: Any) -> str:
    """Why `settings` cannot run in `directory`, as a predicate of a sentence; empty if they can."""
    if not (directory / CONFIG_FILE).is_file():
        is_used = directory.is_file() or any(directory.glob("[!.]*"))
        return "holds files that are not a run's" if is_used else ""
    default_settings = type(settings)()
    defaults = list_settings(default_settings)
    try:
        stored_values = read_settings_file(directory / CONFIG_FILE, defaults)
    except InputError as error:
        return f"holds settings that this release cannot read ({error})"
    if unknown_names := sorted(stored_values.keys() - defaults.keys()):
        return f"holds a different run (it has the setting {unknown_names[0]})"
    try:
        # A setting that was added since the run began had, in effect, its default.
        saved_values = _get_effective_values(replace_values(default_settings, stored_values))
    except (InputError, TypeError) as error:
        return f"holds a different run ({error})"
    current_values = _get_effective_values(settings)
    changes = []
    for name, (field, default) in sorted(defaults.items()):
        is_unrecorded = default is None and name not in stored_values and not field.metadata.get("never_resolved")
        if saved_values[name] != current_values[name] and not is_unrecorded and not field.metadata.get("resumable"):
            changes.append(f"{name} was {saved_values[name]}, now {current_values[name]}")
    return f"holds a different run ({'; '.join(changes[:MAX_REPORTED_CHANGES])})" if changes else ""


def _get_effective_values(settings: Any) -> dict[str, Any]:
    values = settings.get_effective_values() if isinstance(settings, RunSettings) else asdict(settings)
    # JSON makes tuples and lists equal.
    return json.loads(json.dumps(flatten_values(values, list_settings(settings))))
