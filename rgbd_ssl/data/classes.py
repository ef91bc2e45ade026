"""The mapping from the values in label files to the class indices of semantic segmentation."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.decoders.class_lists import normalise_class_name
from rgbd_ssl.data.decoders.labels import (
    CLASSES_FILE,
    COLOUR_MARK,
    UNLABELLED,
    convert_greys_to_codes,
    describe_label,
    encode_colour_code,
    find_indices,
    select_colour_codes,
)
from rgbd_ssl.data.decoders.lossy_masks import LOSSY_LABEL
from rgbd_ssl.data.frame import DatasetInfo, Frame, FrameDataset
from rgbd_ssl.data.parallel import read_in_parallel
from rgbd_ssl.data.summary import describe_missing_labels
from rgbd_ssl.errors import InputError, UnreadableFileError, require, suggest_choice

IGNORED = -1
FOREGROUND = "foreground"
MAX_CLASSES = 4096
MAX_UNNAMED_COLOURS = 512
DEFAULT_IGNORED = 255
OTHER_DEFAULT_IGNORED = (-1, -100, 65535)
MIN_GREY_LEVEL_GAP = 16
"""Label values that are all at least this far apart may be grey levels for display rather than class indices."""


@dataclass(frozen=True)
class LabelSettings:
    """The label files."""

    ignore: int | str | None = None
    """Ignore index, the value of unlabelled pixels: an integer, R,G,B or none. Default: from classes.txt, or 255."""

    def __post_init__(self) -> None:
        self.parse_ignored_value()

    def parse_ignored_value(self) -> int | None:
        if self.ignore is None or str(self.ignore).lower() == "none":
            return None
        try:
            components = [int(token) for token in str(self.ignore).split(",")]
            return components[0] if len(components) == 1 else encode_colour_code(*bytes(components))
        except (TypeError, ValueError):
            raise InputError(
                f"labels.ignore must be an integer, a colour as R,G,B, or none, got {self.ignore!r}."
            ) from None


class Classes(NamedTuple):
    names: list[str]
    values: list[int]
    """Each class's value in the label files: an index or a colour code."""
    ignored: int | None
    merged_values: tuple[int, ...] = ()
    """Further values of the last class."""

    def merge_foreground(self, background: str) -> "Classes":
        """Two classes: `background`, and all the others as "foreground"."""
        require(
            background in self.names,
            f"background is {background!r}, which is none of the classes.{suggest_choice(background, self.names)}",
        )
        background_value = self.values[self.names.index(background)]
        first_value, *other_values = (value for value in self.values if value != background_value)
        names = [background, FOREGROUND if other_values else self.names[self.values.index(first_value)]]
        return Classes(names, [background_value, first_value], self.ignored, tuple(other_values))

    def encode_labels(self, frame: Frame) -> Tensor:
        """(H, W) int16 class indices, with IGNORED where unlabelled."""
        if frame.labels is None:
            return torch.full(frame.size, IGNORED, dtype=torch.int16)
        stored = frame.labels.numpy()
        stored = convert_greys_to_codes(stored) if max(self.values) >= COLOUR_MARK else stored
        indices = find_indices(
            [self.values[0] if self.ignored is None else self.ignored, *self.values, *self.merged_values], stored
        )
        if indices.min() < 0:
            raise self.create_label_error(int(stored[indices < 0][0]), frame.id)
        return torch.from_numpy((indices.clip(self.ignored is None, len(self.values)) - 1).astype(np.int16))

    def create_label_error(self, value: int, frame_id: str) -> InputError:
        if value == LOSSY_LABEL:
            return _create_lossy_error(frame_id)
        return InputError(
            f"The labels of frame {frame_id} hold {describe_label(value)}, which is none of the {len(self.names)} "
            f"classes. Correct that file, add the class to {CLASSES_FILE}, or train with --labels.ignore "
            f"{describe_label(value)}."
        )

    def describe_ignored(self) -> str:
        return "no value" if self.ignored is None else f"the value {describe_label(self.ignored)}"

    def check_names(self, info: DatasetInfo) -> None:
        """Raise if the dataset maps a label value to a different class name."""
        for name, value in zip(self.names[:-1] if self.merged_values else self.names, self.values, strict=False):
            dataset_name = info.class_names[value] if 0 <= value < len(info.class_names) else name
            require(
                normalise_class_name(dataset_name).casefold() == normalise_class_name(name).casefold()
                or str(value) in (name, dataset_name),
                f"Label {value} is {dataset_name!r} in {info.source}, but {name!r} to the model. "
                f"Use one {CLASSES_FILE}.",
            )


def _create_lossy_error(frame_id: str) -> InputError:
    return InputError(
        f"The label file of frame {frame_id} has lossy compression, such as JPEG, and is not black and white, "
        "so its classes cannot be recovered. Export the original labels as PNG."
    )


class LabelStatistics(NamedTuple):
    """The values in a dataset's labels."""

    pixel_counts: Counter[int]
    first_frame_ids: dict[int, str]
    """For each label value, the first frame that contains it."""
    labelled_indices: list[int]
    """The indices of the frames that have labels."""


