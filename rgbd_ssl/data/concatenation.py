"""Several datasets as one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from rgbd_ssl.console import logger
from rgbd_ssl.data.annotations import NO_CATEGORY, AnnotatedDataset, Annotations
from rgbd_ssl.data.frame import DatasetInfo, DepthKind, Frame, FrameDataset, UnitSource

DEPTH_KINDS: tuple[DepthKind, ...] = ("metric", "estimated", "relative")
UNIT_SOURCES: tuple[UnitSource, ...] = ("stated", "specified", "verified", "assumed")
"""The combined dataset has the last, weakest, value of any of its parts."""


class ConcatenatedDataset(FrameDataset):
    """`names` prefix the frame ids and recordings of `parts`. Classes are merged by name."""

    def __init__(self, parts: Sequence[FrameDataset], names: Sequence[str]) -> None:
        self.parts = list(parts)
        self.prefixes = ["" if _has_prefix(part, name) else name for part, name in zip(parts, names, strict=True)]
        self.starts = np.cumsum([0, *map(len, parts)])
        self.info = _merge_infos([part.info for part in parts], [_has_any_labels(part) for part in parts])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def _locate_frame(self, index: int) -> tuple[int, int]:
        part_index = int(self.starts.searchsorted(index, side="right")) - 1
        return part_index, index - int(self.starts[part_index])

    def _add_prefix(self, part_index: int, name: str) -> str:
        return "/".join(filter(None, (self.prefixes[part_index], name)))

    def get_frame_id(self, index: int) -> str:
        part_index, frame_index = self._locate_frame(index)
        part = self.parts[part_index]
        return self._add_prefix(part_index, part.get_frame_id(frame_index))

    def get_recording(self, index: int) -> str:
        part_index, frame_index = self._locate_frame(index)
        return self._add_prefix(part_index, self.parts[part_index].get_recording(frame_index))

    def get_timestamp(self, index: int) -> float | None:
        part_index, frame_index = self._locate_frame(index)
        return self.parts[part_index].get_timestamp(frame_index)

    def is_annotated(self, index: int) -> bool:
        part_index, frame_index = self._locate_frame(index)
        return self.parts[part_index].is_annotated(frame_index)

    def has_labels(self, index: int) -> bool | None:
        part_index, frame_index = self._locate_frame(index)
        return self.parts[part_index].has_labels(frame_index)

    def get_fingerprint(self, index: int) -> str:
        part_index, frame_index = self._locate_frame(index)
        part = self.parts[part_index]
        classes = (part.info.class_names, self.info.class_names, self.info.ignore_label)
        return f"{part.get_fingerprint(frame_index)} {classes}"

    def read_frame(self, index: int) -> Frame:
        part_index, frame_index = self._locate_frame(index)
        part = self.parts[part_index]
        frame = replace(part.read_frame(frame_index), id=self.get_frame_id(index), recording=self.get_recording(index))
        if frame.labels is not None:
            frame.labels = _convert_labels(frame.labels, part.info, self.info)
        if frame.boxes:
            frame.boxes = replace(frame.boxes, classes=self._box_class_tables[part_index][frame.boxes.classes])
        return frame

    def has_boxes(self) -> bool:
        return any(part.has_boxes() for part in self.parts)

    @cached_property
    def _box_class_tables(self) -> dict[int, torch.Tensor]:
        """For each part with boxes, the combined index of each of its box classes."""
        annotations = {index: part.get_annotations() for index, part in enumerate(self.parts) if part.has_boxes()}
        names = list(_merge_categories(list(annotations.values())).values())
        return {
            index: torch.tensor([names.index(name) for name in table.categories.values()])
            for index, table in annotations.items()
        }

    def get_annotations(self) -> Annotations:
        tables = [part.get_annotations() for part in self.parts]
        category_ids = {name: category_id for category_id, name in _merge_categories(tables).items()}
        datasets: list[AnnotatedDataset] = []
        images = []
        objects = []
        for table, start in zip(tables, self.starts, strict=False):
            new_ids = {category_id: category_ids[name] for category_id, name in table.categories.items()}
            images.append(table.images.copy())
            images[-1]["dataset"] += len(datasets)
            objects.append(table.objects.copy())
            objects[-1]["image"] += start
            objects[-1]["category"] = [
                new_ids.get(old_id, NO_CATEGORY) for old_id in table.objects["category"].tolist()
            ]
            for dataset in table.datasets:
                is_name_used = any(other.name == dataset.name for other in datasets)
                name = f"{dataset.name} {len(datasets) + 1}" if is_name_used else dataset.name
                categories = {new_ids[old_id]: table.categories[old_id] for old_id in dataset.categories}
                datasets.append(AnnotatedDataset(name, categories))
        all_images = np.concatenate(images)
        if len(np.unique(all_images["id"])) < len(all_images):
            all_images["id"] = np.arange(len(all_images))
        return Annotations(datasets, all_images, np.concatenate(objects))


def _has_prefix(frames: FrameDataset, name: str) -> bool:
    """Whether every id already starts with `name`, as those of a bag start with the file's stem."""
    return all(frames.get_frame_id(index).startswith(f"{name}/") for index in range(len(frames)))


