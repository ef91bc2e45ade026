"""A cache shard: one safetensors file, whose tensors are named `FRAME_SLOT.NAME`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

HEADER_BYTES_PER_FRAME = 1024
ALIGNMENT_BYTES = 8
SIZE_FIELD_BYTES = 8
DTYPE_PREFIXES = {"u": "U", "i": "I", "f": "F"}


def write_shard(path: Path, entries: Iterable[dict[str, Tensor]], frame_count: int) -> None:
    """Write each frame's tensors as they arrive, and then the header into the space reserved for it.

    `safetensors.save_file` needs all tensors at once, and holding a shard in memory costs more than decoding it.
    """
    header: dict[str, Any] = {}
    names = []
    header_size = HEADER_BYTES_PER_FRAME * frame_count
    offset = 0
    with path.open("wb") as file:
        file.seek(SIZE_FIELD_BYTES + header_size)
        for slot, entry in enumerate(entries):
            names.append(" ".join(entry))
            tensors = sorted(entry.items(), key=lambda item: -item[1].element_size())
            # The format allows no gaps, and a memory-mapped tensor must be aligned.
            if padding_size := -sum(tensor.nbytes for tensor in entry.values()) % ALIGNMENT_BYTES:
                tensors.append(("padding", torch.zeros(padding_size, dtype=torch.uint8)))
            for name, tensor in tensors:
                array = tensor.contiguous().numpy()
                dtype = f"{DTYPE_PREFIXES[array.dtype.kind]}{8 * array.itemsize}"
                data_offsets = (offset, offset + array.nbytes)
                header[f"{slot}.{name}"] = {"dtype": dtype, "shape": array.shape, "data_offsets": data_offsets}
                offset += file.write(array.data)
        header["__metadata__"] = {"frames": json.dumps(names)}
        text = json.dumps(header).encode().ljust(header_size)
        assert len(text) == header_size
        file.seek(0)
        file.write(header_size.to_bytes(SIZE_FIELD_BYTES, "little") + text)


def map_shard(path: Path) -> tuple[Any, list[str]]:
    """The memory-mapped shard, and the space-separated tensor names of each of its frames."""
    shard = safe_open(path, "pt")
    return shard, json.loads(shard.metadata()["frames"])


def is_valid_shard(path: Path) -> bool:
    try:
        with safe_open(path, "pt"):
            return True
    except (SafetensorError, FileNotFoundError):
        return False
