"""The robustness evaluation: reads the frames, runs the sweep, and writes the results and the report."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from rgbd_ssl.data import Frame, FrameDataset, open_dataset
from rgbd_ssl.data.classes import IGNORED, Classes, LabelSettings, collect_label_statistics, resolve_classes
from rgbd_ssl.data.identity import exclude_trained_frames, merge_digests
from rgbd_ssl.data.readers.registry import Selection, open_for_scoring
from rgbd_ssl.encoders.provenance import check_depth_provenance
from rgbd_ssl.errors import require, suggest_choice
from rgbd_ssl.files import PathLike, write_json, write_text
from rgbd_ssl.outputs import check_json_output, check_output_file, lock_directory
from rgbd_ssl.scenes.export import RECORD_FILE
from rgbd_ssl.scenes.sets import BASE_SET, generate_scene_set
from rgbd_ssl.segmentation.robustness.candidates import Candidate
from rgbd_ssl.segmentation.robustness.clutter import create_clutter_conditions
from rgbd_ssl.segmentation.robustness.conditions import (
    create_frame_conditions,
    create_scene_conditions,
    select_extremes,
)
from rgbd_ssl.segmentation.robustness.examples import Example, find_worst_examples
from rgbd_ssl.segmentation.robustness.report import is_report, render_report
from rgbd_ssl.segmentation.robustness.samples import CLEAN, Condition, Sample, read_samples
from rgbd_ssl.segmentation.robustness.summary import describe_condition, get_title, summarise_models
from rgbd_ssl.segmentation.robustness.sweep import Sweep
from rgbd_ssl.segmentation.segmenter import Segmenter

FORMAT_VERSION = 1
RESULTS_FILE = "robustness.json"
REPORT_FILE = "report.html"
CACHE_DIRECTORY = "parts"
SceneSets = Callable[[str], FrameDataset]
"""Opens a scene set by name."""
Summary = dict[str, Any]
"""The content of robustness.json."""


@dataclass(frozen=True)
class SweepSettings:
    frames: int = 1000
    """The maximum number of frames to score, evenly spaced over the dataset. They are kept in memory."""
    sweeps: Sequence[str] = ()
    """The names of the sweeps to run. By default all."""
    extremes: bool = False
    """Run only each sweep's outermost levels."""
    side: int = 0
    """The short side in pixels at which corruptions apply. 0 is the segmenters' input size, or the frames' size."""
    ignore: int | str | None = None
    """The ignored label value, as labels.ignore in training. Only functions need it."""
    bf16: bool = False
    """Run the models under bfloat16 autocast."""
    include_trained: bool = False
    """Also score frames that one of the segmenters was trained on."""


def open_test_frames(
    path: str | list[str] | None, split: str | None, depth_unit: str | None, **selection: Unpack[Selection]
) -> tuple[FrameDataset, SceneSets | None]:
    """The clean frames, and the scene sets if `path` is None or the output of `rgbd-ssl scenes --sets`."""
    if path is None:
        require(not split, f"--data.split {split} needs --data.path.")
        require(not depth_unit, f"--data.depth_unit {depth_unit} needs --data.path.")
        require(not any(selection.values()), "Options that select or calibrate frames need --data.path.")
    elif isinstance(path, list) or not Path(path, BASE_SET, RECORD_FILE).is_file():
        return open_for_scoring(path, split, depth_unit, **selection), None

    def open_scene_set(name: str) -> FrameDataset:
        if path is None:
            return generate_scene_set(name)[1]
        return open_dataset(Path(str(path), name), split or "val", depth_unit, **selection)

    return open_scene_set(BASE_SET), open_scene_set


