"""Monocular depth estimation with Depth Anything, for a directory of colour images."""

import csv
import io
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from rgbd_ssl.console import logger
from rgbd_ssl.data.decoders.arrays import IMAGE_SUFFIXES
from rgbd_ssl.data.decoders.colour import read_colour
from rgbd_ssl.data.decoders.sidecars import RECORD_FILE, RECORD_VERSION, read_depth_kind
from rgbd_ssl.data.decoders.units import convert_to_metres
from rgbd_ssl.data.parallel import read_in_parallel, skip_unreadable
from rgbd_ssl.data.readers.directory_index import DirectoryIndex
from rgbd_ssl.data.readers.manifest import MANIFEST_NAMES
from rgbd_ssl.data.readers.names import match_camera
from rgbd_ssl.data.readers.pairing import group_by_camera
from rgbd_ssl.data.readers.roles import MediaFile, classify_files, group_directories, is_jpeg
from rgbd_ssl.devices.selection import get_default_device
from rgbd_ssl.errors import InputError, get_first_line, import_extra, require
from rgbd_ssl.files import is_hub_id, read_json, write_atomically, write_json, write_text

DEPTH_DIRECTORY = "estimated_depth"
RELATIVE_FAR_TO_NEAR = 10.0
"""A relative model predicts disparity up to a scale and a shift. This far-to-near ratio determines the shift."""


class DepthEstimator:
    def __init__(self, source: str) -> None:
        transformers: Any = import_extra("transformers", "estimate")
        self.device = get_default_device()
        try:
            self.processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
            self.model, loading_info = transformers.DepthAnythingForDepthEstimation.from_pretrained(
                source, use_safetensors=True, output_loading_info=True
            )
        except Exception as error:  # Hub, config and weight errors have no common base class.
            raise InputError(f"Cannot load the Depth Anything model {source}: {get_first_line(error)}") from error
        if missing_keys := loading_info["missing_keys"]:
            raise InputError(
                f"{source} lacks weights of a Depth Anything model, such as {min(missing_keys)}. Use an -hf checkpoint."
            )
        self.model.to(self.device).eval()
        self.is_metric = self.model.config.depth_estimation_type == "metric"

    @torch.no_grad()
    def __call__(self, rgb: Tensor) -> Tensor:
        """(H, W) depth for (3, H, W) uint8 colour: metres if `is_metric`, and otherwise relative."""
        inputs = self.processor(images=rgb, return_tensors="pt", input_data_format="channels_first")
        predicted = self.model(**inputs.to(self.device)).predicted_depth.float().cpu()
        predicted = F.interpolate(predicted[None], rgb.shape[1:], mode="bilinear")[0, 0]
        if self.is_metric:
            return predicted
        disparity = (predicted - predicted.min()) / (predicted.max() - predicted.min()).clamp(min=1e-12)
        depth = 1 / (1 + (RELATIVE_FAR_TO_NEAR - 1) * disparity)
        return torch.from_numpy(convert_to_metres(depth.numpy(), "relative", "the estimate"))


