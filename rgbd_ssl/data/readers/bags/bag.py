"""The topics of a bag, which may be split into several files."""

import hashlib
import shutil
import sqlite3
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from rgbd_ssl.console import logger
from rgbd_ssl.data.cache import get_default_cache_directory
from rgbd_ssl.data.readers.bags import mcap_storage, ros1_storage, sqlite_storage
from rgbd_ssl.data.readers.bags.storage import (
    MAX_CHUNK_BYTES,
    ZSTD_MAGIC,
    Connection,
    Storage,
    decompress_bytes,
    import_zstd,
)
from rgbd_ssl.errors import InputError, UnreadableFileError, get_first_line, import_extra
from rgbd_ssl.files import write_atomically

STORAGE_CLASSES: dict[bytes, type[Storage]] = {
    ros1_storage.MAGIC: ros1_storage.Ros1Storage,
    mcap_storage.MAGIC: mcap_storage.McapStorage,
    sqlite_storage.MAGIC: sqlite_storage.SqliteStorage,
}
MESSAGE_TYPES = {
    "Image": "sensor_msgs/msg/Image",
    "CompressedImage": "sensor_msgs/msg/CompressedImage",
    "CameraInfo": "sensor_msgs/msg/CameraInfo",
    "TFMessage": "tf2_msgs/msg/TFMessage",
    "tfMessage": "tf2_msgs/msg/TFMessage",
    "Transform": "geometry_msgs/msg/Transform",
    "Float32": "std_msgs/msg/Float32",
    "KeyValue": "diagnostic_msgs/msg/KeyValue",
}
STAMP_END = 12
"""The stamp follows 4 bytes: the sequence number in ROS 1, and the encapsulation header in CDR."""


@cache
def get_typestore(serialisation: str) -> Any:
    typesys: Any = import_extra("rosbags.typesys", "ros")
    store = typesys.get_typestore(typesys.Stores.ROS1_NOETIC if serialisation == "ros1" else typesys.Stores.LATEST)
    name = MESSAGE_TYPES["TFMessage"]
    if name not in store.types:
        store.register(typesys.get_types_from_msg("geometry_msgs/TransformStamped[] transforms", name))
    return store


@contextmanager
def translate_read_errors(name: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, EOFError, LookupError, TypeError, OverflowError, OSError, struct.error, sqlite3.Error) as error:
        raise UnreadableFileError(f"Cannot read {name}: {get_first_line(error)}. Replace or remove it.") from error


@dataclass
class Topic:
    name: str
    message_type: str
    serialisation: str
    storages: list[Storage]
    entries: np.ndarray
    """(N, 4) int64, in log order: the log time in ns, the chunk index, the offset and the index in `storages`."""

    def __len__(self) -> int:
        return len(self.entries)

    def describe_message(self, index: int) -> str:
        return f"message {index} on {self.name} in {self.storages[self.entries[index, 3]].path}"

    def read_message(self, index: int) -> Any:
        with translate_read_errors(self.describe_message(index)):
            storage = self.storages[self.entries[index, 3]]
            (data,) = storage.read_messages(self.entries[[index], 1:3], MAX_CHUNK_BYTES)
            if self._is_compressed_message(data):
                data = decompress_bytes(data, "zstd", MAX_CHUNK_BYTES)
            return self._deserialise(data)

    def _is_compressed_message(self, data: bytes) -> bool:
        return self.serialisation == "cdr" and data.startswith(ZSTD_MAGIC)

    def _deserialise(self, data: bytes) -> Any:
        store = get_typestore(self.serialisation)
        deserialise = store.deserialize_ros1 if self.serialisation == "ros1" else store.deserialize_cdr
        # The RealSense SDK appends a float32 to the standard Image.
        for size in (len(data), len(data) - 4) if self.message_type == "Image" else (len(data),):
            with suppress(Exception):  # The generated deserialisers raise many unrelated types.
                return deserialise(data[:size], MESSAGE_TYPES[self.message_type])
        raise ValueError(f"it is not a valid {self.message_type}")

    def read_stamps(self, indices: Sequence[int] | np.ndarray) -> list[int]:
        """The header stamps in ns, from the first bytes of each message. An unreadable one is -1."""
        stamps = []
        for storage_index, group in groupby(indices, key=lambda index: self.entries[index, 3]):
            group_indices = list(group)
            try:
                with translate_read_errors(self.name):
                    prefixes = self.storages[storage_index].read_messages(self.entries[group_indices, 1:3], STAMP_END)
                    stamps += list(map(self._parse_stamp, prefixes, group_indices))
            except UnreadableFileError:
                stamps += [-1] if len(group_indices) == 1 else [self.read_stamps([i])[0] for i in group_indices]
        return stamps

    def _parse_stamp(self, prefix: bytes, index: int) -> int:
        if self._is_compressed_message(prefix):
            return get_stamp(self.read_message(index))
        is_big_endian = self.serialisation == "cdr" and not prefix[1] & 1
        seconds, nanoseconds = struct.unpack_from(">II" if is_big_endian else "<II", prefix, 4)
        return seconds * 10**9 + nanoseconds


