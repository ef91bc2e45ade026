"""The MCAP format: https://mcap.dev/spec."""

import io
import struct
from pathlib import Path
from typing import BinaryIO

from rgbd_ssl.data.readers.bags.storage import UNCHUNKED, Chunk, ChunkedStorage, Connection, read_exactly

MAGIC = b"\x89MCAP0\r\n"
FOOTER, SCHEMA, CHANNEL, MESSAGE, CHUNK, MESSAGE_INDEX = range(2, 8)
RECORD_HEADER = struct.Struct("<BQ")
MESSAGE_HEADER = struct.Struct("<HIqq")
"""The channel id, the sequence number, the log time and the publish time."""


def _read_values(stream: BinaryIO, layout: str) -> tuple[int, ...]:
    return struct.unpack(layout, read_exactly(stream, struct.calcsize(layout)))


def _read_bytes(stream: BinaryIO) -> bytes:
    return read_exactly(stream, *_read_values(stream, "<I"))


class McapStorage(ChunkedStorage):
    def __init__(self, path: Path) -> None:
        self.schema_names: dict[int, str] = {}
        self.channels: dict[int, tuple[int, str, str]] = {}
        """The schema id, the topic and the message encoding. A schema may be in another chunk than its channel."""
        super().__init__(path)

    def read_file_header(self, stream: BinaryIO) -> None:
        stream.seek(len(MAGIC))

    def read_message_header(self, stream: BinaryIO) -> int:
        opcode, size = RECORD_HEADER.unpack_from(read_exactly(stream, RECORD_HEADER.size + MESSAGE_HEADER.size))
        if opcode != MESSAGE or size < MESSAGE_HEADER.size:
            raise ValueError("its index points to a record that is not a message")
        return size - MESSAGE_HEADER.size

    def scan_records(self, stream: BinaryIO, chunk_index: int, start: int, end: int, index_messages: bool) -> bool:
        while (position := stream.tell()) + RECORD_HEADER.size <= end:
            opcode, size = _read_values(stream, RECORD_HEADER.format)
            record_end = position + RECORD_HEADER.size + size
            if opcode == CHUNK and chunk_index == UNCHUNKED:
                try:
                    self._read_chunk_header(stream, end)
                except EOFError:
                    return False
            if not opcode or record_end > end:
                return False
            if opcode == FOOTER:
                return True
            if opcode == MESSAGE and index_messages:
                channel_id, _, log_time, _ = _read_values(stream, MESSAGE_HEADER.format)
                self.entries[channel_id].extend((log_time, chunk_index, position - start))
            elif opcode == MESSAGE_INDEX:
                self.indexed_chunks.add(len(self.chunks) - 1)
                entries = self.entries[_read_values(stream, "<H")[0]]
                for log_time, offset in struct.iter_unpack("<qq", _read_bytes(stream)):
                    entries.extend((log_time, len(self.chunks) - 1, offset))
            elif opcode in (SCHEMA, CHANNEL):
                self._read_definition(opcode, io.BytesIO(read_exactly(stream, size)))
            stream.seek(record_end)
        return False

    def _read_chunk_header(self, stream: BinaryIO, end: int) -> None:
        _, _, uncompressed_size, _ = _read_values(stream, "<QQQI")
        compression = _read_bytes(stream).decode()
        (size,) = _read_values(stream, "<Q")
        self.chunks.append(Chunk(stream.tell(), min(size, end - stream.tell()), compression, uncompressed_size))

    def _read_definition(self, opcode: int, record: BinaryIO) -> None:
        (record_id,) = _read_values(record, "<H")
        if opcode == SCHEMA:
            self.schema_names[record_id] = _read_bytes(record).decode()
        else:
            (schema_id,) = _read_values(record, "<H")
            self.channels[record_id] = (schema_id, _read_bytes(record).decode(), _read_bytes(record).decode())
        for channel_id in self.channels.keys() - self.connections.keys():
            schema_id, topic, encoding = self.channels[channel_id]
            if not schema_id or schema_id in self.schema_names:
                message_type = self.schema_names.get(schema_id, "").rpartition("/")[2]
                self.connections[channel_id] = Connection(topic, message_type, encoding)