def measure_robustness(
    candidates: Sequence[Candidate],
    frames: FrameDataset,
    directory: PathLike,
    settings: SweepSettings | None = None,
    scene_sets: SceneSets | None = None,
    tabulate: Callable[[Summary], dict[str, Any]] = lambda _: {},
) -> Summary:
    """Run or resume the sweep, and write its JSON and its report into `directory`.

    `tabulate` maps the summary to further tables by title, which are added to both files.
    """
    settings = settings or SweepSettings()
    directory = Path(directory).expanduser()
    require(candidates, "candidates must hold at least one model, got none.")
    require(settings.frames > 0, f"frames must be above 0, got {settings.frames}.")
    require(settings.side >= 0, f"side must be 0 or more, got {settings.side}.")
    check_json_output(directory / RESULTS_FILE, "robustness results", FORMAT_VERSION, ("conditions", "models"))
    check_output_file(directory / REPORT_FILE, is_report, "a robustness report")
    segmenters = [candidate.model for candidate in candidates if isinstance(candidate.model, Segmenter)]
    for segmenter in segmenters:
        if segmenter.config.inputs != "colour":
            check_depth_provenance(segmenter.config, frames.info, "--data.depth_unit")

    frame_indices = _select_indices(segmenters, frames, settings)
    classes = _resolve_common_classes(candidates, frames, settings)
    get_input_size = partial(_get_input_size, candidates, settings.side)
    conditions = [*create_frame_conditions(), *create_clutter_conditions(len(classes.names))]
    if scene_sets:
        conditions += create_scene_conditions(
            lambda name, indices: read_samples(scene_sets(name), indices, classes, get_input_size)
        )
    conditions = _select_conditions(conditions, settings)
    samples = [
        sample
        for sample in read_samples(frames, frame_indices, classes, get_input_size)
        if (sample.targets[0].labels != IGNORED).any()
    ]
    require(samples, f"{frames.info.source} has no labelled pixel. Put labels in labels/ beside rgb/.")
    scene_digests = {
        condition.scene_set: _hash_scene_set(scene_sets(condition.scene_set), samples, settings.side)
        for condition in conditions
        if scene_sets and condition.scene_set
    }

    with lock_directory(directory):
        (directory / CACHE_DIRECTORY).mkdir(exist_ok=True)
        sweep = Sweep(samples, classes, scene_digests, directory / CACHE_DIRECTORY, settings.bf16)
        start_time = time.perf_counter()
        results = sweep.score_candidates(candidates, conditions)
        summary: Summary = {
            "format_version": FORMAT_VERSION,
            "dataset": frames.info.source.rpartition("/")[2],
            "frames": len(samples),
            "include_trained": settings.include_trained,
            "classes": classes.names,
            "seconds": {"sweep": time.perf_counter() - start_time, "forward": sweep.forward_seconds},
            "conditions": list(map(describe_condition, conditions)),
            "models": summarise_models(candidates, results),
        }
        summary["tables"] = tabulate(summary)
        examples: dict[str, list[Example]] = {}
        for candidate, candidate_results in zip(candidates, results, strict=True):
            title = get_title(vars(candidate))
            if title not in examples:
                examples[title] = list(find_worst_examples(sweep, candidate, candidate_results, conditions))
        report = render_report(summary, examples)
        # A kill between the two writes must not leave the previous report beside the new results.
        (directory / REPORT_FILE).unlink(missing_ok=True)
        write_json(directory / RESULTS_FILE, summary)
        write_text(directory / REPORT_FILE, report)
    return summary


def _select_indices(segmenters: Sequence[Segmenter], frames: FrameDataset, settings: SweepSettings) -> list[int]:
    """Evenly spaced indices into `frames`, which also address the same frames of every scene set."""
    indices = list(range(len(frames)))
    if not settings.include_trained:
        trained_frames = merge_digests(*(segmenter.trained_frames for segmenter in segmenters))
        held_out = exclude_trained_frames(frames, trained_frames, "--include-trained")
        held_out_ids = set(map(held_out.get_frame_id, range(len(held_out))))
        indices = [index for index in indices if frames.get_frame_id(index) in held_out_ids]
    positions = np.linspace(0, len(indices) - 1, min(settings.frames, len(indices))).round().astype(int)
    return [indices[position] for position in positions]


def _hash_scene_set(frames: FrameDataset, samples: Sequence[Sample], short_side: int) -> str:
    fingerprints = [frames.get_fingerprint(sample.frame_index) for sample in samples]
    return hashlib.sha256(repr((fingerprints, short_side)).encode()).hexdigest()


def _resolve_common_classes(candidates: Sequence[Candidate], frames: FrameDataset, settings: SweepSettings) -> Classes:
    """The segmenters' classes, which must agree, or the dataset's if every candidate is a function."""
    named_classes = [
        (candidate.name, candidate.model.classes) for candidate in candidates if isinstance(candidate.model, Segmenter)
    ]
    if not named_classes:
        return resolve_classes(frames.info, [collect_label_statistics(frames)], LabelSettings(settings.ignore))
    first_name, classes = named_classes[0]
    for name, other_classes in named_classes:
        require(
            other_classes == classes,
            f"{name} and {first_name} were trained on different classes. Evaluate them in separate runs.",
        )
    require(
        settings.ignore is None or LabelSettings(settings.ignore).parse_ignored_value() == classes.ignored,
        f"--labels.ignore is {settings.ignore}, but {first_name} ignores {classes.describe_ignored()}. Omit it.",
    )
    classes.check_names(frames.info)
    return classes


def _get_input_size(candidates: Sequence[Candidate], short_side: int, frame: Frame) -> tuple[int, int]:
    """If all candidates take one size, `frame` is resized to it directly, so only once, as in `evaluate`."""
    if short_side:
        return frame.downscale_frame(short_side).size
    sizes = {
        candidate.model.get_input_size(frame.size) if isinstance(candidate.model, Segmenter) else frame.size
        for candidate in candidates
    }
    return sizes.pop() if len(sizes) == 1 else min(frame.size, max(sizes))


def _select_conditions(conditions: Sequence[Condition], settings: SweepSettings) -> list[Condition]:
    sweep_names = list(dict.fromkeys(condition.sweep for condition in conditions))
    for name in settings.sweeps:
        hint = suggest_choice(name, sweep_names) or f" Choose from {sweep_names}."
        require(name in sweep_names, f"sweeps holds the unknown name {name!r}.{hint}")
    selected_names = (CLEAN, *(settings.sweeps or sweep_names))
    selected_conditions = [condition for condition in conditions if condition.sweep in selected_names]
    return select_extremes(selected_conditions) if settings.extremes else selected_conditions
