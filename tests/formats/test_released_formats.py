"""The exports and interrupted runs of every release load and compute as they did in that release.

A failure after renaming an attribute or a dataclass field calls for a migration in `rgbd_ssl.formats`, never for new
fixtures. After a release, add its commit with `generate_fixtures.py`.
"""

import math
from dataclasses import replace

import fixture_files as files
import pytest
import torch
from packaging.version import Version
from torch.optim.optimizer import register_optimizer_step_pre_hook

import rgbd_ssl
from rgbd_ssl.augment.background import sample_surface_gains
from rgbd_ssl.segmentation import two_stage

RELEASES = {
    "ce7fc02": "0.1.0",
    "9fa0188": "0.2.0",
    "d464b9e": "0.3.0",
    "aeceb95": "0.4.0",
    "53be344": "0.5.0",
    "aa24b22": "0.6.0",
    "5c26587": "0.7.0",
}
FIXTURES = [
    fixture | {"name": path.stem}
    for path in sorted(files.FIXTURE_DIRECTORY.glob("*.json"))
    for fixture in files.read_fixtures(path)
]
OUTPUT_TOLERANCE = {"rel": 1e-4, "abs": 1e-4}
METRIC_TOLERANCE = {"rel": 1e-4, "abs": 1e-9}
RESUMED_STEPS = list(range(files.SAVED_STEP + 1, files.FINAL_STEP + 1))

COMPARABLE_STEP_COUNTS = {
    # 0.3.0 changed the background augmentation, so the batches differ.
    ("run_segmentation", "9fa0188"): 0,
    # This run disables that augmentation. Its first update differs: it also trains 0.3.0's `placement.weight`.
    ("run_segmentation_unsplit", "9fa0188"): 1,
}
"""How many resumed steps reproduce the release's losses, where not all do. The state must be restored regardless."""
CHANGED_DEFAULTS = {
    # 0.3.0 and 0.4.0 each changed the segmentation recipe.
    ("run_segmentation", "9fa0188"),
    ("run_segmentation", "d464b9e"),
    ("run_segmentation_unsplit", "9fa0188"),
    ("run_segmentation_unsplit", "d464b9e"),
    # Without a validation split, fine-tuning now holds frames out by default.
    ("run_segmentation_unsplit", "aeceb95"),
    # The defaults of detector.layers and dropout changed after 0.4.0.
    ("run_cube_rcnn", "9fa0188"),
    ("run_cube_rcnn", "aeceb95"),
    # 0.6.0 trains detectors on frames without boxes, and gives segmenters a depth gate and a probed classifier.
    ("run_cube_rcnn", "53be344"),
    ("run_segmentation", "aeceb95"),
    ("run_segmentation", "53be344"),
    ("run_segmentation_unsplit", "53be344"),
    # 0.7.0 adds corruptions to the segmentation recipe.
    ("run_segmentation", "aa24b22"),
    ("run_segmentation_unsplit", "aa24b22"),
}
"""The runs that resume only with --config, by fixture name and first commit."""


def get_key(fixture):
    return fixture["name"], fixture["commits"][0]


def parametrize_fixtures(predicate):
    selected = list(filter(predicate, FIXTURES))
    assert selected, f"No fixture in {files.FIXTURE_DIRECTORY} matches."
    return pytest.mark.parametrize(
        "fixture", selected, ids=["-".join([fixture["name"], *fixture["commits"]]) for fixture in selected]
    )


