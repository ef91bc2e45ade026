"""Camera intrinsics from text files and strings."""

import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from rgbd_ssl.errors import InputError, require
from rgbd_ssl.files import read_text

INTRINSICS_FILES = ("intrinsics.txt", "camera-intrinsics.txt", "camera_intrinsics.txt", "cam_K.txt", "K.txt")
MIN_SIZE_MISMATCH = 1.45
_INTRINSICS_NAMES = frozenset(name.lower() for name in INTRINSICS_FILES)
_NAMED_VALUE = re.compile(r"""^[^#\n]*?\b(?:fx|k)["']?[ \t]*[:=]""", re.IGNORECASE | re.MULTILINE)


def select_intrinsics_files(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if name.lower() in _INTRINSICS_NAMES)


def find_matrix_files(directory: Path, names: Iterable[str]) -> list[str]:
    """The `INTRINSICS_FILES` among `names`, except those with named values, which are read as calibration files."""
    return [name for name in select_intrinsics_files(names) if not _NAMED_VALUE.search(read_text(directory / name))]


def read_agreeing_intrinsics(directory: Path, names: list[str]) -> Tensor:
    """The intrinsics in the files `names` of `directory`, which must all be equal."""
    intrinsics = read_intrinsics(directory / names[0])
    for name in names[1:]:
        require(
            torch.allclose(intrinsics, read_intrinsics(directory / name), rtol=1e-3),
            f"{directory / names[0]} and {directory / name} hold different intrinsics. Keep the colour camera's.",
        )
    return intrinsics


def check_intrinsics(intrinsics: Tensor, size: tuple[int, int], name: object) -> None:
    """Raise if `intrinsics` are normalised, or belong to another resolution than `size` (height, width)."""
    (fx, _, cx), (_, fy, cy), _ = intrinsics.tolist()
    height, width = size
    low, high = sorted(((2 * cx + 1) / width, (2 * cy + 1) / height))
    if max(abs(cx), abs(cy)) <= 1 and max(fx, fy) < min(10, max(size) / 2):
        remedy = f"They are normalised: multiply fx and cx by {width}, and fy and cy by {height}."
    # Resizing moves the principal point by a similar factor on both axes, which a crop rarely does.
    elif high < 1.4 * low and (low > MIN_SIZE_MISMATCH or high < 1 / MIN_SIZE_MISMATCH):
        remedy = f"They fit about {2 * cx:.0f}×{2 * cy:.0f}: scale them to the colour images' size, in pixels."
    else:
        return
    raise InputError(
        f"The intrinsics in {name} (fx {fx:g}, fy {fy:g}, cx {cx:g}, cy {cy:g}) "
        f"do not fit images of {width}×{height}. {remedy}"
    )


def parse_intrinsics(text: str, name: object) -> Tensor:
    """(3, 3) from a matrix of 3×3, 3×4 or 4×4 numbers, or from fx, fy, cx, cy."""
    tokens = re.findall(r'[^\s,;\[\]"]+', re.sub(r"#.*", "", text))
    try:
        values = [float(word) for word in tokens]
        if len(values) == 4:
            fx, fy, cx, cy = values
            values = [fx, 0, cx, 0, fy, cy, 0, 0, 1]
        matrix = torch.tensor(values).view({9: (3, 3), 12: (3, 4), 16: (4, 4)}[len(values)])[:3, :3]
        is_pinhole = matrix[2].tolist() == [0, 0, 1] and matrix[1, 0] == 0 and (matrix.diag() > 0).all()
        if is_pinhole and matrix.isfinite().all():
            return matrix.contiguous()
    except (ValueError, KeyError):
        pass
    raise InputError(
        f"{name} does not hold intrinsics, got {' '.join(tokens)[:80]!r}. Write the rows 'fx 0 cx', '0 fy cy', "
        "'0 0 1', in pixels, with decimal points."
    )


def read_intrinsics(path: Path) -> Tensor:
    return parse_intrinsics(read_text(path), path)
