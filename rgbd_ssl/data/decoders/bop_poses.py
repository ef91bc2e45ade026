"""BOP's object poses and model extents as 3D boxes."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from rgbd_ssl.data.decoders.omni3d import translate_field_errors
from rgbd_ssl.errors import InputError
from rgbd_ssl.files import read_json
from rgbd_ssl.geometry.boxes import Boxes

MODEL_DIRECTORIES = ("models", "models_eval", "models_cad")


def find_models(root: Path) -> Path | None:
    """The dataset's `models_info.json`, also when `root` is one of its splits or scenes."""
    candidates = (
        parent / directory / "models_info.json"
        for parent in (root, *root.parents[:2])
        for directory in MODEL_DIRECTORIES
    )
    return next(filter(Path.is_file, candidates), None)


def read_models(path: Path) -> dict[int, np.ndarray]:
    """By object id: (2, 3) centre and size of the model's bounding box, in metres in the model frame."""
    with translate_field_errors(path, "BOP's models_info.json"):
        extents = {
            int(object_id): np.array([[model[f"{field}_{axis}"] for axis in "xyz"] for field in ("min", "size")]) / 1000
            for object_id, model in read_json(path).items()
        }
    return {object_id: np.stack([minimum + size / 2, size]) for object_id, (minimum, size) in sorted(extents.items())}


@lru_cache(maxsize=4)
def _read_scene(path: Path, _modified_ns: int) -> tuple[dict, dict]:
    """The contents of `scene_gt.json` and the optional `scene_gt_info.json`. `_modified_ns` invalidates the cache."""
    info_path = path.with_name(path.name.replace("scene_gt", "scene_gt_info", 1))
    return read_json(path), read_json(info_path) if info_path.is_file() else {}


def read_object_ids(path: Path) -> dict[int, list[int]]:
    """By image id, the object id of each instance in a `scene_gt[_CAMTYPE].json`."""
    with translate_field_errors(path, "BOP's poses"):
        return {int(image): [int(pose["obj_id"]) for pose in poses] for image, poses in read_json(path).items()}


def read_poses(path: Path, image_id: int, models: dict[int, np.ndarray]) -> tuple[Boxes, list[float] | None]:
    """One image's boxes from a `scene_gt[_CAMTYPE].json`, and the visible fraction of each where it is recorded."""
    if not path.is_file():
        raise InputError(
            f"{path} does not exist, so that scene has no 3D boxes. Choose a split with public ground truth."
        )
    scene_poses, scene_info = _read_scene(path, path.stat().st_mtime_ns)
    with translate_field_errors(path, "BOP's poses, of objects that models_info.json lists"):
        poses = scene_poses.get(str(image_id), [])
        rotations = np.reshape([pose["cam_R_m2c"] for pose in poses], (-1, 3, 3))
        model_centres, sizes = np.reshape([models[pose["obj_id"]] for pose in poses], (-1, 2, 3)).swapaxes(0, 1)
        translations = np.reshape([pose["cam_t_m2c"] for pose in poses], (-1, 3)) / 1000
        centres = translations + (rotations * model_centres[:, None]).sum(2)
        visibility = [info["visib_fract"] for info in scene_info.get(str(image_id), ())]
    boxes = Boxes(
        torch.from_numpy(centres).float(),
        torch.from_numpy(sizes).float(),
        torch.from_numpy(rotations).float(),
        torch.tensor([list(models).index(pose["obj_id"]) for pose in poses], dtype=torch.int64),
    )
    return boxes, visibility if len(visibility) == len(poses) else None
