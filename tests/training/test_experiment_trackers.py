"""Weights & Biases in offline mode and MLflow on a local directory, compared with metrics.jsonl."""

import json
import struct
import sys

import pytest
from helpers import read_metrics, run_recipe

from rgbd_ssl.errors import TrainingFailed
from rgbd_ssl.training import Task

WANDB_HEADER_SIZE = 7
WANDB_BLOCK_SIZE = 32768


@pytest.fixture(autouse=True)
def offline_environment(tmp_path, monkeypatch):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    variables |= {f"WANDB_X_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")}
    variables |= {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    variables |= {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in (variables | {"MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, value)


def run_with_interruption(dataset, export, run, tracker, monkeypatch):
    """Steps 1 to 3 with a checkpoint after step 2, then steps 3 and 4 with a changed resumable setting."""

    def fail_at_third_step(task, metrics, progress):
        if progress.step == 3:
            raise TrainingFailed("interrupted")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="interrupted"):
        patch.setattr(Task, "review", fail_at_third_step)
        run_recipe("distill", dataset, export, run, train__tracker=tracker, train__save_every=2, eval__every=2)
    run_recipe("distill", dataset, export, run, train__tracker=tracker)
    return {entry["step"]: entry["loss"] for entry in read_metrics(run)}


def iter_wandb_records(path):
    """A .wandb file is a LevelDB log of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    offset = WANDB_HEADER_SIZE
    payload = b""
    while offset < len(content):
        if (remaining_size := -offset % WANDB_BLOCK_SIZE) < WANDB_HEADER_SIZE:
            offset += remaining_size
        _, length, fragment_type = struct.unpack_from("<IHB", content, offset)
        offset += WANDB_HEADER_SIZE + length
        payload += content[offset - length : offset]
        if fragment_type in (1, 4):  # A whole record, or its last fragment.
            yield Record.FromString(payload)
            payload = b""


def decode_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_resumes_under_one_run_id(dataset, export, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    run = tmp_path / "run"
    try:
        expected_losses = run_with_interruption(dataset, export, run, "wandb", monkeypatch)
    finally:
        wandb.teardown()
    records = [record for path in sorted(run.glob("wandb/offline-*/*.wandb")) for record in iter_wandb_records(path)]
    run_id = json.loads((run / "tracker.json").read_text())["run_ids"]["wandb"]
    runs = {(record.run.run_id, record.run.project) for record in records if record.HasField("run")}
    assert runs == {(run_id, "rgbd-ssl")}
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    assert decode_items(item for record in records for item in record.config.update)["train.steps"] == 4
    history = [decode_items(record.history.item) for record in records if record.HasField("history")]
    assert {row["_step"]: row["loss"] for row in history} == expected_losses
    expected_drift = json.loads((run / "results.json").read_text())["after"]["colour drift"]
    assert history[-1]["results/after/colour drift"] == expected_drift


@pytest.mark.filterwarnings("ignore:codecs.open:DeprecationWarning")
def test_mlflow_resumes_into_the_same_run(dataset, export, tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    run = tmp_path / "run"
    expected_losses = run_with_interruption(dataset, export, run, "mlflow", monkeypatch)
    client = mlflow.MlflowClient()
    (tracked_run,) = client.search_runs([client.get_experiment_by_name("rgbd-ssl").experiment_id])
    assert (tracked_run.info.status, tracked_run.info.run_name) == ("FINISHED", "run")
    assert tracked_run.data.params["train.steps"] == "4"
    history = client.get_metric_history(tracked_run.info.run_id, "loss")
    assert {metric.step: metric.value for metric in history} == expected_losses
    assert tracked_run.data.metrics["eval/effective_rank_both"] == read_metrics(run)[1]["eval/effective rank, both"]
    expected_drift = json.loads((run / "results.json").read_text())["after"]["colour drift"]
    assert tracked_run.data.metrics["results/after/colour_drift"] == expected_drift

    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "other").as_uri())
    with pytest.raises(SystemExit, match=r"mlflow did not start.*Delete .*tracker\.json"):
        run_recipe("distill", dataset, export, run, train__tracker="mlflow")


def test_tracker_library_is_needed_only_when_selected(dataset, export, tmp_path, monkeypatch):
    for name in ("wandb", "mlflow"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(SystemExit, match=r"pip install \"\.\[wandb\]\""):
        run_recipe("distill", dataset, export, tmp_path / "run", train__tracker="wandb")
    assert not (tmp_path / "run").exists()
    assert not (run_recipe("distill", dataset, export, tmp_path / "run", train__steps=1) / "tracker.json").exists()
