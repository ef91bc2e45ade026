"""Scoring prediction files, and formatting the scores."""

from collections.abc import Sequence
from pathlib import Path

from rgbd_ssl.console import format_table
from rgbd_ssl.data import open_dataset
from rgbd_ssl.detection.scoring import Scores, evaluate
from rgbd_ssl.errors import require
from rgbd_ssl.files import contains_words, write_json
from rgbd_ssl.outputs import DETECTION_SCORE_KEYS, check_json_output

FORMAT_VERSION = 1
SUMMARY_METRICS = ("AP2D", "AP3D", "AP3D@15", "AP3D@25", "AP3D@50")
RANGE_METRICS = ("AP3D_near", "AP3D_medium", "AP3D_far")


def score_files(truth: Sequence[str], split: str | None, predictions: Path, output: Path | None) -> str:
    """Return the formatted scores, and write them to `output` as JSON. Omni3D files are read without their images."""
    if output:
        check_json_output(output, "detection scores", FORMAT_VERSION, DETECTION_SCORE_KEYS)
    if not split and all(Path(path).is_file() and contains_words(Path(path), '"annotations"') for path in truth):
        scores = evaluate(truth, predictions)
    else:
        require(
            len(truth) == 1,
            f"truth must be one dataset, or several Omni3D JSON files without --split, got {list(truth)}.",
        )
        scores = evaluate(open_dataset(truth[0], split).get_annotations(), predictions)
    if output:
        write_json(output, {"format_version": FORMAT_VERSION} | scores)
    return format_scores(scores)


def format_scores(scores: Scores) -> str:
    rows = dict(scores["per_dataset"])
    if len(rows) > 1:
        rows["pooled"] = scores
    overall = {name: {metric: row[metric] for metric in SUMMARY_METRICS + RANGE_METRICS} for name, row in rows.items()}
    return "\n\n".join(map(format_table, (scores["per_category"], overall)))
