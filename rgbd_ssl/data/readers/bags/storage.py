"""Random access to the serialised messages of a bag file.

rosbags deserialises the messages. Its readers only iterate, and reject a file whose recording was interrupted, so
the subclasses of `Storage` locate the messages.
"""

import bz2
import io
import sys
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from rgbd_ssl.errors import get_first_line, import_extra

MAX_CHUNK_BYTES = 1 << 29
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
UNCHUNKED = 0
"""The chunk index of records outside any chunk, whose offsets are file positions."""


class Connection(NamedTuple):
    topic: str
    message_type: str
    """The name without its package, such as CompressedImage."""
    serialisation: str
    """ros1 or cdr, if rosbags can deserialise it."""


class Chunk(NamedTuple):
    position: int
    size: int
    compression: str
    uncompressed_size: int


def import_zstd() -> Any:
    return import_extra("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "ros")


def decompress_bytes(data: bytes, compression: str, max_bytes: int) -> bytes:
    """At most `max_bytes` from the start of a stream, which may be incomplete."""
    if compression == "lz4":
        decompressor = import_extra("lz4.frame", "ros").LZ4FrameDecompressor()
    elif compression == "zstd":
        decompressor = import_zstd().ZstdDecompressor()
    elif compression == "bz2":
        decompressor = bz2.BZ2Decompressor()
    else:
        raise ValueError(f"its compression {compression[:20]!r} is not lz4, zstd or bz2")
    try:
        return decompressor.decompress(data, max_length=max_bytes)
    except Exception as error:  # Each library has its own type.
        raise ValueError(f"its {compression} data is damaged ({get_first_line(error)})") from error


def read_exactly(stream: BinaryIO, size: int) -> bytes:
    if size > MAX_CHUNK_BYTES:
        raise ValueError(f"a record declares {size} bytes and the limit is {MAX_CHUNK_BYTES}")
    data = stream.read(size)
    if len(data) < size:
        raise EOFError("a record is incomplete")
    return data


@lru_cache(maxsize=16)
def read_compressed_chunk(path: Path, mtime_ns: int, chunk: Chunk) -> bytes:
    """`mtime_ns` only invalidates the cache."""
    if chunk.uncompressed_size > MAX_CHUNK_BYTES:
        raise ValueError(f"a chunk declares {chunk.uncompressed_size} bytes and the limit is {MAX_CHUNK_BYTES}")
    with path.open("rb") as stream:
        stream.seek(chunk.position)
        data = read_exactly(stream, chunk.size)
    # The extra byte lets the decompressor reach the checksum.
    return decompress_bytes(data, chunk.compression, (chunk.uncompressed_size or MAX_CHUNK_BYTES) + 1)


class Storage(ABC):
    """The index of one file. It holds no open file, so it is picklable and safe under threads and fork."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.connections: dict[int, Connection] = {}
        self.entries: defaultdict[int, array[int]] = defaultdict(_create_entry_array)
        """By connection id: (log time in ns, chunk index, offset) of each message, flattened."""
        self.is_truncated = False
        self.is_compressed = False

    @abstractmethod
    def read_messages(self, locations: np.ndarray, max_bytes: int) -> Iterator[bytes]:
        """The first `max_bytes` of each message at the (N, 2) chunk indices and offsets."""


def _create_entry_array() -> "array[int]":
    return array("q")


class ChunkedStorage(Storage):
    """A sequence of records, in which each chunk of messages is normally followed by its index."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        status = path.stat()
        self.size = status.st_size
        self.mtime_ns = status.st_mtime_ns
        self.chunks = [Chunk(0, self.size, "", self.size)]
        self.indexed_chunks = {UNCHUNKED}
        with path.open("rb", buffering=512) as stream:
            self.read_file_header(stream)
            self.is_truncated = not self.scan_records(stream, UNCHUNKED, 0, self.size, index_messages=True)
            self._scan_chunks(stream)
        self.is_compressed = any(chunk.compression for chunk in self.chunks)
        self.indexed_chunks = set()

    @abstractmethod
    def read_file_header(self, stream: BinaryIO) -> None: ...

    @abstractmethod
    def scan_records(self, stream: BinaryIO, chunk_index: int, start: int, end: int, index_messages: bool) -> bool:
        """Read the records from the stream's position to `end`, and return whether the file was closed properly.

        Offsets are relative to `start`. The data of chunks and messages is skipped.
        """

    @abstractmethod
    def read_message_header(self, stream: BinaryIO) -> int:
        """Advance from a message's record to its data, and return the data's size."""

    def _scan_chunks(self, stream: BinaryIO) -> None:
        """Scan the chunks without an index, and those that define the connections which a lost summary would list."""
        unindexed_chunks = set(range(len(self.chunks))) - self.indexed_chunks
        if self.is_truncated and len(self.chunks) > 1:
            last_chunk = len(self.chunks) - 1  # Its index may be incomplete.
            unindexed_chunks.add(last_chunk)
            for entries in self.entries.values():
                while entries and entries[-2] == last_chunk:
                    del entries[-3:]
        for chunk_index in sorted(unindexed_chunks):
            self._scan_chunk(stream, chunk_index, index_messages=True)
        for connection_id, entries in list(self.entries.items()):
            # The definition precedes the first message, in the same chunk unless the writer defines it in advance.
            for chunk_index in (entries[1], *range(1, entries[1])) if entries else ():
                if connection_id in self.connections or chunk_index == UNCHUNKED:
                    break
                self._scan_chunk(stream, chunk_index, index_messages=False)

    def _scan_chunk(self, stream: BinaryIO, chunk_index: int, index_messages: bool) -> None:
        try:
            chunk_stream, start, end = self._open_chunk(stream, chunk_index)
        except ValueError:
            if not self.is_truncated or chunk_index + 1 < len(self.chunks):
                raise
            return
        chunk_stream.seek(start)
        self.scan_records(chunk_stream, chunk_index, start, end, index_messages)

    def _open_chunk(self, stream: BinaryIO, chunk_index: int) -> tuple[BinaryIO, int, int]:
        """A stream, and the range of the chunk's records in it."""
        chunk = self.chunks[chunk_index]
        if not chunk.compression:
            return stream, chunk.position, chunk.position + chunk.size
        data = read_compressed_chunk(self.path, self.mtime_ns, chunk)
        return io.BytesIO(data), 0, len(data)

    def read_messages(self, locations: np.ndarray, max_bytes: int) -> Iterator[bytes]:
        with self.path.open("rb", buffering=512) as stream:
            for chunk_index, offset in locations.tolist():
                chunk_stream, start, _ = self._open_chunk(stream, chunk_index)
                chunk_stream.seek(start + offset)
                yield read_exactly(chunk_stream, min(self.read_message_header(chunk_stream), max_bytes))
