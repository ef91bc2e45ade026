"""Segmentation labels from the polygons, brush strokes and RLE masks of labelling tools."""

import hashlib
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rgbd_ssl.data.decoders.class_lists import normalise_class_name, parse_class_list
from rgbd_ssl.data.decoders.exports import coco, cvat, label_studio, labelme, yolo
from rgbd_ssl.data.decoders.exports.shapes import ImageShapes, ShapeExport, Size, rasterise_shapes
from rgbd_ssl.data.decoders.labels import CLASSES_FILE, UNLABELLED, convert_label_array
from rgbd_ssl.data.decoders.omni3d import translate_field_errors
from rgbd_ssl.data.decoders.units import subsample_indices
from rgbd_ssl.data.readers.export_names import FrameMatcher
from rgbd_ssl.data.readers.export_search import ExportSearch
from rgbd_ssl.data.readers.labelled_dataset import ExportReport, LabelledDataset
from rgbd_ssl.errors import InputError, UnreadableFileError, get_first_line, require

FORMATS = (labelme, label_studio, cvat, coco, yolo)
"""In order of precedence: the later ones are often converted from the earlier ones."""
BACKGROUND_NAMES = ("background", "_background_", "__background__")
MIN_CONVERSION_AGREEMENT = 0.8
"""The fraction of the foreground on which two formats of the same labels agree, although their fill rules differ."""

type ClassValues = dict[str | None, int]


class ShapeLabels(NamedTuple):
    """One frame's labels, which are rasterised when they are read."""

    path: Path
    image: ImageShapes
    values: ClassValues

    def read_labels(self, size: Size) -> Tensor:
        try:
            return convert_label_array(rasterise_shapes(self.image.shapes, self.image.size or size, self.values))
        except InputError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            raise UnreadableFileError(
                f"Cannot draw the labels of {self.image.image_names[0]} in {self.path}: {get_first_line(error)}. "
                "Export them again."
            ) from error

    def get_fingerprint(self) -> str:
        shapes = [(self.values[name], draw.__module__, draw.__name__, data) for name, draw, data in self.image.shapes]
        return hashlib.sha256(ascii((self.image.size, shapes)).encode()).hexdigest()


class _Match(NamedTuple):
    format_name: str
    path: str
    image: ImageShapes


def attach_shapes(matcher: FrameMatcher, report: ExportReport) -> LabelledDataset | None:
    """The frames with their shapes, or None if no export has a shape for any of them."""
    search = matcher.search
    matches: defaultdict[int, list[_Match]] = defaultdict(list)
    exports: dict[str, ShapeExport] = {}
    conversions: dict[str, ShapeExport] = {}
    format_names = []
    for export_format in FORMATS:
        format_exports = _read_exports(export_format, search, report)
        related_exports = {}
        labelled_count = len(matches)
        for path, export in format_exports.items():
            indices = [matcher.find_frame(path, image.image_names) for image in export.images]
            if not report.record_matches(path, [image.image_names for image in export.images], indices):
                continue
            related_exports[path] = export
            for index, image in zip(indices, export.images, strict=True):
                if index is not None:
                    matches[index].append(_Match(export_format.NAME, path, image))
        # The labels of other splits count too, so that all splits have the same classes.
        if len(matches) > labelled_count:
            exports |= related_exports
            format_names.append(export_format.NAME)
        elif any(frame_matches[-1].format_name == export_format.NAME for frame_matches in matches.values()):
            conversions |= related_exports
    if not matches:
        return None
    names, values = _resolve_classes(exports, search, report)
    all_exports = exports | conversions
    all_values = _resolve_classes(all_exports, search, report)[1] if conversions else values
    _check_duplicates(matcher, matches, all_values, any(export.class_file for export in all_exports.values()))
    if skipped_types := sorted(frozenset().union(*(export.skipped_types for export in exports.values()))):
        report.notes.append(f"Left out of the labels, since they have no area or class: {', '.join(skipped_types)}.")
    sources = {
        index: ShapeLabels(search.root / match.path, match.image, values) for index, (match, *_) in matches.items()
    }
    return LabelledDataset(matcher.frames, sources, ", ".join(format_names), names, values[None], {})


def _read_exports(export_format: ModuleType, search: ExportSearch, report: ExportReport) -> dict[str, ShapeExport]:
    """The files of one format by path, without the directories that have only bounding boxes."""
    find_class_names = cache(yolo.find_class_names)
    by_directory: defaultdict[str, dict[str, ShapeExport]] = defaultdict(dict)
    paths = search.find_files(export_format.SUFFIX, export_format.can_parse)
    if export_format is yolo:
        paths += _find_empty_files(search, {posixpath.dirname(path) for path in paths})
    for path in paths:
        file = search.root / path
        try:
            with translate_field_errors(file, f"a {export_format.NAME} export"):
                arguments = [find_class_names(file.parent)] if export_format is yolo else []
                by_directory[posixpath.dirname(path)][path] = export_format.parse_export(file, *arguments)
        except InputError:
            if search.is_related(path):
                raise
    exports: dict[str, ShapeExport] = {}
    for directory_exports in by_directory.values():
        images = [image for export in directory_exports.values() for image in export.images]
        first_path = next(iter(directory_exports))
        if not any(shape.class_name is not None for image in images for shape in image.shapes):
            is_panoptic = coco.PANOPTIC_TYPE in directory_exports[first_path].skipped_types
            cause = "is in the panoptic format" if is_panoptic else "has no polygons or masks"
            remedy = " Export COCO instances or PNG masks instead." if is_panoptic else ""
            if search.is_related(first_path):
                report.notes.append(f"{first_path} ({export_format.NAME}) {cause}, so it is not used.{remedy}")
            continue
        empty_count = sum(not image.shapes for image in images)
        # Some tools write an empty file for every image that was never opened.
        if empty_count > len(images) / 2:
            report.notes.append(f"{empty_count} label files beside {first_path} are empty, and count as unlabelled.")
            directory_exports = {
                path: export._replace(images=[image for image in export.images if image.shapes])
                for path, export in directory_exports.items()
            }
        exports |= directory_exports
    return exports


