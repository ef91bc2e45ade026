"""A dataset with segmentation labels from outside its reader, and the record of the files that were used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from posixpath import basename
from typing import Protocol

from torch import Tensor

from rgbd_ssl.data.decoders.depth import align_to_colour
from rgbd_ssl.data.frame import Frame, FrameDataset, Subset
from rgbd_ssl.data.identity import mark_as_modifying
from rgbd_ssl.data.readers.export_search import ExportSearch


@dataclass
class ExportReport:
    search: ExportSearch
    is_partial: bool
    """Whether the frames are a split, so that an export may name frames that are not among them."""
    used_paths: set[str] = field(default_factory=set)
    unmatched_images: list[tuple[str, str]] = field(default_factory=list)
    """The export's path and the image's name."""
    notes: list[str] = field(default_factory=list)

    def record_matches(self, path: str, image_names: Sequence[Sequence[str]], indices: Sequence[int | None]) -> bool:
        """Record the frame index of each image in the export `path`. Returns whether it is meant for this data."""
        has_match = any(index is not None for index in indices)
        if not has_match and not self.search.is_related(path):
            return False
        if has_match or self.is_partial or not indices:
            self.used_paths.add(path)
        if not self.is_partial:
            names = (next(iter(names), "") for names, index in zip(image_names, indices, strict=True) if index is None)
            is_sibling_image = self.search.is_named_after_sibling
            self.unmatched_images += ((path, name) for name in names if not is_sibling_image(basename(name)))
        return True


class LabelSource(Protocol):
    @property
    def path(self) -> Path: ...

    def read_labels(self, size: tuple[int, int]) -> Tensor:
        """(h, w) class indices. `size` is the frame's, for sources that state none."""

    def get_fingerprint(self) -> str: ...


@mark_as_modifying
class LabelledDataset(Subset):
    """All of `frames`. Those whose indices are in `sources` have labels."""

    def __init__(
        self,
        frames: FrameDataset,
        sources: Mapping[int, LabelSource],
        label_format: str,
        class_names: list[str],
        ignore_label: int,
        class_colours: dict[int, int],
    ) -> None:
        super().__init__(frames, range(len(frames)))
        self.sources = sources
        info = frames.info
        self.info = replace(
            info,
            label_format=label_format,
            class_names=class_names,
            ignore_label=ignore_label,
            class_colours=class_colours,
            box_class_names=info.box_class_names or info.class_names,
        )

    def has_labels(self, index: int) -> bool:
        return index in self.sources

    def read_frame(self, index: int) -> Frame:
        frame = self.frames.read_frame(index)
        if source := self.sources.get(index):
            name = f"The label map of frame {frame.id} in {source.path}"
            frame.labels = align_to_colour(source.read_labels(frame.size), frame.size, name)
        return frame

    def get_fingerprint(self, index: int) -> str:
        source = self.sources.get(index)
        return self.frames.get_fingerprint(index) + (source.get_fingerprint() if source else "")
