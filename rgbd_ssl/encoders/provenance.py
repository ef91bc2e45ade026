"""The depth unit and kind that a model was trained on, and the check of other data against them."""

from typing import Protocol

from rgbd_ssl.data.frame import DatasetInfo, DepthKind, UnitSource
from rgbd_ssl.errors import InputError, require

DEFAULT_UNITS = (None, "mm", "1/1000 m", "m", "1/1 m")
"""A dataset that states no unit is read in one of these, so they never conflict with it."""


class DepthProvenance(Protocol):
    """The fields of an encoder's, a segmenter's or a detector's config; None when unknown."""

    depth_kind: DepthKind | None
    depth_unit: str | None
    depth_unit_source: UnitSource | None


def record_depth_provenance(config: DepthProvenance, info: DatasetInfo) -> None:
    config.depth_kind = info.depth_kind
    config.depth_unit = info.depth_unit
    config.depth_unit_source = info.unit_source


def check_depth_unit(config: DepthProvenance, info: DatasetInfo, option: str = "--depth-unit") -> None:
    """Reject an assumed unit that differs from the training data's. `option` names the setting in the error."""
    if info.unit_source != "assumed" or config.depth_unit in DEFAULT_UNITS:
        return
    option_value = str(config.depth_unit).removeprefix("1/").removesuffix(" m")
    require(
        config.depth_unit == info.depth_unit,
        f"The model was trained on depth in {config.depth_unit}, but {info.source} states no unit and would be "
        f"read as {info.depth_unit}. Pass {option} {option_value} or {option} {info.depth_unit}.",
    )


def check_depth_provenance(config: DepthProvenance, info: DatasetInfo, option: str = "--depth-unit") -> None:
    """Reject data whose depth kind or assumed unit conflicts with the training data's. Call it if depth is used."""
    check_depth_unit(config, info, option)
    if config.depth_kind is None or (config.depth_kind == "relative") == (info.depth_kind == "relative"):
        return
    remedy = f"Pass {option} relative." if config.depth_kind == "relative" else "Use metric depth, or colour alone."
    raise InputError(
        f"The model was trained on {config.depth_kind} depth, but {info.source} has {info.depth_kind} depth. {remedy}"
    )
