"""The samples of a robustness sweep, and the conditions that corrupt them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from rgbd_ssl.data.classes import Classes
from rgbd_ssl.data.frame import Frame, FrameDataset
from rgbd_ssl.data.parallel import check_unreadable_count, read_in_parallel, skip_unreadable
from rgbd_ssl.scenes.sets import BASE_SET, SCENE_SETS

CLEAN = "clean"


class Target(NamedTuple):
    labels: Tensor
    """(H, W) class indices at the label map's resolution."""
    class_index: int | None = None
    """Score only this class, one-vs-rest. `labels` then holds the class count for every other class."""


class Sample(NamedTuple):
    frame_index: int
    """The index in the dataset. It also seeds the sample's corruptions."""
    frame: Frame
    """At the models' input size, without labels."""
    targets: Sequence[Target]

    @property
    def size(self) -> tuple[int, int]:
        return self.frame.size


class Condition(NamedTuple):
    """One level of a sweep: a corruption of the samples, or another scene set."""

    sweep: str
    level: float | str
    modality: str
    """The modality that it changes: colour, depth or both."""
    is_augmented: bool
    """Whether the default recipe trains with an augmentation of this kind."""
    apply: Callable[[Sequence[Sample]], Iterable[Sample]]
    neutral_level: float | str = CLEAN
    """The level at which the sweep is the identity; "" if its scores are not comparable with the clean ones."""
    removes_modality: bool = False
    """Whether `modality` is missing entirely."""
    scene_set: str = ""
    """The scene set whose frames replace the clean ones."""

    @property
    def name(self) -> str:
        level = self.level if isinstance(self.level, str) else f"{self.level:.3g}"
        return CLEAN if self.sweep == CLEAN else f"{self.sweep}: {level}"

    def is_applicable(self, inputs: str, trained_on: str) -> bool:
        """A model trained on a scene set other than the base set is scored on that set's sweep only."""
        if trained_on in SCENE_SETS and trained_on != BASE_SET:
            return self.sweep in (CLEAN, SCENE_SETS[trained_on].sweep)
        return not (self.removes_modality and inputs == self.modality)


def read_samples(
    frames: FrameDataset,
    frame_indices: Sequence[int],
    classes: Classes,
    get_input_size: Callable[[Frame], tuple[int, int]],
) -> Iterator[Sample]:
    """Read and resize `frames[frame_indices]` in threads, skipping unreadable frames."""

    def read_sample(index: int) -> Sample:
        frame = frames.read_frame(frame_indices[index])
        resized_frame = replace(frame, labels=None, boxes=None).resize_frame(get_input_size(frame))
        return Sample(frame_indices[index], resized_frame, [Target(classes.encode_labels(frame))])

    read_count = 0
    for sample in skip_unreadable(read_in_parallel(read_sample, len(frame_indices)), frames.info.source):
        read_count += 1
        yield sample
    check_unreadable_count(read_count, len(frame_indices), frames.info.source)
