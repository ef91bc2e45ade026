"""PCA visualisation of feature maps."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from rgbd_ssl.data import Frame
from rgbd_ssl.files import write_atomically
from rgbd_ssl.visualisation.images import render_depth

Maps = Mapping[str, Sequence[Tensor]]
"""Each frame's final (C, h, w) feature map, by the encoder's inputs: colour, depth or both."""


def project_to_colours(maps: Maps) -> dict[str, list[Tensor]]:
    """(h, w, 3) images in [0, 1]. All use the top three principal components of `maps["colour"]`."""
    tokens = torch.cat([feature_map.flatten(1).T for feature_map in maps["colour"]]).nan_to_num()
    mean = tokens.mean(0)
    components = torch.linalg.eigh((tokens - mean).T @ (tokens - mean)).eigenvectors[:, -3:]
    std = ((tokens - mean) @ components).square().mean(0).sqrt().clamp(min=1e-6)

    def project_map(feature_map: Tensor) -> Tensor:
        return (1.5 * (feature_map.permute(1, 2, 0) - mean) @ components / std).sigmoid()

    return {inputs: list(map(project_map, feature_maps)) for inputs, feature_maps in maps.items()}


def draw_feature_maps(path: Path, frames: Sequence[Frame], before: Maps, after: Maps) -> None:
    """Write one row per frame: its colour and depth, then its feature maps `before` and `after` training."""
    columns = {
        "colour": [frame.rgb.permute(1, 2, 0) for frame in frames],
        "depth": [render_depth(frame.depth).permute(1, 2, 0) for frame in frames],
    }
    for stage, maps in (("before", before), ("after", after)):
        columns |= {f"{stage}: {inputs}": images for inputs, images in project_to_colours(maps).items()}
    row_height = 1.6 * min(2, frames[0].size[0] / frames[0].size[1])
    figure = Figure((1.6 * len(columns), row_height * len(frames) + 0.3), layout="constrained")
    grid = figure.subplots(len(frames), len(columns), squeeze=False)
    for column_axes, (title, images) in zip(grid.T, columns.items(), strict=True):
        column_axes[0].set_title(title, fontsize=10)
        for axes, image in zip(column_axes, images, strict=True):
            axes.imshow(image.numpy())
            axes.set_axis_off()
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=100)
