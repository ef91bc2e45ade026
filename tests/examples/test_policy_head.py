import runpy
import sys

import torch
from helpers import ROOT

from rgbd_ssl import Frame, collate_frames

SCRIPT = str(ROOT / "examples/policy_head.py")


def test_training_reduces_the_loss(export, dataset, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT, str(export), str(dataset), "--epochs", "6", "--size", "24", "32"])
    runpy.run_path(SCRIPT, run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("epoch")]
    assert len(losses) == 6 and losses[-1] < 0.5 * losses[0]


def test_expert_targets_the_nearest_measured_point():
    example = runpy.run_path(SCRIPT)
    depth = torch.tensor([[[0.0, 3, 3], [3, 3, 2]]])
    intrinsics = torch.tensor([[2.0, 0, 1], [0, 4, 0], [0, 0, 1]])
    batch = collate_frames([Frame("a", torch.zeros(3, 2, 3, dtype=torch.uint8), depth, intrinsics=intrinsics)])
    assert example["compute_expert_actions"](batch).tolist() == [[1, 0.5, 2]]
    assert example["create_windows"](["a", "a", "b", "b"]) == [range(2), range(2, 4)]
