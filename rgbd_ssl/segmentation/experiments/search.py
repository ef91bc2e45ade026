"""Optuna search over the hyperparameter ranges of Benschop (2024), scored on held-out training frames."""

import math
import os
import shlex
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rgbd_ssl.config.fields import RESUMABLE
from rgbd_ssl.config.files import serialise_settings
from rgbd_ssl.console import logger
from rgbd_ssl.data import FrameDataset
from rgbd_ssl.data.identity import read_digests
from rgbd_ssl.data.splits import hold_out_frames
from rgbd_ssl.errors import TrainingFailed, import_extra, require
from rgbd_ssl.files import write_text
from rgbd_ssl.segmentation.data import LabelledFrames, open_labelled_frames
from rgbd_ssl.segmentation.evaluation import evaluate
from rgbd_ssl.segmentation.fitting import fit_segmenter
from rgbd_ssl.segmentation.run import (
    add_first_stage,
    create_segmenter,
    create_segmenter_encoder,
    describe_inputs,
)
from rgbd_ssl.segmentation.settings import SegmentationSettings, resolve_search_settings, resolve_settings
from rgbd_ssl.training import Progress, Trainer

JOURNAL_FILE = "trials.log"
BEST_FILE = "best.yaml"
TRIAL_DIRECTORY = "trial"
LARGE_MODELS = ("cmx", "hidanet", "tokenfusion", "segformer_b2", "dformer_base", "dformer_large")


@dataclass(frozen=True)
class SearchRanges:
    """The hyperparameter search."""

    trials: int = field(default=15, metadata=RESUMABLE)
    """The number of trials, including pruned ones."""
    epochs: int = 3
    """Epochs per trial. A trial may be pruned after any epoch but the last."""
    held_out: float = 0.2
    """The fraction of the training frames that is held out to score the trials."""
    lr: tuple[float, float] = (1e-5, 1e-3)
    """The learning rate's range, sampled log-uniformly."""
    weight_decay: tuple[float, float] = (1e-4, 1e-2)
    """The weight decay's range, sampled log-uniformly."""
    poly_power: tuple[float, float] = (0.8, 1.0)
    """The range of the polynomial learning rate schedule's exponent."""
    momentum: tuple[float, float] = (0.9, 0.99)
    """The momentum's range. It is not searched with AdamW."""
    batch_sizes: list[int] = field(default_factory=list)
    """The batch sizes to try. By default 8 and 16, or 4 and 8 for the larger comparison models."""

    def __post_init__(self) -> None:
        require(self.trials > 0, f"search.trials must be above 0, got {self.trials}.")
        require(self.epochs > 0, f"search.epochs must be above 0, got {self.epochs}.")
        require(
            all(batch_size > 0 for batch_size in self.batch_sizes),
            f"search.batch_sizes must be above 0, got {self.batch_sizes}.",
        )
        require(0 < self.held_out <= 0.5, f"search.held_out must be in (0, 0.5], got {self.held_out}.")
        for name in ("lr", "weight_decay", "poly_power", "momentum"):
            low, high = getattr(self, name)
            require(0 < low <= high, f"search.{name} must be [low, high] with 0 < low <= high, got [{low}, {high}].")


@dataclass(frozen=True)
class SearchSettings(SegmentationSettings):
    search: SearchRanges = field(default_factory=SearchRanges)

    def __post_init__(self) -> None:
        super().__post_init__()
        options = {
            "start.model": self.start.model,
            "freeze_encoder": self.freeze_encoder,
            "eval.every": self.eval.every,
            "train.minutes": self.train.minutes,
        }
        for name, value in options.items():
            require(not value, f"{name} is {value}, but the search does not support it. Leave it out.")


