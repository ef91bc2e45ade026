"""Grouping of a table's image columns, or a container's arrays, by camera."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rgbd_ssl.data.readers.names import Role, match_camera, parse_heading
from rgbd_ssl.data.readers.recording import CameraNotFoundError, matches_camera
from rgbd_ssl.errors import require

MIN_IMAGE_SIDE = 5
CONTAINER_WORDS = frozenset({"obs", "observation", "observations", "video", "videos", "bgr"})
"""Like the words that state a role, these identify no camera."""


class CameraColumns(NamedTuple):
    by_camera: dict[str, dict[str, str]]
    """The column of each role, by camera name. The name is empty if there is only one camera."""
    unpaired: list[str]


def is_image_shape(shape: Iterable[int]) -> bool:
    """Whether two axes are longer than those of a camera matrix or a pose."""
    return sum(length >= MIN_IMAGE_SIDE for length in shape) >= 2


def get_camera_key(column: str) -> str:
    """Equal for the columns of one camera."""
    return " ".join(word for word in parse_heading(column).remainder.split() if word not in CONTAINER_WORDS)


def get_camera_name(column: str) -> str:
    """`column` without the words that identify no camera: "cam_high" for `observation.images.cam_high`."""
    components = ("_".join(filter(get_camera_key, re.split(r"[-_. ]", part))) for part in column.split("/"))
    return "/".join(filter(None, components))


def select_columns(
    columns: Iterable[str], source: object, cameras: Sequence[str] = (), roles: Mapping[str, Role] | None = None
) -> CameraColumns:
    """The cameras with both colour and depth that `cameras` selects; none if either role is missing altogether.

    `roles` overrides what the columns' names state. If `cameras` names one colour and one depth column, they pair.
    """
    column_roles = {column: (roles or {}).get(column) or parse_heading(column).role for column in columns}
    if not {"colour", "depth"} <= set(column_roles.values()):
        return CameraColumns({}, list(column_roles))
    by_camera = _pair_named_columns(column_roles, cameras)
    if not by_camera:
        by_camera = _group_by_camera(column_roles, source)
        by_camera = _select_cameras(by_camera, cameras, source)
    selected = {column for by_role in by_camera.values() for column in by_role.values()}
    return CameraColumns(by_camera, [column for column in column_roles if column not in selected])


def _pair_named_columns(column_roles: dict[str, Role | None], cameras: Sequence[str]) -> dict[str, dict[str, str]]:
    named = {str(column_roles.get(column)): column for column in cameras}
    is_pair = len(named) == len(cameras) and {"colour", "depth"} <= named.keys() <= {"colour", "depth", "labels"}
    return {"": named} if is_pair else {}


def _group_by_camera(column_roles: dict[str, Role | None], source: object) -> dict[str, dict[str, str]]:
    by_role: dict[str, dict[str, list[str]]] = {"colour": {}, "depth": {}, "labels": {}}
    for column, column_role in column_roles.items():
        if column_role in by_role:
            by_role[column_role].setdefault(get_camera_key(column), []).append(column)
    colours = by_role["colour"]
    keys = [key for key in colours if match_camera(key, colours, by_role["depth"]) in by_role["depth"]]
    remedy = "Select one colour and one depth column with --cameras (--data.cameras in training)."
    require(keys, f"{source}: {list(column_roles)[:12]} give 0 cameras with both colour and depth. {remedy}")
    by_camera: dict[str, dict[str, str]] = {}
    for key in keys:
        selected = {}
        for role, by_key in by_role.items():
            candidates = _select_preferred(by_key.get(match_camera(key, colours, by_key), []), role)
            require(
                len(candidates) == 1 or role == "labels",
                f"{source}: each of the columns {candidates} could be the {role}. {remedy}",
            )
            if len(candidates) == 1:
                selected[role] = candidates[0]
        name = get_camera_name(selected["colour"]) if len(keys) > 1 else ""
        by_camera[selected["colour"] if name in by_camera else name] = selected
    return by_camera


def _select_cameras(
    by_camera: dict[str, dict[str, str]], cameras: Sequence[str], source: object
) -> dict[str, dict[str, str]]:
    aliases = {
        name: [get_camera_name(by_role["colour"]) or by_role["colour"], *by_role.values()]
        for name, by_role in by_camera.items()
    }
    selected = set()
    for camera in cameras:
        matches = [name for name in aliases if any(matches_camera(alias, camera) for alias in aliases[name])]
        if not matches:
            raise CameraNotFoundError(source, camera, [names[0] for names in aliases.values()])
        selected.update(matches)
    return {name: by_role for name, by_role in by_camera.items() if name in selected or not cameras}


def _select_preferred(columns: list[str], role: str) -> list[str]:
    """Aligned depth, and otherwise the column with the standard name, such as `depth` beside `raw_depth`."""
    standard_names = ("rgb", "image") if role == "colour" else (role, role.removesuffix("s"))
    aligned = [column for column in columns if parse_heading(column).aligned]
    standard = [column for name in standard_names for column in columns if column.lower().rpartition("/")[2] == name]
    return aligned or standard[:1] or columns
