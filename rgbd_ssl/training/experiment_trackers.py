"""Weights & Biases and MLflow through Accelerate's trackers (`train.tracker`)."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate.tracking import GeneralTracker, MLflowTracker, WandBTracker

from rgbd_ssl.config.fields import list_settings
from rgbd_ssl.console import logger
from rgbd_ssl.errors import InputError, get_first_line, import_extra, require
from rgbd_ssl.files import read_json, write_json
from rgbd_ssl.formats.versions import check_format_version
from rgbd_ssl.training.run_directory import RESULTS_FILE
from rgbd_ssl.training.settings import RunSettings

TRACKER_FILE = "tracker.json"
FORMAT_VERSION = 1
DEFAULT_PROJECT = "rgbd-ssl"
MAX_RESULT_NESTING = 3
"""Deeper values of `results.json` are per class or per dataset."""


class ExperimentTracker:
    """One tracked run per run directory, whose `tracker.json` holds the run's id so that resuming continues it."""

    def __init__(self, directory: Path, settings: RunSettings, step_count: int) -> None:
        assert settings.train.tracker
        self.name = settings.train.tracker
        self.directory = directory
        self.step_count = step_count
        self.library = import_extra(self.name, self.name)
        path = directory / TRACKER_FILE
        run_ids = _read_run_ids(path)
        stored_id = run_ids.get(self.name)
        try:
            self.tracker = self._create_tracker(stored_id)
            self.tracker.start()
        except Exception as error:  # The libraries' errors have no common base class.
            remedy = f"Delete {path} to start a new tracked run, check" if stored_id else "Check"
            raise InputError(
                f"train.tracker {self.name} did not start: {get_first_line(error)} "
                f"{remedy} its {self.name.upper()}_* environment variables, or leave it out."
            ) from error
        if stored_id is None:  # MLflow rejects a changed value, and some settings may change on resuming.
            run = self.tracker.tracker
            run_id = run.id if self.name == "wandb" else run.info.run_id
            write_json(path, {"format_version": FORMAT_VERSION, "run_ids": run_ids | {self.name: run_id}})
            values = {name: setting.value for name, setting in list_settings(settings).items()}
            self._call_tracker("store_init_configuration", values)

    def _create_tracker(self, run_id: str | None) -> GeneralTracker:
        run_name = self.directory.resolve().name
        if self.name == "mlflow":  # Accelerate gives MLFLOW_EXPERIMENT_NAME priority.
            return MLflowTracker(DEFAULT_PROJECT, run_id=run_id, run_name=run_name)
        return WandBTracker(
            os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
            name=os.environ.get("WANDB_NAME", run_name),
            dir=os.environ.get("WANDB_DIR", self.directory),
            id=run_id,
            resume="allow" if run_id else None,
        )

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        if self.name == "mlflow":  # It rejects most punctuation in a name.
            metrics = {re.sub(r"[^\w./-]+", "_", name).rstrip("_"): value for name, value in metrics.items()}
        self._call_tracker("log", dict(metrics), step)

    def close(self, is_complete: bool) -> None:
        """End the tracked run. A complete one first gets the scores in `results.json`, at its last step."""
        results_path = self.directory / RESULTS_FILE
        if is_complete and results_path.is_file():
            results = read_json(results_path)
            del results["format_version"]
            self.log_metrics(self.step_count, _flatten_metrics(results, "results", MAX_RESULT_NESTING))
        try:
            # Accelerate's `finish` always reports success.
            if self.name == "wandb":
                self.tracker.tracker.finish(exit_code=0 if is_complete else 1)
            else:
                self.library.end_run("FINISHED" if is_complete else "KILLED")
        except Exception as error:
            self._log_failure(error)

    def _call_tracker(self, method_name: str, *arguments: Any) -> None:
        """An unreachable server must not stop the training."""
        try:
            getattr(self.tracker, method_name)(*arguments)
        except Exception as error:
            self._log_failure(error)

    def _log_failure(self, error: Exception) -> None:
        logger.warning(f"train.tracker {self.name} failed: {get_first_line(error)} The run directory is unaffected.")


def _read_run_ids(path: Path) -> dict[str, str]:
    """The id of the tracked run, by tracker name."""
    if not path.exists():
        return {}
    content = read_json(path)
    run_ids = content.get("run_ids") if isinstance(content, dict) else None
    require(
        isinstance(run_ids, dict) and all(isinstance(run_id, str) for run_id in run_ids.values()),
        f"{path} has no valid run_ids. Delete it to start a new tracked run.",
    )
    check_format_version(content.get("format_version"), FORMAT_VERSION, path)
    return content["run_ids"]


def _flatten_metrics(values: Mapping[str, Any], prefix: str, max_nesting: int) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, value in values.items():
        if isinstance(value, dict) and max_nesting > 1:
            metrics |= _flatten_metrics(value, f"{prefix}/{name}", max_nesting - 1)
        elif isinstance(value, int | float) and math.isfinite(value):
            metrics[f"{prefix}/{name}"] = value
    return metrics
