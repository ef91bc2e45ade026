"""What a pretraining run's before and after scores show, in words."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from rgbd_ssl.encoders.dropout import INPUTS

PROBE_METRIC = "probe mIoU, {}"
RETRIEVAL_METRIC = "depth-to-colour retrieval, %"
MAX_PROBE_LOSS = 1.0
"""In mIoU points: about the difference between two seeds. A larger loss is reported however few frames show it."""
PROBE_MARGIN_SCALE = 12.0
"""A gain counts if it exceeds this many points over the square root of the frame count, and `MAX_PROBE_LOSS`."""
MIN_RETRIEVAL_FRAMES = 16
RETRIEVAL_STANDARD_ERRORS = 2

type Scores = Mapping[str, float]
type Context = Mapping[str, Mapping[str, float]]
"""By metric: "frames", the sample count, and where it is defined "chance", the score of guessing."""


class Verdict(NamedTuple):
    outcome: Literal["better", "worse", "inconclusive"]
    text: str


def decide_verdict(before: Scores, after: Scores, context: Context, is_held_out: bool) -> Verdict:
    """Only labelled frames can show that an encoder is better; `is_held_out` is false for training frames."""
    if all(PROBE_METRIC.format(inputs) in before.keys() & after.keys() for inputs in INPUTS):
        return _compare_probes(before, after, int(context[PROBE_METRIC.format("both")]["frames"]))
    remedy = "To measure accuracy, pass labelled frames as --eval.path or --eval.split."
    frame_count = int(context[RETRIEVAL_METRIC]["frames"])
    if not is_held_out:
        return Verdict("inconclusive", f"No frame was held out, so the scores are of training frames. {remedy}")
    if frame_count < MIN_RETRIEVAL_FRAMES:
        text = f"{frame_count} unlabelled frames are too few to show a change; {MIN_RETRIEVAL_FRAMES} are needed."
        return Verdict("inconclusive", f"{text} {remedy}")
    initial = before[RETRIEVAL_METRIC] / 100
    final = after[RETRIEVAL_METRIC] / 100
    pooled = (initial + final) / 2
    margin = RETRIEVAL_STANDARD_ERRORS * math.sqrt(2 * pooled * (1 - pooled) / frame_count)
    change = f"retrieval went from {initial:.0%} to {final:.0%} on {frame_count} frames"
    if initial - final > margin:
        return Verdict("worse", f"Depth features match colour features less than before: {change}. {remedy}")
    if final - initial > margin:
        text = f"Depth features match colour features better ({change}), which does not show higher accuracy."
        return Verdict("inconclusive", f"{text} {remedy}")
    return Verdict("inconclusive", f"No change beyond sampling noise: {change}. {remedy}")


def _compare_probes(before: Scores, after: Scores, frame_count: int) -> Verdict:
    changes = {inputs: after[PROBE_METRIC.format(inputs)] - before[PROBE_METRIC.format(inputs)] for inputs in INPUTS}
    margin = max(MAX_PROBE_LOSS, PROBE_MARGIN_SCALE / math.sqrt(frame_count))
    summary = ", ".join(f"{change:+.1f} on {inputs}" for inputs, change in changes.items())
    summary = f"The linear probe's mIoU on {frame_count} frames changed by {summary}."
    if degraded := [inputs for inputs, change in changes.items() if change < -MAX_PROBE_LOSS]:
        advice = "Prefer the starting weights there, or pretrain again with more frames or a lower optimiser.lr."
        return Verdict("worse", f"{summary} The encoder lost accuracy on {', '.join(degraded)}. {advice}")
    if improved := [inputs for inputs, change in changes.items() if change > margin]:
        caveat = "A gain is usually smaller after fine-tuning."
        return Verdict("better", f"{summary} The frozen features improved on {', '.join(improved)}. {caveat}")
    return Verdict("inconclusive", f"{summary} On so few frames, a gain below {margin:.1f} may be sampling noise.")
