"""The study's two tables, from a robustness summary."""

from collections.abc import Collection, Mapping
from typing import Any

from rgbd_ssl.scenes.sets import BASE_SET
from rgbd_ssl.segmentation.robustness.samples import CLEAN
from rgbd_ssl.segmentation.robustness.summary import ModelSummary, describe_worst_regret

SWEEPS_BY_FINDING = {
    "light": ("light angle", "light intensity", "light colour"),
    "distance": ("distance",),
    "background": ("background",),
}
THESIS_MODELS = ("cmx", "tokenfusion", "dformer")
MIN_REGRET = 2.0
"""In mIoU points."""
Table = dict[str, dict[str, Any]]


def _get_condition_names(summary: dict[str, Any], sweeps: Collection[str]) -> list[str]:
    return [condition["name"] for condition in summary["conditions"] if condition["sweep"] in sweeps]


def _select_base_set_models(summary: dict[str, Any]) -> list[ModelSummary]:
    return [model for model in summary["models"] if model["trained_on"] == BASE_SET]


def tabulate_overview(summary: dict[str, Any], costs: Mapping[str, Mapping[str, float]]) -> Table:
    """The clean and worst scores of the models trained on the base set, with the columns `costs[model_name]`."""
    rows = {}
    for model in _select_base_set_models(summary):
        scores = model["scores"]
        row = {"clean mIoU": scores[CLEAN]["mIoU"], "spread": scores[CLEAN]["spread"]}
        for finding, sweeps in SWEEPS_BY_FINDING.items():
            row[f"worst {finding}"] = min(scores[name]["mIoU"] for name in _get_condition_names(summary, sweeps))
        rows[model["name"]] = row | describe_worst_regret(model) | dict(costs[model["name"]])
    return rows


def tabulate_findings(summary: dict[str, Any]) -> Table:
    """Whether RGB-D models score below single-modality ones under each distribution shift, as in the thesis.

    A model is affected if its worst regret exceeds max(0, clean regret) by more than MIN_REGRET and by more than two
    standard deviations. A finding is reproduced if most of THESIS_MODELS are affected.
    """
    rows = {}
    for finding, sweeps in SWEEPS_BY_FINDING.items():
        row: dict[str, Any] = {}
        is_affected = []
        for model in _select_base_set_models(summary):
            regret = model["regret"]
            if not regret:
                continue
            worst_condition = max(_get_condition_names(summary, sweeps), key=regret.__getitem__)
            row[model["name"]] = regret[worst_condition]
            if model["name"] in THESIS_MODELS:
                margin = max(MIN_REGRET, 2 * (model["scores"][worst_condition]["spread"] or 0))
                is_affected.append(regret[worst_condition] - max(0, regret[CLEAN]) > margin)
        affected_count = sum(is_affected)
        answer = "yes" if 2 * affected_count > len(is_affected) else "no"
        outcome = f"{answer}, {affected_count} of {len(is_affected)} models" if is_affected else None
        rows[f"regret, {finding}"] = {"reproduced": outcome} | row
    return rows
