import json

import pytest
import torch
from helpers import run_recipe

from rgbd_ssl.evaluation.metrics import ConfusionMatrix
from rgbd_ssl.pretraining.verdict import PROBE_METRIC, RETRIEVAL_METRIC, decide_verdict


@pytest.mark.parametrize(
    ("changes", "frame_count", "outcome", "phrase"),
    [
        ((-3, 10, -3), 12, "worse", "lost accuracy on colour, both"),
        ((3, 13, 4), 157, "better", "improved on"),
        ((0.5, 13, -0.5), 157, "better", "improved on depth."),
        ((3, 3, 3), 4, "inconclusive", "below 6.0"),
        ((0.9, 0, -0.9), 1000, "inconclusive", "below 1.0"),
    ],
)
def test_probe_decides_the_verdict(changes, frame_count, outcome, phrase):
    names = [PROBE_METRIC.format(inputs) for inputs in ("colour", "depth", "both")]
    after = {name: 40 + change for name, change in zip(names, changes, strict=True)}
    verdict = decide_verdict(dict.fromkeys(names, 40), after, dict.fromkeys(names, {"frames": frame_count}), True)
    assert verdict.outcome == outcome and phrase in verdict.text


@pytest.mark.parametrize(
    ("before", "after", "frame_count", "is_held_out", "outcome", "phrase"),
    [
        (25, 100, 4, True, "inconclusive", "too few"),
        (25, 100, 32, False, "inconclusive", "training frames"),
        (25, 100, 32, True, "inconclusive", "does not show higher accuracy"),
        (75, 81, 32, True, "inconclusive", "sampling noise"),
        (90, 30, 32, True, "worse", "less than before"),
    ],
)
def test_retrieval_never_shows_an_improvement(before, after, frame_count, is_held_out, outcome, phrase):
    context = {RETRIEVAL_METRIC: {"frames": frame_count}}
    verdict = decide_verdict({RETRIEVAL_METRIC: before}, {RETRIEVAL_METRIC: after}, context, is_held_out)
    assert verdict.outcome == outcome and phrase in verdict.text


def test_chance_level_equals_the_score_of_shuffled_labels():
    labels = torch.tensor([0.6, 0.3, 0, 0.1]).multinomial(200_000, replacement=True)
    matrix = ConfusionMatrix(4, -1)
    matrix.add_predictions(labels[torch.randperm(len(labels))], labels)
    assert matrix.compute_chance_iou() == pytest.approx(matrix.compute_mean_iou(), abs=0.2)


def test_run_reports_sample_counts_chance_and_verdict(dataset, export, tmp_path, capsys):
    run = run_recipe("distill", dataset, export, tmp_path / "run", eval__split="val", train__steps=1)
    results = json.loads((run / "results.json").read_text())
    assert results["context"].keys() == results["after"].keys()
    assert results["context"][RETRIEVAL_METRIC] == {"frames": 4, "chance": 25}
    assert results["context"][PROBE_METRIC.format("both")]["frames"] == 4
    line = f"Verdict: {results['verdict']['outcome']}. "
    printed = capsys.readouterr().out
    assert line + results["verdict"]["text"] in printed and "chance" in printed
    assert "Verdict" in (run / "encoder/README.md").read_text()
