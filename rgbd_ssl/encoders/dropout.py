"""Modality dropout: which of colour and depth each sample keeps."""

import math
from dataclasses import asdict, dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from rgbd_ssl.errors import require

Inputs = Literal["colour", "depth", "both"]
INPUTS: tuple[str, ...] = get_args(Inputs)
PROBABILITY_SUM_TOLERANCE = 0.011
"""Accepts 0.33 for each of the three."""


@dataclass(frozen=True)
class DropoutMix:
    """Modality dropout probabilities, which sum to 1."""

    colour_only: float = 0.25
    """Modality dropout: the probability that a sample keeps only colour."""
    depth_only: float = 0.25
    """Modality dropout: the probability that a sample keeps only depth."""
    both: float = 0.5
    """Modality dropout: the probability that a sample keeps colour and depth."""

    def __post_init__(self) -> None:
        probabilities = asdict(self)
        require(
            math.isclose(sum(probabilities.values()), 1, abs_tol=PROBABILITY_SUM_TOLERANCE),
            "dropout.colour_only, dropout.depth_only and dropout.both must add up to 1, "
            f"got {tuple(probabilities.values())}.",
        )
        for name, probability in probabilities.items():
            require(probability >= 0, f"dropout.{name} must be at least 0, got {probability}.")

    def get_inputs(self) -> Inputs:
        """The modalities that a model is trained on with this mix."""
        if self.both or (self.colour_only and self.depth_only):
            return "both"
        return "colour" if self.colour_only else "depth"

    def sample_keep_mask(self, random_values: Tensor) -> Tensor:
        """(N, 2) bool from (N,) values uniform in [0, 1): whether colour and depth are kept. At least one is."""
        random_values = random_values * (self.colour_only + self.depth_only + self.both)
        colour_only = random_values < self.colour_only
        depth_only = ~colour_only & (random_values < self.colour_only + self.depth_only)
        return torch.stack([~depth_only, ~colour_only], dim=1)


def select_modalities(inputs: str, rgb: Tensor | None, depth: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """`rgb` and `depth`, with None for a modality that `inputs` (one of `INPUTS`) excludes."""
    return None if inputs == "depth" else rgb, None if inputs == "colour" else depth
