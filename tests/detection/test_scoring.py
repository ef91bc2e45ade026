import copy
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rgbd_ssl
from rgbd_ssl import cli
from rgbd_ssl.data.annotations import EVALUATION_IGNORE_RULES
from rgbd_ssl.data.decoders.omni3d import encode_omni3d, read_omni3d
from rgbd_ssl.detection.matching import (
    FALSE_POSITIVE,
    IGNORED,
    TRUE_POSITIVE,
    Pairs,
    compute_average_precision,
    match_detections,
)
from rgbd_ssl.scenes import SceneFrames

OMNI3D_EVAL = Path(__file__).parent / "omni3d_eval"
evaluate = rgbd_ssl.detection.evaluate


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def create_perfect_predictions(truth):
    predictions = []
    for annotation in truth["annotations"]:
        left, top, right, bottom = annotation["bbox2D_trunc"]
        predictions.append(
            {
                "image_id": annotation["image_id"],
                "category_id": annotation["category_id"],
                "score": 0.9,
                "bbox3D": annotation["bbox3D_cam"],
                "bbox": [left, top, right - left, bottom - top],
            }
        )
    return predictions


@pytest.fixture(scope="module")
def truth():
    return encode_omni3d(SceneFrames(6, tilted=0.5).get_annotations(), [{}] * 6)


@pytest.mark.parametrize(("key", "proximity"), [("results", None), ("results_with_proximity_off", False)])
def test_scores_match_official_evaluator(key, proximity):
    expected = json.loads((OMNI3D_EVAL / "expected.json").read_text())
    actual = evaluate(OMNI3D_EVAL / "gt.json", OMNI3D_EVAL / "predictions.json", proximity)
    per_category = expected[key].pop("per_category")
    assert {name: actual[name] for name in expected[key]} == pytest.approx(expected[key], abs=1e-6)
    assert actual["per_category"] == {name: pytest.approx(scores, abs=1e-6) for name, scores in per_category.items()}
    ignored = read_omni3d([OMNI3D_EVAL / "gt.json"])[0].find_ignored(EVALUATION_IGNORE_RULES)
    assert (len(ignored), ignored.sum()) == (171, 30)


def test_matches_are_pooled_over_files(tmp_path):
    content = json.loads((OMNI3D_EVAL / "gt.json").read_text())
    paths = []
    for parity in (0, 1):
        subset = content | {"info": {"name": f"SUNRGBD_{parity}"}}
        subset["images"] = [image for image in content["images"] if image["id"] % 2 == parity]
        subset["annotations"] = [entry for entry in content["annotations"] if entry["image_id"] % 2 == parity]
        paths.append(write_json(tmp_path / f"{parity}.json", subset))
    predictions = json.loads((OMNI3D_EVAL / "predictions.json").read_text())
    pooled = evaluate(paths, predictions)
    assert pooled["AP3D"] == pytest.approx(evaluate(OMNI3D_EVAL / "gt.json", predictions)["AP3D"])
    single_file = evaluate(paths[1], [entry for entry in predictions if entry["image_id"] % 2])
    assert pooled["per_dataset"]["SUNRGBD_1"] == single_file["per_dataset"]["SUNRGBD_1"]


def test_scores_of_perfect_empty_and_degenerate_predictions(truth, tmp_path, capsys):
    path = write_json(tmp_path / "gt.json", truth)
    scores = evaluate(path, create_perfect_predictions(truth))
    assert (scores["AP2D"], scores["AP3D"], scores["AP3D_far"]) == (100, 100, None)
    assert (evaluate(path, [])["AP3D"], evaluate(path, write_json(tmp_path / "none.json", []))["AP2D"]) == (0, 0)
    assert (
        evaluate(path, [entry | {"bbox3D": [[0, 0, 1]] * 8} for entry in create_perfect_predictions(truth)])["AP3D"]
        == 0
    )
    cli.main(
        [
            "score",
            str(path),
            str(write_json(tmp_path / "all.json", create_perfect_predictions(truth))),
            f"--output={tmp_path}/s.json",
        ]
    )
    assert "AP3D@25" in capsys.readouterr().out and json.loads((tmp_path / "s.json").read_text())["AP3D"] == 100


