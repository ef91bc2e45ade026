"""Aligned views. Workers crop; colour and depth augmentations run batched on the training device."""

from typing import TYPE_CHECKING

from rgbd_ssl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from rgbd_ssl.augment.colour import ColourSettings
    from rgbd_ssl.augment.depth import DepthSettings
    from rgbd_ssl.augment.views import Batch, MultiViewTransform, Views, ViewSettings

__all__ = ["Batch", "ColourSettings", "DepthSettings", "MultiViewTransform", "ViewSettings", "Views"]
__getattr__ = create_lazy_getattr(
    __name__,
    {
        "colour": ("ColourSettings",),
        "depth": ("DepthSettings",),
        "views": ("Batch", "MultiViewTransform", "ViewSettings", "Views"),
    },
)
