"""Mask images that pairing cannot reach: beside a recording, or in an export's own directory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from rgbd_ssl.data.decoders.labels import CLASSES_FILE, VOC_CLASS_FILES, ClassList, decode_labels, read_class_file
from rgbd_ssl.data.readers.directory_index import get_stem, join_path
from rgbd_ssl.data.readers.export_names import SEPARATOR, FrameMatcher
from rgbd_ssl.data.readers.export_search import ExportSearch
from rgbd_ssl.data.readers.labelled_dataset import ExportReport, LabelledDataset
from rgbd_ssl.data.readers.names import parse_heading, parse_stem, split_words
from rgbd_ssl.data.readers.roles import is_jpeg
from rgbd_ssl.errors import require

EXTRACTED_COMMENT = "Colour written by rgbd-ssl extract"
"""Marks images that are no masks, even in a directory named labels."""


class MaskFile(NamedTuple):
    path: Path
    colours: dict[int, int]

    def read_labels(self, size: tuple[int, int]) -> Tensor:
        return decode_labels(self.path, self.colours)

    def get_fingerprint(self) -> str:
        with suppress(OSError):
            status = self.path.stat()
            return repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns, self.colours))
        return "missing"


def attach_masks(matcher: FrameMatcher, report: ExportReport) -> LabelledDataset | None:
    """The frames with their masks, or None if no mask is named after any of them."""
    search = matcher.search
    paths: dict[int, str] = {}
    class_paths = set()
    for path, class_path in _iter_masks(search):
        index = matcher.find_frame(path, [path])
        report.record_matches(path, [[path]], [index])
        if index is not None:
            require(
                paths.setdefault(index, path) == path,
                f"In {search.root}, both {paths[index]} and {path} are masks of frame "
                f"{matcher.frames.get_frame_id(index)}. Move one of them out of that directory.",
            )
            class_paths.add(class_path)
    if not paths:
        return None
    class_lists = {path: read_class_file(search.root / path) for path in sorted(filter(None, class_paths))}
    classes = next(iter(class_lists.values()), ClassList([], None, {}))
    require(
        all(other_classes == classes for other_classes in class_lists.values()),
        f"In {search.root}, the class lists {', '.join(class_lists)} differ. Export all masks with one list.",
    )
    report.used_paths.update(class_lists)
    sources = {index: MaskFile(search.root / path, classes.colours) for index, path in paths.items()}
    ignored = 255 if classes.ignored is None else classes.ignored
    return LabelledDataset(matcher.frames, sources, "masks", classes.names, ignored, classes.colours)


def _iter_masks(search: ExportSearch) -> Iterator[tuple[str, str | None]]:
    """Each mask's path, and that of its class list."""
    for directory, names in search.iter_images():
        voc_path = search.find_nearest_file(directory, *VOC_CLASS_FILES)
        class_path = search.find_nearest_file(directory, CLASSES_FILE, *VOC_CLASS_FILES)
        if parse_heading(directory.rpartition("/")[2]).role in ("depth", "other"):
            continue
        is_mask_directory = _is_mask_directory(directory)
        for name in names:
            # Among image files, pairing has already considered every other mask.
            if is_jpeg(name) or not (search.recording or voc_path or SEPARATOR in name):
                continue
            is_mask = is_mask_directory or parse_stem(get_stem(name).rpartition(SEPARATOR)[2]).role == "labels"
            if is_mask and not is_extracted_image(search.root / directory / name):
                yield join_path(directory, name), class_path


def is_extracted_image(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return EXTRACTED_COMMENT.encode() in file.read(128)
    return False


def _is_mask_directory(directory: str) -> bool:
    """LabelMe's `SegmentationClassNpy` repeats `SegmentationClass`, and `to_label` holds images to be labelled."""
    for name in reversed(directory.split("/")):
        if role := parse_heading(name).role:
            return role == "labels" and {"npy", "to", "studio"}.isdisjoint(split_words(name))
    return False