@pytest.mark.parametrize(
    ("change", "message"),
    [({"image_id": 99}, "99"), ({"bbox": [1, 2]}, "wrong value"), ({"score": float("nan")}, "not a number")],
)
def test_evaluate_rejects_invalid_predictions(truth, tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        evaluate(
            write_json(tmp_path / "gt.json", truth),
            write_json(tmp_path / "p.json", [create_perfect_predictions(truth)[0] | change]),
        )


def test_evaluate_rejects_invalid_ground_truth(truth, tmp_path):
    invalid = copy.deepcopy(truth)
    del invalid["annotations"][0]["R_cam"]
    with pytest.raises(ValueError, match="gt.json lacks 'R_cam'"):
        evaluate(write_json(tmp_path / "gt.json", invalid), [])
    with pytest.raises(ValueError, match="ids repeat"):
        evaluate([write_json(tmp_path / "gt.json", truth)] * 2, [])


@given(seed=st.integers(0, 2**32 - 1))
def test_vectorised_matching_equals_sequential_reference(seed):
    generator = np.random.default_rng(seed)
    ious = generator.integers(0, 5, (3, 6, 4)) / 4  # (image, detection, ground-truth box)
    thresholds = np.array([0.25, 0.6])
    truth_ignored = generator.random((3, 4, 2)) < 0.3
    ignore_unmatched = generator.random((3, 6, 2)) < 0.3
    expected = np.where(ignore_unmatched, IGNORED, FALSE_POSITIVE)[..., None].repeat(2, 3)
    for image, range_index, threshold_index in np.ndindex(3, 2, 2):
        unmatched = set(range(4))
        for rank in range(6):
            candidates = [
                (not truth_ignored[image, box, range_index], ious[image, rank, box], box)
                for box in unmatched
                if ious[image, rank, box] >= thresholds[threshold_index]
            ]
            if candidates:
                is_counted, _, matched_box = max(candidates)
                unmatched.remove(matched_box)
                expected[image, rank, range_index, threshold_index] = TRUE_POSITIVE if is_counted else IGNORED
    image, rank, box = np.indices(ious.shape).reshape(3, -1)
    pairs = Pairs(image * 6 + rank, image * 4 + box, ious.flatten())
    ranks = np.tile(np.arange(6), 3)
    actual = match_detections(pairs, ranks, thresholds, truth_ignored.reshape(-1, 2), ignore_unmatched.reshape(-1, 2))
    assert np.array_equal(actual, expected.reshape(-1, 2, 2))


def test_average_precision_matches_closed_form():
    outcomes = np.array([TRUE_POSITIVE, IGNORED, FALSE_POSITIVE, TRUE_POSITIVE], np.int8).reshape(4, 1, 1)
    assert compute_average_precision(outcomes, np.array([4]))[0, 0] == pytest.approx(100 * (26 + 25 * 2 / 3) / 101)


@pytest.mark.parametrize(
    ("name", "official", "unofficial", "expected"),
    [
        ("KITTI_test", "van", "tram", 100),
        ("KITTI Test", "cyclist", "person", 100),
        ("nuScenes_val", "bus", "construction vehicle", 100),
        ("ARKitScenes_test", "stove", "fireplace", 100),
        ("KITTI-360_test", "van", "tram", 50),
    ],
)
def test_mean_ap_uses_only_official_categories(truth, tmp_path, name, official, unofficial, expected):
    content = truth | {"info": {"name": name}}
    content["categories"] = [{"id": 0, "name": official}, {"id": 1, "name": unofficial}]
    content["annotations"] = [entry | {"category_id": entry["id"] % 2} for entry in truth["annotations"]]
    predictions = [entry for entry in create_perfect_predictions(content) if entry["category_id"] == 0]
    assert evaluate(write_json(tmp_path / "truth.json", content), predictions)["AP3D"] == pytest.approx(expected)
