"""The exact IoU of oriented 3D boxes.

In the frame where one box is the cube [−1, 1]³, the intersection volume is the flux of the field
(0, 0, clamp(z, −1, 1)), restricted to the column |x|, |y| ≤ 1, through the other box's six faces. That is continuous
in the corners: a face on the cube's top only reaches the clamp, and a face on its side carries no flux. So coplanar
and nearly parallel faces need no tolerance.
"""

from typing import Any

import torch
from torch import Tensor

from rgbd_ssl.devices.selection import get_chunk_size
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.geometry.corners import Cuboids, fit_cuboids

EPSILON = 1e-100
CPU_CHUNK_SIZE = 768
"""Pairs per chunk, so that the intermediate tensors fit in the CPU's cache."""
GPU_CHUNK_SIZE = 131_072


def iou3d(first: Any, second: Any) -> Tensor:
    """(N, M) float64 IoU of boxes given by corners, (N, 8, 3) and (M, 8, 3), on their device.

    The corners may be in any order. A box without volume has IoU 0; points that form no box raise a `ValueError`.
    """
    a = _parse_corners(first, "first")
    b = _parse_corners(second, "second")
    ious = a.centres.new_zeros(len(a.centres), len(b.centres))
    # Only pairs whose axis-aligned bounding boxes overlap are evaluated.
    half_extents_a = a.axes.abs().sum(1)
    half_extents_b = b.axes.abs().sum(1)
    chunk_size = max(1, GPU_CHUNK_SIZE * 8 // max(1, len(half_extents_b)))
    for start in range(0, len(half_extents_a), chunk_size):
        chunk = slice(start, start + chunk_size)
        distances = (a.centres[chunk, None] - b.centres).abs()
        may_overlap = (distances < half_extents_a[chunk, None] + half_extents_b).all(2)
        rows, columns = may_overlap.nonzero(as_tuple=True)
        ious[start + rows, columns] = compute_paired_iou(a, b, start + rows, columns)
    return ious


def _parse_corners(corners: Any, name: str) -> Cuboids:
    corners = torch.as_tensor(corners, dtype=torch.float64).detach()
    require(corners.shape[1:] == (8, 3), f"{name} must be (N, 8, 3) corners, got shape {tuple(corners.shape)}.")
    cuboids = fit_cuboids(corners)
    if not cuboids.is_box.all():
        index = int((~cuboids.is_box).nonzero()[0, 0])
        raise InputError(f"The corners {name}[{index}] do not form a box, got {corners[index].tolist()}.")
    return cuboids


def compute_paired_iou(a: Cuboids, b: Cuboids, rows: Tensor, columns: Tensor) -> Tensor:
    """(P,): the IoU of a[rows[i]] with b[columns[i]]."""
    chunks = zip(rows.split(GPU_CHUNK_SIZE), columns.split(GPU_CHUNK_SIZE), strict=True)
    return torch.cat([_compute_chunk_iou(a, b, *chunk) for chunk in chunks])


def _compute_chunk_iou(a: Cuboids, b: Cuboids, rows: Tensor, columns: Tensor) -> Tensor:
    dual_axes = a.dual_axes[rows]
    volumes_a = a.volumes[rows]
    volumes_b = b.volumes[columns]
    # b in the frame where a is the cube [−1, 1]³.
    centres = (dual_axes * (b.centres[columns] - a.centres[rows])[:, None]).sum(2)
    axes = b.axes[columns] @ dual_axes.mT
    may_overlap = (centres.abs() - axes.abs().sum(1) < 1).all(1) & (volumes_a > 0) & (volumes_b > 0)
    chunk_size = get_chunk_size(rows.device, CPU_CHUNK_SIZE, GPU_CHUNK_SIZE)
    chunks = zip(centres[may_overlap].split(chunk_size), axes[may_overlap].split(chunk_size), strict=True)
    volumes_in_cube = [
        _compute_volume_in_cube(chunk_centres.T.contiguous(), chunk_axes.permute(2, 1, 0).contiguous())
        for chunk_centres, chunk_axes in chunks
    ]
    intersection = torch.zeros_like(volumes_a)
    intersection[may_overlap] = torch.cat(volumes_in_cube)
    intersection = torch.minimum(intersection * volumes_a / 8, torch.minimum(volumes_a, volumes_b))
    return intersection / (volumes_a + volumes_b - intersection).clamp(min=EPSILON)


def _compute_volume_in_cube(centres: Tensor, axes: Tensor) -> Tensor:
    """(P,), from `centres` (xyz, P) and `axes` (xyz, axis, P). Per-face tensors end in (sign, axis, P)."""
    face_signs = axes.new_tensor([1, -1])[:, None, None]
    # A face is origin + u·edge_u + v·edge_v for u and v in [0, 1].
    edge_u = 2 * axes.roll(-1, 1)[:, None]
    edge_v = 2 * axes.roll(-2, 1)[:, None]
    origin = centres[:, None, None] + face_signs * axes[:, None] - (edge_u + edge_v) / 2
    offsets, slopes = _compute_v_limits(origin[:2], edge_u[:2], edge_v[:2])
    u_start, u_stop = _compute_u_intervals(offsets, slopes)
    # The region is the area under its upper limits minus that under its lower limits: a trapezium under each line.
    z_base_start = torch.addcmul(origin[2], u_start, edge_u[2])
    z_base_stop = torch.addcmul(origin[2], u_stop, edge_u[2])
    v_start = torch.addcmul(offsets, slopes, u_start).clamp_(0, 1)
    v_stop = torch.addcmul(offsets, slopes, u_stop).clamp_(0, 1)
    z_top_start = torch.addcmul(z_base_start, v_start, edge_v[2])
    z_top_stop = torch.addcmul(z_base_stop, v_stop, edge_v[2])
    # The diagonal splits each trapezium into two triangles.
    low = torch.minimum(z_base_start, z_top_stop)
    high = torch.maximum(z_base_start, z_top_stop)
    start_flux = v_start * _compute_clamped_mean(low, high, z_top_start)
    stop_flux = v_stop * _compute_clamped_mean(low, high, z_base_stop)
    lower, upper = ((start_flux + stop_flux) * (u_stop - u_start)).sum(1)
    jacobian = edge_u[0] * edge_v[1] - edge_u[1] * edge_v[0]
    return ((upper - lower) / 2 * face_signs * jacobian).sum((0, 1)).abs()


def _compute_v_limits(origin: Tensor, edge_u: Tensor, edge_v: Tensor) -> tuple[Tensor, Tensor]:
    """Lines v = offset + slope·u, as (lower or upper, 3, ...): from |x| ≤ 1, from |y| ≤ 1, and the face's edge."""
    inverse = 1 / torch.where(edge_v.abs() < EPSILON, EPSILON, edge_v)
    centre = -origin * inverse
    half_width = inverse.abs()
    zeros = torch.zeros_like(origin[:1])
    offsets = torch.stack([torch.cat([centre - half_width, zeros]), torch.cat([centre + half_width, zeros + 1])])
    return offsets, torch.cat([-edge_u * inverse, zeros[:, :1]])


def _compute_u_intervals(offsets: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """The interval of u over which each line bounds the region.

    Two lines use the same rounded crossing point, so their intervals neither overlap nor leave a gap.
    """
    # Each line is compared with the next. Of two parallel lines, the one with the lower index counts as steeper.
    slope_differences = slopes - slopes.roll(-1, 0)
    tie_breaks = slopes.new_tensor([EPSILON, EPSILON, -EPSILON]).view(3, 1, 1, 1)
    slope_differences = torch.where(slope_differences == 0, tie_breaks, slope_differences)
    is_steeper = (slope_differences > 0).to(slopes.dtype)
    next_offsets = offsets.roll(-1, 1)
    # The highest lower limit and the lowest upper limit are active. These masks say on which side of the crossing.
    active_after = torch.stack([is_steeper, 1 - is_steeper])
    active_before = active_after.flip(0)
    crossings = ((next_offsets - offsets) / slope_differences).clamp_(0, 1)
    entries = crossings * active_after
    exits = crossings * active_before
    start = torch.maximum(entries, exits.roll(1, 1))
    stop = torch.minimum(exits + active_after, (entries + active_before).roll(1, 1))
    # The region ends where a lower limit crosses an upper limit.
    end_crossings = ((next_offsets.flip(0) - offsets) / slope_differences).clamp_(0, 1)
    region_start = (end_crossings * active_before).amax((0, 1))
    region_stop = torch.maximum(end_crossings, active_before).amin((0, 1))
    start = torch.maximum(start, region_start)
    return start, torch.maximum(torch.minimum(stop, region_stop), start)


def _compute_clamped_mean(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
    """The mean of clamp(z, −1, 1) over a triangle on which z is linear, from z at its vertices; first ≤ second."""
    low = torch.minimum(first, third)
    middle = third.clamp(first, second)
    high = torch.maximum(second, third)
    span = 3 * (high - low)
    mean = (low + middle + high) / 3
    lower_denominator = (span * (middle - low)).add_(EPSILON)
    upper_denominator = (span * (high - middle)).add_(EPSILON)

    def compute_mean_excess(level: float) -> Tensor:
        """The mean of max(z − level, 0), from the vertex that is alone on its side of `level`."""
        from_high = (high - level).clamp_(min=0).pow_(3).div_(upper_denominator)
        from_low = (level - low).clamp_(min=0).pow_(3).div_(lower_denominator).add_(mean).sub_(level)
        return torch.where(middle > level, from_low, from_high)

    return compute_mean_excess(-1) - compute_mean_excess(1) - 1
