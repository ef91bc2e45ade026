import json

import optuna
import pytest
import yaml
from helpers import build_segmenter_flags, run_script

from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.segmentation.experiments import search
from rgbd_ssl.segmentation.experiments.findings import tabulate_findings
from rgbd_ssl.segmentation.experiments.study import StudySettings, list_entries
from rgbd_ssl.segmentation.settings import SegmentationSettings


def test_search_prunes_resumes_and_never_reads_validation_frames(dataset, export, tmp_path, monkeypatch):
    evaluated_ids = []
    evaluate = search.evaluate

    def evaluate_with_interrupt(segmenter, frames):
        evaluated_ids.append({frames.get_frame_id(index) for index in range(len(frames))})
        if len(evaluated_ids) == 5:
            raise KeyboardInterrupt
        return evaluate(segmenter, frames)

    monkeypatch.setattr(search, "evaluate", evaluate_with_interrupt)
    flags = build_segmenter_flags(dataset, export, tmp_path, "--search.trials=6", "--optimiser.head_lr=null")
    with pytest.raises(SystemExit):
        run_script("downstream.search", flags)
    with (tmp_path / "trials.log").open("a") as journal:
        journal.write('{"op_code": 5, "wor')
    run_script("downstream.search", flags)

    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "trials.log")))
    study = optuna.load_study(study_name="search", storage=storage)
    states = [trial.state.name for trial in study.trials]
    assert len(states) == 7 and states.count("FAIL") == 1 and "PRUNED" in states
    assert study.trials[states.index("FAIL")].params == study.trials[states.index("FAIL") + 1].params
    assert set.union(*evaluated_ids) == {"0016", "0017", "0018", "0019"}
    best = parse_settings(SegmentationSettings, [f"--config={tmp_path}/best.yaml"])
    assert (best.optimiser.lr, best.train.batch_size) == (study.best_params["lr"], study.best_params["batch_size"])


def test_study_runs_and_resumes(export, tmp_path):
    settings = {
        "side": 64,
        "frames": 2,
        "epochs": 1,
        "batch_size": 2,
        "repeats": 2,
        "encoder": str(export),
        "models": ["ours", "ours-colour"],
        "training_sets": ["midway", "far"],
        "output": str(tmp_path / "study"),
    }
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(settings))
    run_script("downstream.study", [f"--config={tmp_path}/tiny.yaml"])
    mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.glob("study/runs/*/*/segmenter/model.safetensors")}
    first = json.loads((tmp_path / "study/robustness/robustness.json").read_text())
    run_script("downstream.study", [f"--config={tmp_path}/tiny.yaml"])
    second = json.loads((tmp_path / "study/robustness/robustness.json").read_text())

    assert len(mtimes) == 8 and all(path.stat().st_mtime_ns == mtime for path, mtime in mtimes.items())
    assert first["models"] == second["models"] and second["seconds"]["forward"] == 0
    assert {name.partition(":")[0] for name in first["models"][2]["scores"]} == {"clean", "distance"}
    assert first["tables"]["The study"]["ours"]["spread"] > 0
    assert "frames/s" in (tmp_path / "study/study.md").read_text()
    with pytest.raises(SystemExit, match="different run"):
        run_script("downstream.study", [f"--config={tmp_path}/tiny.yaml", "--epochs=2"])


@pytest.mark.parametrize("preset", ["study_small", "study_thesis"])
def test_every_model_of_a_preset_has_valid_settings(preset):
    study = parse_settings(StudySettings, [f"--config={preset}"])
    parsed = {
        entry.name: parse_settings(SegmentationSettings, [*entry.flags, *study.flags]) for entry in list_entries(study)
    }
    assert len(parsed) == 13
    for name in ("segformer", "two-stage"):
        assert parsed[name].effective_dropout.get_inputs() == "colour"


def test_finding_requires_regret_above_clean_regret():
    sweeps = {"light angle: 110": "light angle", "distance: far": "distance", "background: coloured": "background"}

    def create_model_summary(name, *regrets):
        regret = dict(zip(["clean", *sweeps], regrets, strict=True))
        return {
            "name": name,
            "trained_on": "midway",
            "regret": regret,
            "scores": dict.fromkeys(regret, {"spread": 0.5}),
        }

    models = [
        create_model_summary("cmx", 10, 11, 60, 20),
        create_model_summary("dformer", -5, 1, 40, 1),
        create_model_summary("ours", 0, 30, 0, 30),
    ]
    rows = tabulate_findings(
        {"conditions": [{"name": name, "sweep": sweep} for name, sweep in sweeps.items()], "models": models}
    )
    assert [row["reproduced"] for row in rows.values()] == [
        "no, 0 of 2 models",
        "yes, 2 of 2 models",
        "no, 1 of 2 models",
    ]