def run_search(name: str, settings: SearchSettings) -> Path:
    """Run or resume the trials. Returns the path of a settings file with the best trial's hyperparameters."""
    optuna: Any = import_extra("optuna", "search")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    trainer = Trainer(settings)
    process_count = trainer.accelerator.num_processes
    require(process_count == 1, f"The search runs in one process, got {process_count}. Start it with python.")
    data = open_labelled_frames(settings, validated=False)
    held_out_count = math.ceil(settings.search.held_out * len(data.train))
    train_indices, held_out_indices = hold_out_frames(data.train, held_out_count)
    require(
        len(train_indices) and len(held_out_indices),
        f"{data.train.info.source} has too few frames ({len(data.train)}) to hold out search.held_out = "
        f"{settings.search.held_out} of them. Add frames.",
    )
    logger.info(
        f"Trials train on {len(train_indices)} frames and are scored on {len(held_out_indices)} others of the "
        "training split."
    )

    settings = resolve_search_settings(settings, data.splits)
    encoder = create_segmenter_encoder(settings, data.splits)
    inputs = describe_inputs(settings, encoder, data.classes, read_digests(data.train))
    with trainer.open_run_directory(name, settings, inputs, JOURNAL_FILE) as directory:
        study = _open_study(optuna, name, directory / JOURNAL_FILE)
        states = optuna.trial.TrialState
        while (trial_index := len(study.get_trials(states=[states.COMPLETE, states.PRUNED]))) < settings.search.trials:
            # The sampler's state is not saved, so a single seed would repeat the first samples after resuming.
            study.sampler = optuna.samplers.TPESampler(seed=(settings.seed + trial_index) % 2**32, n_startup_trials=5)
            trial = study.ask()
            trainer.directory = directory / TRIAL_DIRECTORY
            shutil.rmtree(trainer.directory, ignore_errors=True)
            try:
                trial_data = data._replace(train=data.train[train_indices])
                trial_settings = _suggest_settings(trial, settings)
                score = _run_trial(optuna, trial, trainer, trial_settings, trial_data, data.train[held_out_indices])
                study.tell(trial, score)
                outcome = f"mIoU {score:.1f}"
            except (optuna.TrialPruned, TrainingFailed) as error:
                study.tell(trial, state=states.PRUNED)
                outcome = "diverged" if isinstance(error, TrainingFailed) else "pruned"
            values = ", ".join(f"{key} {value:.3g}" for key, value in trial.params.items())
            logger.info(f"Trial {trial_index + 1} of {settings.search.trials} ({values}): {outcome}.")
        shutil.rmtree(directory / TRIAL_DIRECTORY, ignore_errors=True)
        require(
            study.get_trials(states=[states.COMPLETE]),
            f"Every trial diverged. Lower search.lr, which is {list(settings.search.lr)}.",
        )

        best_path = directory / BEST_FILE
        best_settings = _suggest_settings(optuna.trial.FixedTrial(study.best_params), settings)
        write_text(best_path, serialise_settings(best_settings, excluded_sections=("search", "output")))
        logger.info(f"The best trial scored {study.best_value:.1f}. Train with it:\n")
        logger.info(f"    accelerate launch -m rgbd_ssl.downstream.segmentation --config {shlex.quote(str(best_path))}")
    return best_path


def _open_study(optuna: Any, name: str, journal_path: Path) -> Any:
    """Create or load the Optuna study, and enqueue its interrupted trials again."""
    storage = optuna.storages.JournalStorage(_open_journal(optuna, journal_path))
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2)
    study = optuna.create_study(
        storage=storage, study_name=name, direction="maximize", pruner=pruner, load_if_exists=True
    )
    states = optuna.trial.TrialState
    for interrupted_trial in study.get_trials(states=[states.RUNNING]):
        study.enqueue_trial(interrupted_trial.params)
        study.tell(interrupted_trial.number, state=states.FAIL)
    return study


def _open_journal(optuna: Any, path: Path) -> Any:
    """The run directory is locked, so a journal lock or a partial last line is from a killed process: remove both."""
    path.with_name(f"{path.name}.lock").unlink(missing_ok=True)
    if path.exists():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
    journal = optuna.storages.journal
    return journal.JournalFileBackend(str(path), journal.JournalFileOpenLock(str(path)))


def _suggest_settings(trial: Any, settings: SearchSettings) -> SearchSettings:
    ranges = settings.search
    optimiser = replace(
        settings.optimiser,
        lr=trial.suggest_float("lr", *ranges.lr, log=True),
        weight_decay=trial.suggest_float("weight_decay", *ranges.weight_decay, log=True),
        schedule="poly",
        poly_power=trial.suggest_float("poly_power", *ranges.poly_power),
    )
    if optimiser.name != "adamw":
        optimiser = replace(optimiser, betas=(trial.suggest_float("momentum", *ranges.momentum), optimiser.betas[1]))
    default_batch_sizes = [4, 8] if settings.segmenter.model.startswith(LARGE_MODELS) else [8, 16]
    batch_size = trial.suggest_categorical("batch_size", ranges.batch_sizes or default_batch_sizes)
    return replace(settings, optimiser=optimiser, train=replace(settings.train, batch_size=batch_size))


def _run_trial(
    optuna: Any, trial: Any, trainer: Trainer, settings: SearchSettings, data: LabelledFrames, held_out: FrameDataset
) -> float:
    """The final mIoU on `held_out`. Raises `optuna.TrialPruned` if the pruner stops the trial."""
    scores = []
    steps_per_epoch = math.ceil(len(data.train) / settings.train.batch_size)
    encoder = create_segmenter_encoder(settings, data.splits)
    settings = resolve_settings(settings, data.splits, encoder, len(data.train))
    trainer.settings = replace(settings, train=replace(settings.train, log_every=steps_per_epoch))
    segmenter = add_first_stage(settings, create_segmenter(settings, encoder, data))

    def evaluate_epoch(progress: Progress) -> dict[str, float]:
        if progress.step % steps_per_epoch:
            return {}
        scores.append(evaluate(segmenter.eval(), held_out)["mIoU"])
        segmenter.train()
        trial.report(scores[-1], progress.step // steps_per_epoch)
        if progress.step < progress.total and trial.should_prune():
            raise optuna.TrialPruned
        return {"mIoU": scores[-1]}

    fit_segmenter(trainer, segmenter, data, settings.search.epochs * steps_per_epoch, evaluate_epoch)
    return scores[-1]
