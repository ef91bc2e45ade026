"""The baseline: Barlow Twins and DINO from lightly's parts, with per-sample torchvision views.

Run by `pretraining.py`, `views.py` and `gpu.py`. It uses nothing from rgbd_ssl.
"""

import argparse
import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import timm
import torch
from accelerate.utils import send_to_device
from lightly.loss import BarlowTwinsLoss, DINOLoss
from lightly.models.modules import BarlowTwinsProjectionHead, DINOProjectionHead
from lightly.models.utils import update_momentum
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import tv_tensors
from torchvision.transforms import v2

BATCH_SIZE = 32
# Size, crop area range, blur probability and solarise probability of each view.
VIEWS = {
    "barlow": [(224, (0.08, 1.0), 1.0, 0.0), (224, (0.08, 1.0), 0.1, 0.2)],
    "dino": [(224, (0.4, 1.0), 1.0, 0.0), (224, (0.4, 1.0), 0.1, 0.2), *[(96, (0.05, 0.4), 0.5, 0.0)] * 8],
}


def create_transforms(
    size: int, area: tuple[float, float], blur_probability: float, solarise_probability: float
) -> tuple[Any, Any]:
    """The geometric transform, for colour and depth, and the photometric one, for colour."""
    crop = v2.RandomResizedCrop(size, area, interpolation=v2.InterpolationMode.BICUBIC)
    photometric = [
        v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
        v2.RandomGrayscale(0.2),
        v2.RandomApply([v2.GaussianBlur(13, (0.1, 2.0))], blur_probability),
        v2.RandomSolarize(128, solarise_probability),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.5] * 3, [0.5] * 3),
    ]
    return v2.Compose([crop, v2.RandomHorizontalFlip()]), v2.Compose(photometric)


class FileViews(Dataset[list[Tensor]]):
    def __init__(self, root: Path, method: str) -> None:
        self.root = root
        self.ids = (root / "train.txt").read_text().split()
        self.colour_suffix = next((root / "rgb").iterdir()).suffix
        self.transforms = [create_transforms(*view) for view in VIEWS[method]]

    def __len__(self) -> int:
        return len(self.ids)

    def read_images(self, frame_id: str) -> tuple[Tensor, Tensor]:
        rgb = v2.functional.to_image(Image.open(self.root / "rgb" / f"{frame_id}{self.colour_suffix}"))
        depth = v2.functional.pil_to_tensor(Image.open(self.root / "depth" / f"{frame_id}.png"))
        return rgb, tv_tensors.Mask(depth.float() / 1000)

    def __getitem__(self, index: int) -> list[Tensor]:
        rgb, depth = self.read_images(self.ids[index])
        views = []
        for geometric, photometric in self.transforms:
            view_rgb, view_depth = geometric(rgb, depth)
            views.append(torch.cat([photometric(view_rgb), 1 / (1 + 0.5 * view_depth)]))
        return views


def create_backbone(**options: Any) -> nn.Module:
    return timm.create_model("vit_small_patch16_224", in_chans=4, num_classes=0, drop_path_rate=0.1, **options)


class Barlow(nn.Module):
    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        self.model = nn.Sequential(create_backbone(depth=depth), BarlowTwinsProjectionHead(384, width, width))
        self.loss = BarlowTwinsLoss(0.0051)

    def forward(self, views: list[Tensor]) -> Tensor:
        return self.loss(*map(self.model, views))


class Dino(nn.Module):
    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        self.student = nn.Sequential(
            create_backbone(depth=depth, dynamic_img_size=True), DINOProjectionHead(384, output_dim=width)
        )
        self.teacher = nn.Sequential(
            copy.deepcopy(self.student[0]), DINOProjectionHead(384, output_dim=width)
        ).requires_grad_(False)
        self.loss = DINOLoss(width)

    def forward(self, views: list[Tensor]) -> Tensor:
        update_momentum(self.student, self.teacher.eval(), 0.996)
        return self.loss([self.teacher(view) for view in views[:2]], [self.student(view) for view in views])


def parse_options(methods: Iterable[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=methods)
    for name, value_type in (("data", Path), ("output", Path), ("steps", int), ("log_every", int), ("workers", int)):
        parser.add_argument(name, type=value_type)
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE)
    parser.add_argument("--tiny", action="store_true", help="one block and a narrow head, for a rehearsal")
    return parser.parse_args()


def train_model(model: nn.Module, frames: FileViews, options: argparse.Namespace, collate: Any = None) -> None:
    has_gpu = torch.cuda.is_available()
    device = "cuda" if has_gpu else "cpu"
    model.to(device)
    optimiser = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-4)
    sampler = RandomSampler(frames, num_samples=options.batch_size * options.steps)
    loader = DataLoader(
        frames, options.batch_size, collate_fn=collate, sampler=sampler, num_workers=options.workers, pin_memory=has_gpu
    )
    for step, batch in enumerate(loader, start=1):
        with torch.autocast(device, torch.bfloat16, enabled=has_gpu):
            loss = model(send_to_device(batch, device, non_blocking=True))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if step % options.log_every == 0:
            with (options.output / "metrics.jsonl").open("a") as log:
                log.write(json.dumps({"step": step, "loss": loss.item()}) + "\n")


def main() -> None:
    options = parse_options(VIEWS)
    model_class, width = (Barlow, 8192) if options.method == "barlow" else (Dino, 65536)
    model = model_class(1, 64) if options.tiny else model_class(12, width)
    train_model(model, FileViews(options.data, options.method), options)


if __name__ == "__main__":
    main()
