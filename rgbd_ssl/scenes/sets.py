"""Sets of object scenes that each differ from "midway" in one factor."""

from typing import NamedTuple

from rgbd_ssl.data.frame import DatasetInfo, Frame, FrameDataset
from rgbd_ssl.errors import require, suggest_choice
from rgbd_ssl.geometry.cameras import create_centred_intrinsics
from rgbd_ssl.scenes.dataset import GeneratedDataset
from rgbd_ssl.scenes.objects import FIELD_OF_VIEW_DEG, OBJECT_CLASSES, Factors, render_objects

BASE_SET = "midway"
"""Also the set with a white background and frontal light."""
DISTANCES = {"close": (50, 55), "far": (95, 100), "medium": (65, 85), "whole": (50, 100)}
LIGHT_COLOURS = {"warm": (1.0, 0.75, 0.5), "cold": (0.55, 0.75, 1.0), "green": (0.6, 1.0, 0.6)}
TRAINING_SETS = (BASE_SET, *DISTANCES, "coloured", "textured")
DEFAULT_SIZE = (128, 128)
DEFAULT_COUNTS = (200, 50)


class SceneSet(NamedTuple):
    sweep: str
    level: float | str
    factors: Factors

    @property
    def name(self) -> str:
        return str(self.level) if self.level in TRAINING_SETS else f"{self.sweep.replace(' ', '_')}_{self.level}"


SCENE_SETS = {
    scene_set.name: scene_set
    for scene_set in (
        SceneSet("distance", BASE_SET, Factors()),
        *(SceneSet("distance", name, Factors(distance=limits)) for name, limits in DISTANCES.items()),
        *(SceneSet("background", name, Factors(background=name)) for name in ("coloured", "textured")),
        *(SceneSet("light angle", angle, Factors(light_angle=angle)) for angle in range(-110, 111, 22) if angle),
        *(SceneSet("light intensity", gain, Factors(light=(gain,) * 3)) for gain in (0.1, 0.25, 0.5, 1.5)),
        *(SceneSet("light colour", name, Factors(light=colour)) for name, colour in LIGHT_COLOURS.items()),
        *(SceneSet("object scale", scale, Factors(scale=scale)) for scale in (0.5, 0.75, 1.25)),
        *(SceneSet("rotation", angle, Factors(rotation=angle)) for angle in (30, 60, 90)),
        *(SceneSet("viewpoint", angle, Factors(viewpoint=angle)) for angle in (10, 20, 30)),
        *(SceneSet("occluders", count, Factors(occluders=count)) for count in (2, 4, 8)),
    )
}


class ObjectDataset(GeneratedDataset):
    """`count` frames of the scene set `name`."""

    def __init__(self, name: str, count: int, size: tuple[int, int], seed: int) -> None:
        require(name in SCENE_SETS, f"There is no scene set {name!r}.{suggest_choice(name, SCENE_SETS)}")
        self.variant = name
        self.count = count
        self.size = size
        self.seed = seed
        source = f"generated {name} scenes ({count} at {size[1]}×{size[0]}, seed {seed})"
        self.info = DatasetInfo(source, "generated", class_names=list(OBJECT_CLASSES))

    def read_frame(self, index: int) -> Frame:
        rgb, depth, labels = render_objects(SCENE_SETS[str(self.variant)].factors, self.seed, index, self.size)
        intrinsics = create_centred_intrinsics(*self.size, FIELD_OF_VIEW_DEG)
        return Frame(self.get_frame_id(index), rgb, depth, self.get_recording(index), intrinsics, labels)


def generate_scene_set(
    name: str, size: tuple[int, int] = DEFAULT_SIZE, counts: tuple[int, int] = DEFAULT_COUNTS, seed: int = 0
) -> tuple[FrameDataset, FrameDataset]:
    """A set's training and validation frames. Different seeds give disjoint frames."""
    return ObjectDataset(name, counts[0], size, 2 * seed), ObjectDataset(name, counts[1], size, 2 * seed + 1)
