"""The reader of Hugging Face datasets and parquet files, indexed or streamed."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rgbd_ssl.compat import get_table_fingerprint
from rgbd_ssl.data.annotations import Annotations
from rgbd_ssl.data.decoders.units import DepthUnit
from rgbd_ssl.data.frame import Frame, FrameDataset
from rgbd_ssl.data.readers.columns import select_columns
from rgbd_ssl.data.readers.paths import resolve_path
from rgbd_ssl.data.readers.table_rows import ANNOTATIONS_COLUMN, VERSION_COLUMN, Row, RowDecoder, find_image_columns
from rgbd_ssl.data.readers.tables import disable_decoding, is_table, load_table
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.files import PathLike, is_hub_id

SHUFFLE_BUFFER_ROWS = 1000
MAX_MIXED_SHARDS = 10
CAMERA_INDEX_KEY = "rgbd_ssl_camera_index"


def can_read(path: PathLike) -> bool:
    return is_table(path)


def open_dataset(
    path: PathLike, split: str | None, unit: DepthUnit | None, cameras: Sequence[str] = ()
) -> "TableDataset":
    table, decoders = _open_table(path, split, cameras, streaming=False)
    ids = _read_string_column(table, "id")
    recordings = _read_string_column(table, "recording")
    if not {VERSION_COLUMN, ANNOTATIONS_COLUMN} <= table.features.keys():
        return TableDataset(table, decoders, unit, ids, recordings)
    from rgbd_ssl.data.decoders.packed_boxes import decode_annotations

    frames = TableDataset(table.remove_columns(ANNOTATIONS_COLUMN), decoders, unit, ids, recordings)
    column = table.with_format("arrow")[:][ANNOTATIONS_COLUMN]
    if column.null_count < len(column):
        frames.unannotated_rows = frozenset(np.flatnonzero(column.is_null().to_numpy()).tolist())
        frames.annotations = decode_annotations(column, frames.info.source)
        frames.info.box_class_names = list(frames.annotations.categories.values())
        frames.info.class_names = frames.info.class_names or frames.info.box_class_names
    return frames


def _read_string_column(table: Any, name: str) -> np.ndarray | None:
    return np.array(table[name][:], dtype=str) if name in table.features else None


def _open_table(
    path: PathLike, split: str | None, cameras: Sequence[str], streaming: bool
) -> tuple[Any, list[RowDecoder]]:
    """The table, and a decoder for each selected camera."""
    table = load_table(path, split, streaming)
    source = str(path) if is_hub_id(path) else str(resolve_path(path))
    require(table.features, f"{source} does not state its columns. Open it without streaming.")
    source = f"{source}, split {split}" if split else source
    dtypes = find_image_columns(table.features)
    by_camera = select_columns(dtypes, source, cameras).by_camera
    hint = (
        " To read LeRobot's videos, disable data.streaming." if streaming and "episode_index" in table.features else ""
    )
    require(
        by_camera,
        f"{source} needs image or array columns named rgb (or image) and depth. It has {list(table.features)}.{hint}",
    )
    return disable_decoding(table), [RowDecoder(dtypes, columns, source, name) for name, columns in by_camera.items()]


class TableDataset(FrameDataset):
    """One frame per row and camera, ordered by camera."""

    def __init__(
        self, rows: Any, decoders: list[RowDecoder], unit: DepthUnit | None, ids: Any, recordings: Any
    ) -> None:
        self.rows = rows
        self.decoders = decoders
        self.ids = ids
        self.recordings = recordings
        self.annotations: Annotations | None = None
        self.unannotated_rows: frozenset[int] = frozenset()
        infos = [decoder.describe_dataset(rows, unit) for decoder in decoders]
        self.info = next((info for info in infos if info.unit_source == "assumed"), infos[0])
        self.info.depth_unit = ", ".join(sorted({info.depth_unit for info in infos}))
        if VERSION_COLUMN not in rows[0]:
            used_columns = {column for decoder in decoders for column in decoder.columns.values()}
            self.info.unpaired = [f"column {column}" for column in decoders[0].dtypes if column not in used_columns]

    def __len__(self) -> int:
        return len(self.rows) * len(self.decoders)

    def _locate_row(self, index: int) -> tuple[RowDecoder, int]:
        camera_index, row_index = divmod(index, len(self.rows))
        return self.decoders[camera_index], row_index

    def _get_row_id(self, row_index: int) -> str:
        return str(row_index if self.ids is None else self.ids[row_index])

    def get_frame_id(self, index: int) -> str:
        decoder, row_index = self._locate_row(index)
        return decoder.add_camera_prefix(self._get_row_id(row_index))

    def get_recording(self, index: int) -> str:
        decoder, row_index = self._locate_row(index)
        return decoder.add_camera_prefix("" if self.recordings is None else str(self.recordings[row_index]))

    def is_annotated(self, index: int) -> bool:
        return self._locate_row(index)[1] not in self.unannotated_rows

    def read_frame(self, index: int) -> Frame:
        decoder, row_index = self._locate_row(index)
        frame = decoder.decode_frame(self.rows[row_index], self._get_row_id(row_index))
        if self.annotations is not None and self.is_annotated(index):
            frame.boxes = self.annotations.get_usable_boxes(row_index)
        return frame

    def iter_content_keys(self) -> Iterator[tuple[object, str]]:
        """The id column's value and a hash of the colour, for each frame."""
        for decoder in self.decoders:
            yield from ((row.get("id"), decoder.get_frame_id(row | {"id": None})) for row in self.rows)

    def get_annotations(self) -> Annotations:
        return super().get_annotations() if self.annotations is None else self.annotations

    def get_fingerprint(self, index: int) -> str:
        decoder, row_index = self._locate_row(index)
        return f"{get_table_fingerprint(self.rows)} {decoder.columns} {decoder.unit} {row_index}"


