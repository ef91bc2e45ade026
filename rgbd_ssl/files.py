"""Reading text, and writing files atomically."""

import json
import mmap
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rgbd_ssl.errors import InputError, get_first_line

if TYPE_CHECKING:
    from torch import Tensor

PathLike = str | os.PathLike[str]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def contains_words(path: Path, *words: str) -> bool:
    """Whether a file contains every word. It identifies a large JSON file without parsing it."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(content.find(word.encode()) >= 0 for word in words)


def read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(read_text(path), object_hook=object_hook)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({get_first_line(error)}). Restore or repair it.") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    # A directory, because safetensors creates another temporary file, which a killed process would never remove.
    temporary_directory = path.with_name(f".{path.name}.partial")
    temporary_directory.mkdir(parents=True, exist_ok=True)
    temporary_path = temporary_directory / path.name
    try:
        for stale_path in temporary_directory.iterdir():
            stale_path.unlink()
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        yield temporary_path
        temporary_path.chmod(default_mode)  # safetensors creates its files with mode 0600.
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    contiguous_tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    with write_atomically(path) as temporary_path:
        try:
            save_file(contiguous_tensors, temporary_path, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {get_first_line(error)}") from error


def is_hub_id(source: PathLike) -> bool:
    """Whether `source` has the form owner/name or owner/name@revision, and `owner` is no local path."""
    has_hub_form = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", source)
    return bool(has_hub_form) and not Path(str(source).split("/")[0]).exists()
