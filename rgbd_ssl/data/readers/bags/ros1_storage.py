"""The ROS 1 bag format 2.0: http://wiki.ros.org/Bags/Format/2.0."""

import struct
from typing import BinaryIO

from rgbd_ssl.data.readers.bags.storage import UNCHUNKED, Chunk, ChunkedStorage, Connection, read_exactly

MAGIC = b"#ROSBAG V2.0\n"
MESSAGE, BAG_HEADER, INDEX, CHUNK, CHUNK_INFO, CONNECTION = range(2, 8)


def _parse_fields(data: bytes) -> dict[bytes, bytes]:
    fields = {}
    position = 0
    while position < len(data):
        (size,) = struct.unpack_from("<I", data, position)
        name, _, value = data[position + 4 : position + 4 + size].partition(b"=")
        if not name:
            raise ValueError("a record has a field without a name")
        fields[name] = value
        position += 4 + size
    return fields


def _parse_integer(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _read_record_header(stream: BinaryIO) -> tuple[dict[bytes, bytes], int]:
    """The header's fields, and the size of the data that follows."""
    data = read_exactly(stream, _parse_integer(read_exactly(stream, 4)) + 4)
    return _parse_fields(data[:-4]), _parse_integer(data[-4:])


class Ros1Storage(ChunkedStorage):
    def read_file_header(self, stream: BinaryIO) -> None:
        stream.seek(len(MAGIC))
        fields, size = _read_record_header(stream)
        if fields.get(b"encryptor"):
            raise ValueError("it is encrypted, which rosbag decrypt reverses")
        self.has_summary = _parse_integer(fields[b"index_pos"]) > 0
        self.chunk_count = _parse_integer(fields[b"chunk_count"])
        stream.seek(size, 1)

    def read_message_header(self, stream: BinaryIO) -> int:
        fields, size = _read_record_header(stream)
        while fields[b"op"][0] == CONNECTION:  # Some writers index the connection record before a first message.
            stream.seek(size, 1)
            fields, size = _read_record_header(stream)
        return size

    def scan_records(self, stream: BinaryIO, chunk_index: int, start: int, end: int, index_messages: bool) -> bool:
        chunk_info_count = 0
        while (position := stream.tell()) < end:
            try:
                fields, size = _read_record_header(stream)
                opcode = fields[b"op"][0]
            except (EOFError, ValueError, LookupError, struct.error):
                return False
            data_position = stream.tell()
            if opcode == CHUNK and chunk_index == UNCHUNKED:
                compression = fields[b"compression"].decode().replace("none", "")
                # The sizes of an open chunk are 0 until the recorder closes it.
                is_open = not size and not self.has_summary
                size = end - data_position if is_open else min(size, end - data_position)
                self.chunks.append(Chunk(data_position, size, compression, _parse_integer(fields[b"size"])))
            elif data_position + size > end:
                return False
            elif opcode == INDEX:
                self.indexed_chunks.add(len(self.chunks) - 1)
                entries = self.entries[_parse_integer(fields[b"conn"])]
                for seconds, nanoseconds, offset in struct.iter_unpack("<III", read_exactly(stream, size)):
                    entries.extend((seconds * 10**9 + nanoseconds, len(self.chunks) - 1, offset))
            elif opcode == MESSAGE and index_messages:
                seconds, nanoseconds = struct.unpack("<II", fields[b"time"])
                entry = (seconds * 10**9 + nanoseconds, chunk_index, position - start)
                self.entries[_parse_integer(fields[b"conn"])].extend(entry)
            elif opcode == CONNECTION:
                message_type = _parse_fields(read_exactly(stream, size))[b"type"].decode()
                connection = Connection(fields[b"topic"].decode(), message_type.rpartition("/")[2], "ros1")
                self.connections[_parse_integer(fields[b"conn"])] = connection
            chunk_info_count += opcode == CHUNK_INFO
            stream.seek(data_position + size)
        return self.has_summary and chunk_info_count >= self.chunk_count
