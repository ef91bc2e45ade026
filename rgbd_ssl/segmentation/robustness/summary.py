"""Means over repeats, and fusion regret."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rgbd_ssl.segmentation.robustness.candidates import Candidate
from rgbd_ssl.segmentation.robustness.samples import CLEAN, Condition
from rgbd_ssl.segmentation.robustness.sweep import Result

ConditionSummary = dict[str, Any]
"""An entry of "conditions" in robustness.json."""
ModelSummary = dict[str, Any]
"""An entry of "models" in robustness.json. Its "spread" keys are standard deviations over repeats."""


def describe_condition(condition: Condition) -> ConditionSummary:
    return {
        "name": condition.name,
        "sweep": condition.sweep,
        "level": condition.level,
        "neutral": condition.neutral_level,
        "touches": condition.modality,
        "imitated": condition.is_augmented,
    }


def summarise_models(candidates: Sequence[Candidate], results: Sequence[dict[str, Result]]) -> list[ModelSummary]:
    """One summary per name and training set. RGB-D models that have baselines also get their fusion regret."""
    repeats = defaultdict(list)
    for candidate, candidate_results in zip(candidates, results, strict=True):
        repeats[candidate.name, candidate.trained_on].append((candidate, candidate_results))
    models = []
    lineages = []
    for (name, trained_on), runs in repeats.items():
        candidate, first_results = runs[0]
        scores = {
            condition_name: _average_repeats([run_results[condition_name] for _, run_results in runs])
            for condition_name, result in first_results.items()
            if result["mIoU"] is not None
        }
        models.append(
            {"name": name, "trained_on": trained_on, "inputs": candidate.inputs, "repeats": len(runs), "scores": scores}
        )
        lineages.append(candidate.lineage)
    for model, lineage in zip(models, lineages, strict=True):
        baselines = _select_baselines(model, lineage, models, lineages) if model["inputs"] == "both" else []
        model |= _compute_regret(model, baselines)
    return models


def _average_repeats(results: list[Result]) -> dict[str, Any]:
    mean_ious = [result["mIoU"] for result in results]
    class_means = []
    for class_ious in zip(*(result["per_class"] for result in results), strict=True):
        defined_ious = [iou for iou in class_ious if iou is not None]
        class_means.append(statistics.mean(defined_ious) if defined_ious else None)
    return {
        "mIoU": statistics.mean(mean_ious),
        "spread": statistics.stdev(mean_ious) if len(mean_ious) > 1 else None,
        "runs": mean_ious,
        "per_class": class_means,
    }


def _select_baselines(
    model: ModelSummary, lineage: tuple[str, str], models: Sequence[ModelSummary], lineages: Sequence[tuple[str, str]]
) -> list[ModelSummary]:
    """Per modality, the models with `model`'s initial weights and architecture, else its initial weights, else all."""
    baselines = []
    for modality in ("colour", "depth"):
        by_similarity = defaultdict(list)
        for other, other_lineage in zip(models, lineages, strict=True):
            if other["inputs"] == modality and other["trained_on"] == model["trained_on"]:
                by_similarity[other_lineage[0] == lineage[0], other_lineage == lineage].append(other)
        if by_similarity:
            baselines += by_similarity[max(by_similarity)]
    return baselines


def _compute_regret(model: ModelSummary, baselines: list[ModelSummary]) -> dict[str, Any]:
    """Per condition, the best baseline's mIoU minus `model`'s."""
    regret = {}
    for name, score in model["scores"].items():
        baseline_scores = [baseline["scores"][name]["mIoU"] for baseline in baselines if name in baseline["scores"]]
        if baseline_scores:
            regret[name] = max(baseline_scores) - score["mIoU"]
    return {
        "baselines": [baseline["name"] for baseline in baselines],
        "regret": regret,
        "worst_condition": max(regret, key=regret.__getitem__, default=None),
    }


def get_title(model: ModelSummary) -> str:
    return f"{model['name']} trained on {model['trained_on']}" if model["trained_on"] else model["name"]


def compute_retained_percentage(model: ModelSummary, condition_name: str) -> float | None:
    """The mIoU under a condition, as a percentage of the clean mIoU."""
    scores = model["scores"]
    if condition_name not in scores or not scores[CLEAN]["mIoU"]:
        return None
    return 100 * scores[condition_name]["mIoU"] / scores[CLEAN]["mIoU"]


def describe_worst_regret(model: ModelSummary) -> dict[str, Any]:
    """The table columns for the worst regret and its condition."""
    condition_name = model["worst_condition"]
    return {
        "worst regret": model["regret"].get(condition_name),
        "under": condition_name.replace(":", "") if condition_name else None,
    }


def tabulate_summary(models: Sequence[ModelSummary]) -> dict[str, dict[str, Any]]:
    return {
        get_title(model): {
            **describe_worst_regret(model),
            "clean mIoU": model["scores"][CLEAN]["mIoU"],
            "spread": model["scores"][CLEAN]["spread"],
            "% without depth": compute_retained_percentage(model, "missing: depth"),
            "% without colour": compute_retained_percentage(model, "missing: colour"),
            "% at range 0.1": compute_retained_percentage(model, "depth range: 0.1"),
        }
        for model in models
    }
