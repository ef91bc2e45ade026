"""Behaviour cloning on a frozen RGB-D encoder, in a plain torch loop.

python examples/policy_head.py checkpoints/mine my-frames

The policy sees two consecutive frames and predicts an action. So that it runs on any dataset, the expert here
reaches for the nearest surface. Replace `compute_expert_actions` with your recorded actions, looked up by `batch.ids`.
"""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import rgbd_ssl
from rgbd_ssl.data import FrameBatch

HISTORY_LENGTH = 2
ACTION_SIZE = 3
POOLED_SIZE = (3, 4)


class Policy(nn.Module):
    def __init__(self, encoder: rgbd_ssl.Encoder, hidden_width: int = 128) -> None:
        super().__init__()
        self.encoder = encoder.requires_grad_(False)
        feature_count = HISTORY_LENGTH * encoder.num_features * POOLED_SIZE[0] * POOLED_SIZE[1]
        self.head = nn.Sequential(
            nn.LayerNorm(feature_count),
            nn.Linear(feature_count, hidden_width),
            nn.GELU(),
            nn.Linear(hidden_width, ACTION_SIZE),
        )

    def forward(self, rgb: Tensor, depth: Tensor, intrinsics: Tensor) -> Tensor:
        """(B, T, 3, H, W) colour, (B, T, 1, H, W) metres and (B, T, 3, 3) intrinsics to (B, ACTION_SIZE)."""
        feature_maps = self.encoder.forward_features(rgb, depth, intrinsics)  # (B, T, C, h, w)
        # A coarse grid keeps the positions that a global average would lose.
        return self.head(F.adaptive_avg_pool2d(feature_maps.flatten(1, 2), POOLED_SIZE).flatten(1))


def compute_expert_actions(batch: FrameBatch) -> Tensor:
    """(N, 3): the nearest measured point of each frame, in metres in the camera frame."""
    depth = batch.depth.flatten(1)
    pixel_indices = depth.masked_fill(depth == 0, torch.inf).argmin(1, keepdim=True)
    width = batch.depth.shape[-1]
    pixels = torch.cat([pixel_indices % width, pixel_indices // width, torch.ones_like(pixel_indices)], dim=1)
    return torch.linalg.solve(batch.intrinsics, pixels.float()) * depth.gather(1, pixel_indices)


def create_windows(recordings: list[str]) -> list[range]:
    """The frame indices of every run of HISTORY_LENGTH consecutive frames within one recording."""
    windows = [range(start, start + HISTORY_LENGTH) for start in range(len(recordings) - HISTORY_LENGTH + 1)]
    return [window for window in windows if len({recordings[index] for index in window}) == 1]


def train_policy(encoder_name: str, path: str, epochs: int, size: tuple[int, int], workers: int) -> list[float]:
    """Returns each epoch's mean loss."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    frames = rgbd_ssl.open_dataset(path)
    windows = create_windows([frames.get_recording(index) for index in range(len(frames))])
    if not windows:
        raise SystemExit(f"{path} has no recording with {HISTORY_LENGTH} consecutive frames.")
    policy = Policy(rgbd_ssl.load_encoder(encoder_name)).to(device)
    optimiser = torch.optim.AdamW(policy.head.parameters(), lr=3e-4)
    collate = partial(rgbd_ssl.collate_frames, size=size)
    epoch_losses = []
    for epoch in range(epochs):
        window_batches = torch.randperm(len(windows)).split(8)
        index_batches = [[index for window in batch for index in windows[window]] for batch in window_batches]
        losses = []
        for batch in DataLoader(frames, batch_sampler=index_batches, collate_fn=collate, num_workers=workers):
            batch = batch.to(device)
            rgb, depth, intrinsics, expert_actions = (
                tensor.unflatten(0, (-1, HISTORY_LENGTH))  # (B * T, ...) to (B, T, ...)
                for tensor in (batch.rgb, batch.depth, batch.intrinsics, compute_expert_actions(batch))
            )
            loss = F.smooth_l1_loss(policy(rgb, depth, intrinsics), expert_actions[:, -1])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        epoch_losses.append(sum(losses) / len(losses))
        print(f"epoch {epoch + 1}: loss {epoch_losses[-1]:.4f}")
    return epoch_losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("encoder", help="an export's directory, its run directory, or a Hub id")
    parser.add_argument("path", help="the dataset")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--size", type=int, nargs=2, default=(168, 224), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args()
    train_policy(options.encoder, options.path, options.epochs, options.size, options.workers)
