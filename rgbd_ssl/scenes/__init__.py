"""Generated RGB-D scenes with exact depth, labels and 3D boxes."""

from typing import TYPE_CHECKING

from rgbd_ssl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from rgbd_ssl.scenes.dataset import SceneFrames
    from rgbd_ssl.scenes.rooms import CLASS_NAMES, sample_room
    from rgbd_ssl.scenes.shading import render_room

__all__ = ["CLASS_NAMES", "SceneFrames", "render_room", "sample_room"]
__getattr__ = create_lazy_getattr(
    __name__, {"dataset": ("SceneFrames",), "rooms": ("CLASS_NAMES", "sample_room"), "shading": ("render_room",)}
)
