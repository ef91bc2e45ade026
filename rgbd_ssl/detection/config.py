"""The detector's architecture settings and its stored config."""

from dataclasses import dataclass, field, fields
from typing import Literal, get_args

from rgbd_ssl.errors import require
from rgbd_ssl.modules.downstream import DownstreamConfig

MAX_SIDE = 4096
MAX_COUNT = 65536
MIN_QUERIES = 24
MAX_QUERIES = 256
CUBE_OPTIONS = ("distance", "top_down", "anchor", "candidates", "proposals", "rois")

Head = Literal["points", "cube"]


@dataclass(frozen=True)
class DetectorSettings:
    """The detector's architecture."""

    side: int = 0
    """The short side in pixels that images are resized to. 0 derives it from the device and the sizes of the boxes."""
    distance: Literal["measured", "virtual"] = "measured"
    """For the cube head: measured predicts a correction to the depth map in each box; virtual is the
    paper's virtual depth regression."""
    width: int = 96
    """Channels of the feature pyramid, or of the point head's cells."""
    hidden: int = 512
    """Hidden width of the layers that process each region."""
    top_down: bool = True
    """Use the top-down pathway of an FPN. Without it, a ViT gets ViTDet's simple feature pyramid."""
    layers: list[int] | None = None
    """The four blocks or stages that feed the head, from 0. By default the last four; [] spaces them evenly."""
    window: int = 0
    """Window attention size in patches, for a ViT's blocks outside layers. 0 keeps all attention global."""
    anchor: int = 16
    """Size of the finest level's anchor boxes in pixels; it doubles with each level."""
    candidates: tuple[int, int] = (600, 300)
    """Proposals kept per level before non-maximum suppression (NMS), in training and in inference."""
    proposals: int = 150
    """Proposals kept per image after NMS."""
    rois: int = 128
    """Regions of interest (RoIs) sampled per image in training."""
    head: Head | None = None
    """points votes for boxes in 3D and refines them from their points; cube is Cube R-CNN. By default points, unless
    there is no dense depth to train on, or distance, top_down, anchor, candidates, proposals or rois is changed."""
    queries: int = 0
    """The boxes that the point head refines in each image. 0 derives it from the number of boxes per training frame."""

    def __post_init__(self) -> None:
        require(
            self.side == 0 or 32 <= self.side <= MAX_SIDE,
            f"detector.side must be 0 or between 32 and {MAX_SIDE}, got {self.side}.",
        )
        for name in ("width", "hidden", "anchor", "proposals", "rois"):
            value = getattr(self, name)
            require(0 < value <= MAX_COUNT, f"detector.{name} must be between 1 and {MAX_COUNT}, got {value}.")
        require(
            all(0 < count <= MAX_COUNT for count in self.candidates),
            f"detector.candidates must each be between 1 and {MAX_COUNT}, got {list(self.candidates)}.",
        )
        require(len(self.layers or ()) in (0, 4), f"detector.layers must name four layers or none, got {self.layers}.")
        require(0 <= self.window <= 256, f"detector.window must be between 0 and 256, got {self.window}.")
        require(
            self.distance in ("measured", "virtual"),
            f"detector.distance must be measured or virtual, got {self.distance!r}.",
        )
        require(self.head in (None, *get_args(Head)), f"detector.head must be points or cube, got {self.head!r}.")
        require(
            self.queries == 0 or 4 <= self.queries <= MAX_QUERIES,
            f"detector.queries must be 0 or between 4 and {MAX_QUERIES}, got {self.queries}.",
        )
        for name in self.list_cube_options():
            require(self.head != "points", f"detector.{name} is {getattr(self, name)}, which needs detector.head cube.")
        require(
            not self.queries or (self.head != "cube" and not self.list_cube_options()),
            f"detector.queries is {self.queries}, which needs detector.head points.",
        )

    def list_cube_options(self) -> list[str]:
        """The settings that only Cube R-CNN has, and that differ from their defaults."""
        values = {name: getattr(self, name) for name in CUBE_OPTIONS} | {"candidates": tuple(self.candidates)}
        return [name for name, value in values.items() if value != getattr(DetectorSettings, name)]


@dataclass
class _ArchitectureConfig:
    """A mutable `DetectorSettings`. As a base class, it puts these fields first in `DetectorConfig`'s signature."""

    side: int = DetectorSettings.side
    distance: Literal["measured", "virtual"] = DetectorSettings.distance
    width: int = DetectorSettings.width
    hidden: int = DetectorSettings.hidden
    top_down: bool = DetectorSettings.top_down
    layers: list[int] | None = DetectorSettings.layers
    window: int = DetectorSettings.window
    anchor: int = DetectorSettings.anchor
    candidates: tuple[int, int] = DetectorSettings.candidates
    proposals: int = DetectorSettings.proposals
    rois: int = DetectorSettings.rois


@dataclass
class DetectorConfig(DownstreamConfig, _ArchitectureConfig):
    """What a detector's `config.json` stores: the resolved `DetectorSettings`, and the classes."""

    category_ids: list[int] = field(default_factory=list)
    """Each class's id in the training annotations."""
    head: Head | None = None
    queries: int = 0

    def __post_init__(self) -> None:
        settings = DetectorSettings(
            **{setting.name: getattr(self, setting.name) for setting in fields(DetectorSettings)}
        )
        self.head = self.head or ("cube" if settings.list_cube_options() else "points")
        if self.head == "points":
            self.queries = self.queries or MIN_QUERIES

    def get_input_size(self, size: tuple[int, int], scale_factor: float = 1.0) -> tuple[int, int]:
        """`size` (height, width) resized to a short side of `scale_factor * side`, and at most MAX_SIDE."""
        scale = min(scale_factor * self.side / min(size), MAX_SIDE / max(size))
        return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