def get_stamp(message: Any) -> int:
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


class Bag:
    """`topics` has the non-empty topics of `MESSAGE_TYPES`, and `other_topics` the names of the rest."""

    def __init__(self, paths: Sequence[Path]) -> None:
        get_typestore("cdr" if paths[0].suffix != ".bag" else "ros1")  # Reports a missing extra before a long scan.
        self.paths = list(paths)
        self.path = paths[0] if len(paths) == 1 else paths[0].parent
        storages = list(map(_open_storage, paths))
        self.truncated_paths = [path for path, storage in zip(paths, storages, strict=True) if storage.is_truncated]
        self.compressed_size = sum(storage.path.stat().st_size for storage in storages if storage.is_compressed)
        self.other_topics: set[str] = set()
        tables: defaultdict[Connection, list[np.ndarray]] = defaultdict(list)
        for storage_index, storage in enumerate(storages):
            for connection_id, connection in storage.connections.items():
                entries = np.array(storage.entries.pop(connection_id, ()), np.int64).reshape(-1, 3)
                is_known = connection.message_type in MESSAGE_TYPES and connection.serialisation in ("ros1", "cdr")
                if not is_known or connection.topic.endswith("/metadata"):
                    self.other_topics.add(connection.topic)
                elif len(entries):
                    tables[connection].append(np.column_stack([entries, np.full(len(entries), storage_index)]))
        self.topics: dict[str, Topic] = {}
        for connection, table in sorted(tables.items()):
            entries = np.concatenate(table)
            self.topics[connection.topic] = Topic(*connection, storages, entries[entries[:, 0].argsort(kind="stable")])

    def find_topics(self, *message_types: str) -> list[Topic]:
        return [topic for topic in self.topics.values() if topic.message_type in message_types]


def _open_storage(path: Path) -> Storage:
    with translate_read_errors(path):
        if _read_magic(path).startswith(ZSTD_MAGIC):
            path = _decompress_file(path)
        magic = _read_magic(path)
        for prefix, storage_class in STORAGE_CLASSES.items():
            if magic.startswith(prefix):
                return storage_class(path)
        raise ValueError("it is not a ROS 1 bag of format 2.0, an MCAP file or an SQLite database")


def _read_magic(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(16)


def _decompress_file(path: Path) -> Path:
    """A copy in the cache directory: a file that rosbag2 compressed as a whole has no random access."""
    status = path.stat()
    key = hashlib.sha256(repr((path, status.st_size, status.st_mtime_ns)).encode()).hexdigest()[:24]
    output_path = get_default_cache_directory() / "bags" / f"{key}-{path.stem}"
    if not output_path.exists():
        logger.info(f"Decompressing {path} into {output_path.parent}.")
        output_path.parent.mkdir(parents=True, exist_ok=True)
        zstd = import_zstd()
        with write_atomically(output_path) as temporary_path, temporary_path.open("wb") as output:
            try:
                with zstd.open(path) as stream, suppress(EOFError):  # The storage then reports the truncation.
                    shutil.copyfileobj(stream, output, 1 << 16)
            except zstd.ZstdError as error:
                raise ValueError(get_first_line(error)) from error
    return output_path.absolute()