def _merge_categories(tables: list[Annotations]) -> dict[int, str]:
    """Names by id. The ids are kept if they mean the same in every table."""
    items = sorted({item for table in tables for item in table.categories.items()})
    if len(items) == len(dict(items)) == len({name for _, name in items}):
        return dict(items)
    return dict(enumerate(dict.fromkeys(name for table in tables for name in table.categories.values())))


def _has_any_labels(frames: FrameDataset) -> bool:
    if frames.has_labels(0) is None:
        return next(frames.iter_readable()).labels is not None
    return any(map(frames.has_labels, range(len(frames))))


def _merge_infos(infos: list[DatasetInfo], has_labels: list[bool]) -> DatasetInfo:
    labelled_infos = [info for info, is_labelled in zip(infos, has_labels, strict=True) if is_labelled] or infos[:1]
    first = labelled_infos[0]
    merged = replace(
        first,
        source=" + ".join(info.source for info in infos),
        layout=", ".join(dict.fromkeys(info.layout for info in infos)),
        depth_unit=", ".join(sorted({unit for info in infos for unit in info.depth_unit.split(", ")})),
        depth_kind=max((info.depth_kind for info in infos), key=DEPTH_KINDS.index),
        unit_source=max((info.unit_source for info in infos), key=UNIT_SOURCES.index),
        unpaired=[name for info in infos for name in info.unpaired],
        unused_files=dict(sum((Counter(info.unused_files) for info in infos), Counter()).most_common()),
        notes=[note for info in infos for note in info.notes],
    )
    notes = []
    if len({info.depth_kind for info in infos}) > 1:
        notes.append(f"The datasets mix kinds of depth, so together they count as {merged.depth_kind}.")
    if any((info.class_names, info.ignore_label) != (first.class_names, first.ignore_label) for info in labelled_infos):
        names = [
            name for info in labelled_infos for index, name in enumerate(info.class_names) if index != info.ignore_label
        ]
        merged.class_names = list(dict.fromkeys(names))
        merged.class_colours = {}
        merged.ignore_label = max(255, len(merged.class_names))
        if not all(info.class_names for info in labelled_infos):
            merged.class_names = []
            notes.append("Not every dataset names its classes, so equal label values are assumed to be one class.")
    for note in notes:
        logger.warning(note)
    merged.notes += notes
    return merged


def _convert_labels(labels: torch.Tensor, source: DatasetInfo, target: DatasetInfo) -> torch.Tensor:
    if (source.class_names, source.ignore_label) == (target.class_names, target.ignore_label):
        return labels
    converted = labels.long()
    if target.class_names:
        indices = {name: index for index, name in enumerate(target.class_names)}
        table = torch.tensor([*(indices.get(name, target.ignore_label) for name in source.class_names), 0])
        is_named = (converted >= 0) & (converted < len(source.class_names))
        # A value without a name stays outside the class list, so that training reports it.
        unnamed_values = converted + len(target.class_names) - len(source.class_names)
        converted = torch.where(is_named, table[converted.clamp(0, len(table) - 1)], unnamed_values)
    converted = converted.masked_fill(labels.long() == source.ignore_label, target.ignore_label)
    return converted.byte() if converted.min() >= 0 and converted.max() <= 255 else converted.int()