def collect_label_statistics(frames: FrameDataset) -> LabelStatistics:
    def count_label_values(index: int) -> dict[int, int]:
        labels = None if frames.has_labels(index) is False else frames.read_frame(index).labels
        if labels is None:
            return {}
        if labels.dtype == torch.uint8:
            return {value: count for value, count in enumerate(labels.flatten().bincount().tolist()) if count}
        values, counts = np.unique(labels.numpy(), return_counts=True)
        return dict(zip(values.tolist(), counts.tolist(), strict=True))

    statistics = LabelStatistics(Counter(), {}, [])
    for index, counts in enumerate(read_in_parallel(count_label_values, len(frames))):
        if not counts:
            continue
        # An unreadable frame is kept, so that training counts and reports it.
        statistics.labelled_indices.append(index)
        if isinstance(counts, UnreadableFileError):
            continue
        frame_id = frames.get_frame_id(index)
        if LOSSY_LABEL in counts:
            raise _create_lossy_error(frame_id)
        statistics.pixel_counts.update(counts)
        statistics.first_frame_ids.update(dict.fromkeys(counts.keys() - statistics.first_frame_ids.keys(), frame_id))
        if len(statistics.pixel_counts) > MAX_CLASSES + 1:
            raise InputError(
                f"By frame {frame_id}, the labels hold {len(statistics.pixel_counts)} distinct values, and the limit "
                f"is {MAX_CLASSES} classes. Save them as PNG, without interpolation."
            )
    require(statistics.pixel_counts, describe_missing_labels(frames.info))
    return statistics


def resolve_classes(info: DatasetInfo, statistics: list[LabelStatistics], settings: LabelSettings) -> Classes:
    """The classes in `classes.txt`, or else the values in each split's `statistics`. An unlisted value is an error."""
    frame_ids = {value: frame_id for split in reversed(statistics) for value, frame_id in split.first_frame_ids.items()}
    names = info.class_names
    is_colour_coded = max(frame_ids) >= COLOUR_MARK and not select_colour_codes(info.class_colours)
    ignored = settings.parse_ignored_value()
    if ignored is not None:
        ignored = info.class_colours.get(ignored, ignored)
    if settings.ignore is None and (grey_classes := _resolve_grey_levels(info, sorted(frame_ids))):
        return grey_classes
    if settings.ignore is None and not is_colour_coded:
        # 255 is a class if classes.txt names it, or if the indices continue past it.
        is_named = len(names) > DEFAULT_IGNORED and names[DEFAULT_IGNORED].lower() not in (*UNLABELLED, "255")
        is_in_range = not names and {DEFAULT_IGNORED - 1, DEFAULT_IGNORED + 1} <= frame_ids.keys()
        ignored = None if info.ignore_label == DEFAULT_IGNORED and (is_named or is_in_range) else info.ignore_label

    if is_colour_coded:
        example = max(frame_ids)
        require(
            not names and len(frame_ids) <= MAX_UNNAMED_COLOURS,
            f"The labels hold {len(frame_ids)} colours, such as {describe_label(example)} in frame "
            f"{frame_ids[example]}. Write each class in {CLASSES_FILE} as 'R G B name', and save the labels as PNG, "
            "without interpolation.",
        )
        frame_ids = {_encode_grey(value): frame_id for value, frame_id in frame_ids.items()}
        if ignored is not None and ignored >= 0:
            ignored = _encode_grey(ignored)
    if names:
        is_numeric = all(name == str(index) for index, name in enumerate(names))
        values = [value for value, name in enumerate(names) if value != ignored and (is_numeric or name != str(value))]
        classes = Classes([names[value] for value in values], values, ignored)
    else:
        values = sorted(frame_ids.keys() - {ignored, *OTHER_DEFAULT_IGNORED})
        classes = Classes(list(map(describe_label, values)), values, ignored)
    for value in sorted(frame_ids.keys() - {*values, ignored}):
        raise classes.create_label_error(value, frame_ids[value])
    require(
        2 <= len(values) <= MAX_CLASSES,
        f"Segmentation needs 2 to {MAX_CLASSES} classes, and {info.source} has {len(values)} besides the ignored "
        f"value {ignored}. --labels.ignore sets that value.",
    )
    return classes


def _encode_grey(value: int) -> int:
    """The colour code of an 8-bit grey level. Larger values are returned unchanged."""
    return encode_colour_code(value, value, value) if value <= 255 else value


def _resolve_grey_levels(info: DatasetInfo, values: list[int]) -> Classes | None:
    """The classes of masks whose sorted `values` are evenly spaced from 0 to 255, where 255 is not unlabelled."""
    names = info.class_names
    if len(values) < 2 or values[0] < 0 or values[-1] != 255:
        return None
    if len(values) > 2 and info.ignore_label != DEFAULT_IGNORED:
        return None
    gaps = [higher - lower for lower, higher in pairwise(values)]
    if min(gaps) < MIN_GREY_LEVEL_GAP:
        return None
    if values[0] == 0 and max(gaps) - min(gaps) <= 2 and len(names) in (0, len(values)):
        return Classes(names or list(map(str, values)), values, None)
    require(
        names or len(values) == 2,
        f"The labels of {info.source} hold the values {values}, so 255 is either a class or unlabelled. "
        f"Set --labels.ignore to none or to 255, or list the classes in {CLASSES_FILE} as 'index name'.",
    )
    return None


def count_class_pixels(classes: Classes, statistics: LabelStatistics) -> Tensor:
    """(C,) float32 pixel count of each class."""
    pixel_counts: dict[int, int] = statistics.pixel_counts
    if max(classes.values) >= COLOUR_MARK:
        pixel_counts = {_encode_grey(value): count for value, count in sorted(pixel_counts.items())}
    counts = torch.tensor([float(pixel_counts.get(value, 0)) for value in classes.values])
    counts[-1] += sum(pixel_counts.get(value, 0) for value in classes.merged_values)
    return counts
