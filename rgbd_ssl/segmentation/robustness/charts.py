"""The chart of mIoU against a sweep's level."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from rgbd_ssl.segmentation.robustness.samples import CLEAN
from rgbd_ssl.segmentation.robustness.summary import ConditionSummary, ModelSummary

LINE_STYLES = {"both": "-", "colour": "--", "depth": ":"}
BAR_GROUP_WIDTH = 0.8


def get_model_colour(model_index: int) -> str:
    """A hex colour from tab20: its ten saturated colours first, then its ten pale ones."""
    return to_hex(colormaps["tab20"](2 * model_index % 20 + model_index // 10 % 2))


def draw_sweep_chart(conditions: Sequence[ConditionSummary], models: Sequence[ModelSummary]) -> bytes:
    """An SVG of mean mIoU and its range over repeats: curves for numeric levels, bars for categorical ones."""
    neutral_level = conditions[0]["neutral"]
    names_by_level = {condition["level"]: condition["name"] for condition in conditions}
    is_numeric = not isinstance(conditions[0]["level"], str)
    if neutral_level != "" and is_numeric != isinstance(neutral_level, str):
        names_by_level = {neutral_level: CLEAN} | names_by_level
    levels = sorted(names_by_level) if is_numeric else list(names_by_level)
    figure = Figure((4.2, 2.6))
    axes = figure.add_axes((0.13, 0.11, 0.84, 0.85))
    for index, model in enumerate(models):
        runs = [model["scores"].get(names_by_level[level], {"runs": [np.nan]})["runs"] for level in levels]
        mean, low, high = (np.array(list(map(reduction, runs))) for reduction in (np.mean, min, max))
        colour = get_model_colour(index)
        if is_numeric:
            axes.plot(levels, mean, LINE_STYLES[model["inputs"]], color=colour, marker=".")
            axes.fill_between(levels, low, high, color=colour, alpha=0.15, linewidth=0)
        else:
            centres = np.arange(len(levels)) + BAR_GROUP_WIDTH * ((index + 0.5) / len(models) - 0.5)
            error_bars = np.abs([mean - low, high - mean])
            axes.bar(centres, mean, BAR_GROUP_WIDTH / len(models), color=colour, yerr=error_bars, error_kw={"lw": 0.7})
    if not is_numeric:
        axes.set_xticks(range(len(levels)), levels, fontsize=8)
    axes.set(ylabel="mIoU", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