class FrameStream:
    """A streamed dataset. Its first `held_out` rows, at most a fifth of it, are excluded and available as `head`."""

    def __init__(self, path: PathLike, split: str | None, unit: DepthUnit | None, held_out: int) -> None:
        self.table, self.decoders = _open_table(path, split, (), streaming=True)
        # Reading 5 times as many rows shows whether the stream is long enough to hold them out.
        rows = list(self.table.take(max(2, 5 * held_out)))
        rows = rows[: max(1, len(rows) // 5)]
        self.head = TableDataset(rows, self.decoders, unit, list(map(self._get_row_id, rows)), None)
        self.info = self.head.info
        self.held_out = set(self.head.ids) if held_out else set()

    def _get_row_id(self, row: Row) -> str:
        return self.decoders[0].get_frame_id(row)

    def iter_rows(self, seed: int, rank: int, world_size: int) -> Iterator[tuple[int, Row]]:
        """Yield (epoch, row) per camera indefinitely, so that a rank with a smaller shard never blocks the others."""
        from datasets.distributed import split_dataset_by_node

        # Mixing shards makes `datasets` stall for seconds after each epoch, so it is limited to long streams.
        mixed_shard_count = min(MAX_MIXED_SHARDS, max(1, self.table.num_shards // (2 * world_size)))
        shuffled = self.table.shuffle(
            seed=seed, buffer_size=SHUFFLE_BUFFER_ROWS, max_buffer_input_shards=mixed_shard_count
        )
        local_shard = split_dataset_by_node(shuffled, rank, world_size)
        for epoch in itertools.count():
            local_shard.set_epoch(epoch)
            rows = (row for row in local_shard if self._get_row_id(row) not in self.held_out)
            first_row = next(rows, None)
            if first_row is None:
                raise InputError(
                    f"{self.info.source} has too few rows to stream to {world_size} processes. Disable data.streaming."
                )
            for row in itertools.chain([first_row], rows):
                yield from ((epoch, row | {CAMERA_INDEX_KEY: index}) for index in range(len(self.decoders)))

    def decode_frame(self, row: Row) -> Frame:
        return self.decoders[row[CAMERA_INDEX_KEY]].decode_frame(row, self._get_row_id(row))
