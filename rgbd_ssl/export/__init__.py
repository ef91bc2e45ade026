"""ONNX graphs and plain timm checkpoints."""

from typing import TYPE_CHECKING

from rgbd_ssl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from rgbd_ssl.export.onnx import export_onnx
    from rgbd_ssl.export.timm import export_timm

__all__ = ["export_onnx", "export_timm"]
__getattr__ = create_lazy_getattr(__name__, {"onnx": ("export_onnx",), "timm": ("export_timm",)})
