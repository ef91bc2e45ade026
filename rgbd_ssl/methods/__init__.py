"""What pretraining methods are built from: `Method`, feature distillation and loss functions."""

from typing import TYPE_CHECKING

from rgbd_ssl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from rgbd_ssl.methods.anchor import AnchorSettings
    from rgbd_ssl.methods.method import Method

__all__ = ["AnchorSettings", "Method"]
__getattr__ = create_lazy_getattr(__name__, {"anchor": ("AnchorSettings",), "method": ("Method",)})
