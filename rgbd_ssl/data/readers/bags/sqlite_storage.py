"""The SQLite storage of rosbag2. A message's offset is its row id."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from rgbd_ssl.data.readers.bags.storage import UNCHUNKED, Connection, Storage

MAGIC = b"SQLite format 3\0"
SELECT_MESSAGES = "SELECT id, topic_id, timestamp FROM messages"


class SqliteStorage(Storage):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with path.open("rb") as stream:
            header = stream.read(32)
        page_size = int.from_bytes(header[16:18])
        page_size = 65536 if page_size == 1 else page_size
        self.is_truncated = path.stat().st_size < page_size * int.from_bytes(header[28:32])
        with closing(self._connect()) as database:
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            if not {"topics", "messages"} <= tables:
                raise ValueError("it lacks the tables topics and messages of a ROS 2 bag")
            for topic_id, *names in database.execute("SELECT id, name, type, serialization_format FROM topics"):
                topic, message_type, serialisation = map(str, names)
                self.connections[topic_id] = Connection(topic, message_type.rpartition("/")[2], serialisation)
            rows = self._read_whole_rows(database) if self.is_truncated else database.execute(SELECT_MESSAGES)
            for row_id, topic_id, log_time in rows:
                self.entries[topic_id].extend((log_time, UNCHUNKED, row_id))

    def _connect(self) -> sqlite3.Connection:
        # An interrupted recorder leaves its last messages in the write-ahead log, which `immutable` would ignore.
        has_log = Path(f"{self.path}-wal").exists()
        database = sqlite3.connect(f"{self.path.as_uri()}?mode=ro&immutable={int(not has_log)}", uri=True)
        if self.is_truncated:
            database.execute("PRAGMA writable_schema = ON")  # Accepts a file shorter than its header declares.
        return database

    def _read_whole_rows(self, database: sqlite3.Connection) -> list[tuple[int, int, int]]:
        """One query per row, since a cursor discards the row before an error."""
        rows: list[tuple[int, int, int]] = []
        with suppress(sqlite3.DatabaseError):
            query = f"{SELECT_MESSAGES} WHERE id >= ? ORDER BY id LIMIT 1"
            while row := database.execute(query, [rows[-1][0] + 1 if rows else 0]).fetchone():
                rows.append(row)
        (page_size,) = database.execute("PRAGMA page_size").fetchone()
        has_partial_page = self.path.stat().st_size % page_size
        while rows:
            with (
                suppress(sqlite3.DatabaseError),
                database.blobopen("messages", "data", rows[-1][0], readonly=True) as blob,
            ):
                data = blob.read()
                if not has_partial_page or not data.endswith(b"\0"):  # SQLite pads a partial page with zeros.
                    break
            rows.pop()
        return rows

    def read_messages(self, locations: np.ndarray, max_bytes: int) -> Iterator[bytes]:
        with closing(self._connect()) as database:
            for row_id in locations[:, 1].tolist():
                with database.blobopen("messages", "data", row_id, readonly=True) as blob:
                    yield blob.read(max_bytes)
