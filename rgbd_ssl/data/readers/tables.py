"""Detection and loading of Hugging Face `datasets`: by Hub id, from a saved directory or from parquet."""

import glob
import re
from pathlib import Path
from typing import Any

from rgbd_ssl.data.readers.split_selection import SplitNotFoundError
from rgbd_ssl.data.split_names import classify_split_name, match_split_names
from rgbd_ssl.errors import InputError, get_first_line
from rgbd_ssl.files import PathLike, is_hub_id

SAVED_MARKERS = ("dataset_dict.json", "dataset_info.json")


def is_table(path: PathLike) -> bool:
    local_path = Path(path).expanduser()
    return is_hub_id(path) or _is_saved_dataset(local_path) or bool(_find_parquet_files(local_path))


def load_table(path: PathLike, split: str | None, streaming: bool) -> Any:
    """A `Dataset`, or an `IterableDataset` when streaming. Without `split`, all splits concatenated."""
    import datasets

    local_path = Path(path).expanduser()
    try:
        if not is_hub_id(path) and not _is_saved_dataset(local_path):
            dataset_class = datasets.IterableDataset if streaming else datasets.Dataset
            # `datasets` reads each path as a glob pattern.
            return dataset_class.from_parquet([glob.escape(str(file)) for file in _find_split_files(local_path, split)])
        if is_hub_id(path):
            name, _, revision = str(path).partition("@")
            loaded = datasets.load_dataset(name, revision=revision or None, streaming=streaming)
        else:
            loaded = datasets.load_from_disk(str(local_path))
        tables_by_split = loaded if isinstance(loaded, dict) else {str(loaded.split or ""): loaded}
        selected_tables = [tables_by_split[name] for name in _select_split_names(list(tables_by_split), split, path)]
        table = selected_tables[0] if len(selected_tables) == 1 else datasets.concatenate_datasets(selected_tables)
        return table.to_iterable_dataset() if streaming and isinstance(table, datasets.Dataset) else table
    except InputError:
        raise
    except Exception as error:  # Network, Hub and Arrow errors have no common base class.
        failure = "is not a local path, and did not load from the Hub" if is_hub_id(path) else "did not load"
        raise InputError(f"{path} {failure}: {get_first_line(error.__cause__ or error)}") from error


def disable_decoding(table: Any) -> Any:
    """`table`, with image columns that give their stored bytes."""
    import datasets

    for column, feature in table.features.items():
        if isinstance(feature, datasets.Image):
            table = table.cast_column(column, datasets.Image(decode=False))
    return table


def _is_saved_dataset(local_path: Path) -> bool:
    return any((local_path / name).is_file() for name in SAVED_MARKERS) and not _find_parquet_files(local_path)


def _find_parquet_files(local_path: Path) -> list[Path]:
    if not local_path.is_dir():
        return [local_path] if local_path.suffix == ".parquet" and local_path.is_file() else []
    patterns = ("*.parquet", "data/**/*.parquet", "train*/*.parquet", "val*/*.parquet", "test*/*.parquet")
    # A Hub repository keeps its parquet under data/; an image directory may contain one as metadata.
    files = (file for pattern in patterns for file in local_path.glob(pattern))
    return sorted(file for file in files if file.name[0] != "." and file.stem != "metadata")


def _select_split_names(names: list[str], split: str | None, source: object) -> list[str]:
    if not split:
        return names
    selected = set()
    for requested in split.split("+"):
        matches = match_split_names(requested, names)
        if not matches:
            raise SplitNotFoundError(source, requested, list(filter(None, names)))
        selected.update(matches)
    return [name for name in names if name in selected]


def _find_split_files(local_path: Path, split: str | None) -> list[Path]:
    """A file's split is a word of its path: data/train-00000.parquet or val/0.parquet."""
    files = _find_parquet_files(local_path)
    base = local_path if local_path.is_dir() else local_path.parent
    names = {}
    for file in files:
        words = re.split(r"[-./]", file.relative_to(base).as_posix())
        split_words = (word for word in words if word in (split or "").split("+") or classify_split_name(word))
        names[file] = next(split_words, file.stem.split("-")[0])
    selected = _select_split_names(sorted(set(names.values())), split, local_path)
    return [file for file in files if names[file] in selected]
