"""Self-attention among feature map cells that are close in 3D."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_COUNT = 4
HEAD_WIDTH = 32
MIN_RADIUS = 0.4
"""The first head's initial radius, in length units. It doubles with each head."""


class SpatialAttentionBlock(nn.Module):
    """A transformer block whose attention logits fall with the squared distance between two cells' points.

    Each head also returns the mean offset and the spread of the points that it attends to, which locate and size an
    object without having to be learned.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.widths = [HEAD_WIDTH - 4, HEAD_WIDTH - 4, HEAD_WIDTH - 6]
        self.qkv = nn.Linear(width, HEAD_COUNT * sum(self.widths))
        self.log_radii = nn.Parameter((MIN_RADIUS * 2.0 ** torch.arange(HEAD_COUNT)).log())
        self.projection = nn.Linear(HEAD_COUNT * HEAD_WIDTH, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, cells: Tensor, points: Tensor, key_logits: Tensor) -> Tensor:
        """`cells` is (B, N, width), and `points` (B, N, 3), centred. (B, N, 1) `key_logits` mask the padding."""
        query, key, value = (
            self.qkv(self.norm(cells)).unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2).split(self.widths, 3)
        )
        points = points[:, None].expand(-1, HEAD_COUNT, -1, -1)
        scaled_points = points * (-self.log_radii).exp()[:, None, None]
        squared_norms = scaled_points.square().sum(3, keepdim=True)
        # −|p − q|² is 2 p·q − |q|² plus a constant for each query, so the bias needs no N × N tensor.
        query = torch.cat([query * self.widths[0] ** -0.5, 2 * scaled_points, -torch.ones_like(squared_norms)], dim=3)
        key = torch.cat([key, scaled_points, squared_norms - key_logits[:, None]], dim=3)
        value = torch.cat([value, points, points.square()], dim=3)
        value, mean, mean_square = F.scaled_dot_product_attention(query, key, value, scale=1.0).split(
            [self.widths[2], 3, 3], dim=3
        )
        std = ((mean_square - mean.square()).relu() + 1e-3).sqrt()
        attended = torch.cat([value, 2 * (mean - points), 2 * std], dim=3)
        cells = cells + self.projection(attended.transpose(1, 2).flatten(2))
        return cells + self.mlp(cells)