def add_estimated_depth(directory: Path, model: str) -> None:
    """Write a float TIFF for each colour image, a manifest of the pairs, and the record of their kind."""
    require(directory.is_dir(), f"{directory} is not a directory. Pass a directory of colour images.")
    labels_by_colour = _find_colour_files(DirectoryIndex(directory))
    model_name = model if is_hub_id(model) else Path(model).resolve().name
    if (directory / RECORD_FILE).exists():
        read_depth_kind(directory)
        recorded_model = read_json(directory / RECORD_FILE).get("model")
        require(
            recorded_model == model_name,
            f"{directory} has depth from {recorded_model}. Use that model, or delete {DEPTH_DIRECTORY}/, "
            f"{MANIFEST_NAMES[0]} and {RECORD_FILE}.",
        )
    else:
        for name in (*MANIFEST_NAMES, DEPTH_DIRECTORY):
            require(
                not (directory / name).exists(), f"{directory / name} already exists and would be overwritten. Move it."
            )
    estimator = DepthEstimator(model)
    depth_kind = "estimated" if estimator.is_metric else "relative"
    record = {"format_version": RECORD_VERSION, "depth_kind": depth_kind, "estimated": True, "model": model_name}
    write_json(directory / RECORD_FILE, record | {"metric": estimator.is_metric})
    colour_paths = list(labels_by_colour)

    def read_pending_colour(index: int) -> tuple[str, Tensor | None]:
        """The colour is None if its depth file is up to date."""
        colour_path = directory / colour_paths[index]
        depth_path = directory / _get_depth_path(colour_paths[index])
        is_up_to_date = depth_path.exists() and depth_path.stat().st_mtime_ns >= colour_path.stat().st_mtime_ns
        return colour_paths[index], None if is_up_to_date else read_colour(colour_path)

    manifest = io.StringIO()
    estimated_count = 0
    writer = csv.writer(manifest, lineterminator="\n")
    writer.writerow(["rgb", "depth", "labels"])
    for name, rgb in skip_unreadable(read_in_parallel(read_pending_colour, len(colour_paths)), str(directory)):
        if rgb is not None:
            with write_atomically(directory / _get_depth_path(name)) as temporary_path:
                Image.fromarray(estimator(rgb).numpy()).save(temporary_path, "TIFF", compression="tiff_adobe_deflate")
            estimated_count += 1
        # The leading ./ keeps a spreadsheet from reading a name as a formula.
        writer.writerow([f"./{path}" if path else "" for path in (name, _get_depth_path(name), labels_by_colour[name])])
    write_text(directory / MANIFEST_NAMES[0], manifest.getvalue())
    scale = "metric" if estimator.is_metric else "relative"
    logger.info(f"Estimated {scale} depth for {estimated_count} new frames in {directory}.")


def _get_depth_path(colour: str) -> str:
    return f"{DEPTH_DIRECTORY}/{colour}.tif"


def _find_colour_files(tree: DirectoryIndex) -> dict[str, str]:
    """Map each colour image's path to its label file's, or to "" if it has none."""
    labels_by_colour = {}
    paths = []
    for directories in group_directories(tree):
        files = [file for file in classify_files(tree, directories) if not file.path.startswith(f"{DEPTH_DIRECTORY}/")]
        paths += [file.path for file in files]
        files = _resolve_roles(files, tree)
        colours = [file for file in files if file.role == "colour"]
        cameras = {file.directory.remainder for file in colours}
        labels = group_by_camera(files, "labels", tree)
        for colour in colours:
            label = labels.get(match_camera(colour.directory.remainder, cameras, labels), {}).get(colour.key)
            labels_by_colour[colour.path] = label.path if label else ""
    require(labels_by_colour, f"{tree.root} holds no colour images. Pass a directory of JPEG or PNG files.")
    if unused := sorted(set(paths).difference(labels_by_colour, labels_by_colour.values())):
        logger.info(
            f"{len(unused)} files are neither colour images nor their labels and are left out, such as {unused[0]}."
        )
    return dict(sorted(labels_by_colour.items()))


def _resolve_roles(files: list[MediaFile], tree: DirectoryIndex) -> list[MediaFile]:
    """Without depth files to confirm it, `normal_2` is a frame if it is in `rgb/` or a JPEG, and no frame `2` is."""
    colour_frame_keys = {file.key for file in files if file.name_role in (None, "colour") and file.role == "colour"}
    resolved = []
    for file in files:
        stated_role = file.directory.role if is_jpeg(file.path) else file.name_role or file.directory.role
        require(
            stated_role != "depth",
            f"{tree.root} already has depth, such as {file.path}. add-depth is for colour alone.",
        )
        is_colour = stated_role in (None, "colour") or file.directory.role == "colour"
        is_derived = file.role in ("labels", "other") and file.key in colour_frame_keys
        if is_colour and not is_derived:
            file = file._replace(role="colour" if file.path.lower().endswith(IMAGE_SUFFIXES) else "other")
        elif file.directory.role == "labels" and file.key not in colour_frame_keys:
            file = file._replace(role="labels")
        resolved.append(file)
    return resolved