@pytest.fixture(autouse=True)
def _restore_thread_count():
    """The recorded runs set train.threads to 1, which applies to the whole process."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def _use_the_released_segmentation_recipe(fixture, monkeypatch):
    """With the release's loss and background corruption restored, the recorded losses must be reproduced."""

    def repaint_without_normalising(frame, distance, generator):
        rgb = (frame.rgb * sample_surface_gains(frame, generator)).clamp(max=255).byte()
        return replace(frame, rgb=rgb.where(frame.depth > distance, frame.rgb))

    def sample_shifted_logits(logits, size):
        resized = torch.nn.functional.interpolate(logits, [length // 2 for length in size], mode="bilinear")
        return resized.permute(0, 2, 3, 1).flatten(0, 2)

    version = Version(RELEASES[fixture["commits"][0]])
    if version < Version("0.8"):
        monkeypatch.setattr("rgbd_ssl.augment.corruptions.repaint_behind", repaint_without_normalising)
    if version < Version("0.7"):
        monkeypatch.setattr("rgbd_ssl.segmentation.task.sample_logits", sample_shifted_logits)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return files.write_datasets(tmp_path_factory.mktemp("datasets"))


@pytest.fixture
def run_paths(fixture, datasets, tmp_path, _use_the_released_segmentation_recipe):
    """Rebuilds the run and its starting encoder, and returns the directories by placeholder."""
    paths = {"<RUN>": tmp_path / "run", "<DATASETS>": datasets, "<ENCODER>": tmp_path / "encoder"}
    if fixture["encoder"]:
        files.write_export(files.find_fixture(fixture["encoder"], fixture["commits"][0]), paths["<ENCODER>"])
    files.write_run(fixture, paths)
    return paths


def assert_outputs_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert actual[name] == pytest.approx(values, **OUTPUT_TOLERANCE), name


def assert_run_resumes(fixture, arguments, run_directory):
    """Checks the restored parameters and moments exactly, then the logged metrics. Stops before the export."""
    restored = {}

    def copy_state(optimiser, *_):
        if not restored:
            for parameter, state in optimiser.state.items():
                moments = {name: tensor.numpy().tobytes() for name, tensor in state.items()}
                restored[parameter.detach().numpy().tobytes()] = moments

    with register_optimizer_step_pre_hook(copy_state), files.interrupt_after(len(RESUMED_STEPS)):
        files.run_script(fixture["script"], arguments)

    # An optimiser has no names, but each parameter's values are unique to its stored name.
    stored = files.create_tensors(fixture["header"])
    for key, tensor in stored.items():
        if key.startswith("optimiser/"):
            _, name, moment = key.split("/")
            is_restored = restored.get(stored[f"model/{name}"].tobytes(), {}).get(moment) == tensor.tobytes()
            assert is_restored, f"model/{name} or its {moment} was not restored."

    metrics = files.read_metrics(run_directory)
    assert metrics["step"] == RESUMED_STEPS
    assert all(map(math.isfinite, metrics["loss"]))
    assert not any(metrics["skipped_steps"])
    assert metrics["lr"] == pytest.approx(fixture["outputs"]["lr"], rel=1e-6)
    step_count = COMPARABLE_STEP_COUNTS.get(get_key(fixture), len(RESUMED_STEPS))
    for name, values in fixture["outputs"].items():
        assert metrics[name][:step_count] == pytest.approx(values[:step_count], **METRIC_TOLERANCE), name


def test_every_release_has_fixtures_of_each_kind():
    for commit, version in RELEASES.items():
        expected = {"encoder", "run"} | (set() if version == "0.1.0" else {"segmenter", "detector"})
        assert {fixture["kind"] for fixture in FIXTURES if commit in fixture["commits"]} == expected


@parametrize_fixtures(lambda fixture: fixture["kind"] != "run")
def test_export_loads_with_equal_outputs(fixture, tmp_path):
    model = files.load_model(fixture["kind"], files.write_export(fixture, tmp_path))
    assert_outputs_equal(files.compute_outputs(fixture["kind"], model), fixture["outputs"])


@parametrize_fixtures(lambda fixture: "stages" in fixture)
def test_two_stage_combines_released_segmenters(fixture, tmp_path):
    commit = fixture["commits"][0]
    directories = [files.write_export(files.find_fixture(name, commit), tmp_path / name) for name in fixture["stages"]]
    combined = two_stage(*map(rgbd_ssl.load_segmenter, directories))
    reloaded = rgbd_ssl.load_segmenter(combined.save_pretrained(tmp_path / "combined"))
    assert_outputs_equal(files.compute_outputs("segmenter", reloaded), fixture["combined_outputs"])


@parametrize_fixtures(lambda fixture: fixture["kind"] == "run")
def test_run_resumes_with_its_config(fixture, run_paths):
    assert_run_resumes(fixture, ["--config", str(run_paths["<RUN>"] / "config.yaml")], run_paths["<RUN>"])


@parametrize_fixtures(lambda fixture: fixture["kind"] == "run" and get_key(fixture) not in CHANGED_DEFAULTS)
def test_run_resumes_with_its_original_arguments(fixture, run_paths):
    assert_run_resumes(fixture, files.replace_strings(fixture["arguments"], run_paths), run_paths["<RUN>"])
