"""Labelling tools' exports, attached to the frames of any reader."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from rgbd_ssl.console import logger
from rgbd_ssl.data.frame import DatasetInfo, FrameDataset
from rgbd_ssl.data.readers.box_exports import attach_boxes
from rgbd_ssl.data.readers.directory_index import DirectoryIndex
from rgbd_ssl.data.readers.export_names import SEPARATOR, FrameMatcher
from rgbd_ssl.data.readers.export_search import ExportSearch, has_export_word
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.labelled_dataset import ExportReport
from rgbd_ssl.data.readers.mask_labels import attach_masks, is_extracted_image
from rgbd_ssl.data.readers.paths import resolve_path
from rgbd_ssl.data.readers.recording import RecordingDataset
from rgbd_ssl.data.readers.shape_labels import attach_shapes
from rgbd_ssl.data.readers.unused_files import subtract_used_files
from rgbd_ssl.errors import InputError
from rgbd_ssl.files import PathLike


def attach_label_exports(frames: FrameDataset, path: PathLike) -> FrameDataset:
    """`frames` with the labels and 3D boxes of the exports below `path`, or beside it if it is a recording.

    A reader's own labels and boxes take precedence. Returns `frames` itself if no export names any of them.
    """
    search = _create_search(frames, path)
    if search is None:
        return frames
    matcher = FrameMatcher(frames, search)
    report = ExportReport(search, is_partial=", split " in frames.info.source)
    result = frames
    if not any(map(frames.has_labels, range(len(frames)))):
        result = attach_shapes(matcher, report) or attach_masks(matcher, report) or frames
    if type(frames).get_annotations is FrameDataset.get_annotations:
        result = attach_boxes(result, matcher, report) or result
    report.notes += _describe_matches(matcher, report, has_matches=result is not frames)
    for note in report.notes:
        logger.warning(note)
    result.info = _update_info(result.info, report, has_matches=result is not frames)
    return result


def _describe_matches(matcher: FrameMatcher, report: ExportReport, has_matches: bool) -> Iterator[str]:
    search = matcher.search
    remedy = f"If it labels this recording, move it into {search.root / search.dataset_name}_labels/."
    if matcher.assumed_paths:
        yield (
            f"{search.root / min(matcher.assumed_paths)} names no recording, and is assumed to label "
            f"{search.recording}, the only one beside it. In {search.dataset_name}_labels/ nothing is assumed."
        )
    if matcher.unattributed_paths and not has_matches:
        yield f"{search.root / min(matcher.unattributed_paths)} names no recording, so it is not used. {remedy}"
    elif report.unmatched_images and not (search.sibling_names and has_matches):
        export_path, image_name = report.unmatched_images[0]
        yield (
            f"{len(report.unmatched_images)} labelled images match no frame, such as {image_name!r} in {export_path}. "
            f"Name each image after its frame, as rgbd-ssl extract does: {matcher.create_stem(0)}.png."
        )
    if search.recording and not has_matches:
        archives = (path for paths in search.iter_series(".zip") for path in paths)
        if archive := next((path for path in archives if has_export_word(path) and search.is_related(path)), None):
            yield f"{search.root / archive} is not read. If it holds an export, unpack it in {search.root / 'labels'}."


def _create_search(frames: FrameDataset, path: PathLike) -> ExportSearch | None:
    if isinstance(frames, RecordingDataset):
        recording = resolve_path(path)
        return ExportSearch(recording.parent, recording)
    if isinstance(frames, FileDataset) and (frames.info.unused_files or frames.info.unpaired):
        with suppress(InputError):  # Pairs from an index file do not require a listable directory.
            return ExportSearch(frames.root, tree=DirectoryIndex(frames.root))
    return None


def _update_info(info: DatasetInfo, report: ExportReport, has_matches: bool) -> DatasetInfo:
    search = report.search
    unpaired = [path for path in info.unpaired if not (SEPARATOR in path and is_extracted_image(search.root / path))]
    info = replace(info, notes=info.notes + report.notes, unpaired=unpaired)
    if not has_matches:
        return info
    prefix = f"{search.recording.name}/" if search.recording else ""
    existing_paths = (path for path in report.used_paths if (search.root / path).is_file())
    used_paths = {path.removeprefix(prefix) for path in existing_paths if path.startswith(prefix)}
    info.unused_files = subtract_used_files(info.unused_files, used_paths.difference(info.unpaired))
    info.unpaired = [path for path in info.unpaired if path not in used_paths]
    return info