def _find_empty_files(search: ExportSearch, directories: set[str]) -> Iterator[str]:
    """YOLO's label of an image without objects."""
    for paths in search.iter_series(yolo.SUFFIX):
        if posixpath.dirname(paths[0]) in directories:
            files = ((path, search.root / path) for path in paths)
            yield from (path for path, file in files if file.is_file() and _is_blank(file))


def _is_blank(path: Path) -> bool:
    return path.stat().st_size < 8 and not path.read_bytes().strip()


def _resolve_classes(
    exports: dict[str, ShapeExport], search: ExportSearch, report: ExportReport
) -> tuple[list[str], ClassValues]:
    """The class names by index, the background first, and the value that each name in `exports` is drawn with."""
    class_files = {export.class_file for export in exports.values() if export.class_file}
    listed_names: list[str] = []
    for directory in dict.fromkeys(posixpath.dirname(path) for path in exports if not path.endswith(yolo.SUFFIX)):
        list_path = search.find_nearest_file(directory, CLASSES_FILE, "labels.txt")
        if list_path and search.root / list_path not in class_files:
            class_files.add(search.root / list_path)
            listed_names += (entry.name for entry in sorted(parse_class_list(search.root / list_path)))
    report.used_paths.update(Path(os.path.relpath(path, search.root)).as_posix() for path in class_files)
    drawn_names = {shape.class_name for export in exports.values() for image in export.images for shape in image.shapes}
    declared_names = chain.from_iterable(export.class_names for export in exports.values())
    all_names = dict.fromkeys(
        [*listed_names, *declared_names, *sorted(name for name in drawn_names if name is not None)]
    )
    normalised = {name: normalise_class_name(name) or "unnamed" for name in all_names}
    background = next((name for name in normalised.values() if name.lower() in BACKGROUND_NAMES), None)
    special_names = (*BACKGROUND_NAMES, *UNLABELLED)
    foreground = dict.fromkeys(name for name in normalised.values() if name.lower() not in special_names)
    indices = {name: index for index, name in enumerate(foreground, start=1)}
    ignored = 255 if len(indices) < 255 else -1
    values: ClassValues = {
        name: ignored if text.lower() in UNLABELLED else indices.get(text, 0) for name, text in normalised.items()
    }
    # In a class list, a name that equals its index marks an unused index.
    names = [f"class {name}" if name == str(index) else name for name, index in indices.items()]
    return [background or BACKGROUND_NAMES[0], *names], values | {None: ignored}


def _check_duplicates(
    matcher: FrameMatcher, matches: dict[int, list[_Match]], values: ClassValues, has_yolo_names: bool
) -> None:
    """Raise if two exports label one frame differently. Of a conversion to another format, a sample is compared."""
    pairs = [(index, first, other) for index, (first, *others) in matches.items() for other in others]
    conversions = [pair for pair in pairs if pair[1].format_name != pair[2].format_name]
    revisions = [pair for pair in pairs if pair[1].format_name == pair[2].format_name]
    root = matcher.search.root
    for index, *pair in revisions + [conversions[offset] for offset in subsample_indices(len(conversions))]:
        first, second = (ShapeLabels(root / match.path, match.image, values) for match in pair)
        if pair[0].format_name == pair[1].format_name:
            is_equal = first.get_fingerprint() == second.get_fingerprint()
        else:
            size = first.image.size or second.image.size or matcher.frames.read_frame(index).size
            compares_classes = has_yolo_names or pair[1].format_name != yolo.NAME
            is_equal = _is_conversion(
                [labels.read_labels(size).numpy() for labels in (first, second)], compares_classes
            )
        require(
            is_equal,
            f"{first.path} and {second.path} give frame {matcher.frames.get_frame_id(index)} different labels. "
            "Keep one version, and move the other out of the data's directory.",
        )


def _is_conversion(label_maps: Sequence[np.ndarray], compares_classes: bool) -> bool:
    first, second = label_maps if compares_classes else (labels != 0 for labels in label_maps)
    if first.shape != second.shape:
        return False
    foreground = (first != 0) | (second != 0)
    return bool((first == second)[foreground].sum() >= MIN_CONVERSION_AGREEMENT * foreground.sum())
