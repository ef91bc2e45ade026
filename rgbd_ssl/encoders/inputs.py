"""Validation of the shapes, dtypes and value ranges of a model's inputs."""

import torch
from torch import Tensor

from rgbd_ssl.devices.selection import can_read_values, prefers_static_shapes
from rgbd_ssl.errors import InputError
from rgbd_ssl.geometry.resize import ASPECT_TOLERANCE, resize_depth

MAX_COLOUR = 1.5
MIN_COLOUR = -0.5
"""Bicubic resizing overshoots [0, 1] slightly; normalised images and [0, 255] exceed these limits."""
MAX_TYPICAL_DEPTH_METRES = 400
"""Most of an outdoor scene is nearer than this; in millimetres, most of an indoor scene is further."""
SKY_DEPTH_RATIO = 0.9
"""Pixels above this fraction of an image's maximum may be sky, to which renderers assign one large value."""
SAMPLE_STRIDE = 4
COLOUR_REQUIREMENT = "rgb must be uint8, or float in [0, 1] and not normalised"


def check_inputs(rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor | None) -> Tensor:
    """Check shapes and dtypes. Returns `rgb`, or else `depth`, as the reference for size and device."""
    reference = depth if rgb is None else rgb
    if reference is None:
        raise InputError("rgb and depth are both None. Pass colour, depth or both.")
    for name, image, channel_count in (("rgb", rgb, 3), ("depth", depth, 1)):
        if image is not None and not isinstance(image, Tensor):
            raise InputError(f"{name} must be a torch tensor, got {type(image).__name__}.")
        if image is not None and (image.ndim != 4 or image.shape[1] != channel_count):
            raise InputError(f"{name} must have the shape (B, {channel_count}, H, W), got {tuple(image.shape)}.")
    if depth is not None:
        if not depth.is_floating_point():
            raise InputError(f"depth must be float metres, got {depth.dtype}. read_depth converts files.")
        _check_depth_shape(depth.shape, reference.shape)
    if intrinsics is not None and intrinsics.shape not in ((3, 3), (1, 3, 3), (reference.shape[0], 3, 3)):
        raise InputError(
            f"intrinsics must have the shape ({reference.shape[0]}, 3, 3) or (3, 3), got {tuple(intrinsics.shape)}."
        )
    if rgb is not None and rgb.dtype != torch.uint8 and not rgb.is_floating_point():
        raise InputError(f"{COLOUR_REQUIREMENT}, got {rgb.dtype}.")
    return reference


def _check_depth_shape(depth_shape: torch.Size, colour_shape: torch.Size) -> None:
    """Depth shows the colour image's view, at its resolution or a lower one."""
    depth_count, _, depth_height, depth_width = depth_shape
    colour_count, _, height, width = colour_shape
    if depth_count != colour_count:
        raise InputError(f"rgb and depth must have the same B, got {tuple(colour_shape)} and {tuple(depth_shape)}.")
    if depth_height == height and depth_width == width:
        return
    is_smaller = 0 < depth_height < height and 0 < depth_width < width
    if not is_smaller or abs(depth_height * width - depth_width * height) > ASPECT_TOLERANCE * depth_width * height:
        raise InputError(
            "depth must have the H and W of rgb, or be smaller with the same aspect ratio, got rgb "
            f"{tuple(colour_shape)} and depth {tuple(depth_shape)}. Register depth to the colour camera, and crop "
            "and resize both alike."
        )


def split_modalities(x: Tensor) -> tuple[Tensor, Tensor]:
    """The `rgb` and `depth` of a (B, 4, H, W) tensor, which may have more batch dimensions."""
    if x.ndim < 4 or x.shape[-3] != 4:
        raise InputError(f"x must have the shape (B, 4, H, W), RGB in [0, 1] and then metres, got {tuple(x.shape)}.")
    return x[..., :3, :, :], x[..., 3:, :, :]


def sanitise_depth(depth: Tensor, size: tuple[int, int]) -> Tensor:
    """float32 metres at `size` (height, width), with 0 for NaN, infinite and negative values.

    Smaller depth is upsampled by nearest neighbour, as the dataset readers do it.
    """
    depth = depth.float().nan_to_num(0, 0, 0).clamp(min=0)
    return depth if depth.shape[2] == size[0] and depth.shape[3] == size[1] else resize_depth(depth, size)


class RangeChecker:
    """Checks one model's input values: always on the CPU, and once on other devices, where reading synchronises."""

    def __init__(self) -> None:
        self.checked_inputs: set[str] = set()

    def check_ranges(self, rgb: Tensor | None, depth: Tensor | None) -> None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # A graph cannot branch on values.
            return
        for name, image, check_range in (("rgb", rgb, _check_colour_range), ("depth", depth, _check_depth_range)):
            if image is None or not image.is_floating_point():
                continue
            needs_sync = prefers_static_shapes(image.device)
            if needs_sync and name in self.checked_inputs:
                continue
            if image.numel() and can_read_values(image):
                check_range(image.detach()[..., ::SAMPLE_STRIDE, ::SAMPLE_STRIDE])
                if needs_sync:
                    self.checked_inputs.add(name)


def _check_colour_range(sample: Tensor) -> None:
    minimum, maximum = sample.nan_to_num().aminmax()
    if maximum > MAX_COLOUR or minimum < MIN_COLOUR:
        raise InputError(
            f"{COLOUR_REQUIREMENT}, got values from {sample.min():.3g} to {sample.max():.3g}. "
            "The encoder normalises colour itself."
        )


def _check_depth_range(sample: Tensor) -> None:
    """Decides on the whole batch, because one training crop may show only a distant part of a scene."""
    values = sample.float().nan_to_num(0, 0, 0).flatten(1)
    maxima = values.amax(1, keepdim=True)
    if maxima.max() <= MAX_TYPICAL_DEPTH_METRES:
        return
    is_far = values > MAX_TYPICAL_DEPTH_METRES
    near_counts = ((values > 0) & ~is_far).sum(1)
    far_counts = (is_far & (values < SKY_DEPTH_RATIO * maxima)).sum(1)
    if not near_counts.any() or 2 * (far_counts > near_counts).sum() >= (maxima > 0).sum():
        raise InputError(
            f"depth must be in metres, but its median is {values[values > 0].median():.0f}. Divide millimetres "
            f"by 1000; if it is in metres, set values above {MAX_TYPICAL_DEPTH_METRES} to 0."
        )
