"""The downstream baselines: a linear segmenter and torchvision's 2D Faster R-CNN on timm's ViT-S/14, from the files.

Run by `gpu.py`. It uses nothing from rgbd_ssl. The detector's backbone is frozen, as ours is.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from lightly_baseline import FileViews, parse_options, train_model
from PIL import Image
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.transforms import v2

CROP_SIZE = 252
DETECTION_SIZE = (336, 448)
CLASS_COUNT = 41


class Backbone(nn.Module):
    out_channels = 384

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.model = timm.create_model("vit_small_patch14_dinov2", in_chans=4, depth=depth, dynamic_img_size=True)

    def forward(self, images: Tensor) -> Tensor:
        return self.model.forward_intermediates(images, 1, norm=True, intermediates_only=True)[0]


class SegmentationFiles(FileViews):
    def __init__(self, root: Path) -> None:
        super().__init__(root, "barlow")
        self.crop = v2.Compose([v2.RandomResizedCrop(CROP_SIZE, (0.2, 0.7)), v2.RandomHorizontalFlip()])
        self.jitter = v2.Compose([v2.ColorJitter(0.4, 0.4, 0.4, 0.05), v2.ToDtype(torch.float32, scale=True)])

    def __getitem__(self, index: int) -> Any:
        labels = v2.functional.pil_to_tensor(Image.open(self.root / "labels" / f"{self.ids[index]}.png"))
        rgb, depth, labels = self.crop(*self.read_images(self.ids[index]), tv_tensors.Mask(labels))
        return torch.cat([self.jitter(rgb), 1 / (1 + 0.5 * depth)]), labels[0].long().as_subclass(Tensor)


class DetectionFiles(FileViews):
    def __init__(self, root: Path) -> None:
        super().__init__(root, "barlow")
        content = json.loads(next((root / "Omni3D").glob("*_train.json")).read_text())
        self.boxes = defaultdict(list)
        for box in content["annotations"]:
            left, top, right, bottom = box["bbox2D_trunc"]
            if right > left and bottom > top:
                self.boxes[box["image_id"]].append([left, top, right, bottom, box["category_id"] + 1])
        self.images = [image for image in content["images"] if self.boxes[image["id"]]]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        image = self.images[index]
        rgb, depth = self.read_images(Path(image["file_path"]).stem)
        rows = torch.tensor(self.boxes[image["id"]])
        return torch.cat([rgb / 255, 1 / (1 + 0.5 * depth)]), {"boxes": rows[:, :4], "labels": rows[:, 4].long()}


class Segmenter(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.model = nn.Sequential(Backbone(depth), nn.Conv2d(Backbone.out_channels, CLASS_COUNT, 1))

    def forward(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return F.cross_entropy(F.interpolate(self.model(images), CROP_SIZE, mode="bilinear"), labels, ignore_index=255)


class Detector(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.model = FasterRCNN(
            Backbone(depth).requires_grad_(False),
            CLASS_COUNT,
            image_mean=[0.5] * 4,
            image_std=[0.5] * 4,
            rpn_anchor_generator=AnchorGenerator([(32, 64, 128, 256)], [(0.5, 1, 2)]),
            box_batch_size_per_image=128,
            fixed_size=DETECTION_SIZE[::-1],
            size_divisible=14,
        )

    def forward(self, batch: list[Any]) -> Tensor:
        images, targets = zip(*batch, strict=True)
        return torch.stack(list(self.model(list(images), list(targets)).values())).sum()


def main() -> None:
    options = parse_options(("segmentation", "detection"))
    depth = 1 if options.tiny else 12
    if options.method == "segmentation":
        train_model(Segmenter(depth), SegmentationFiles(options.data), options)
    else:
        train_model(Detector(depth), DetectionFiles(options.data), options, collate=list)


if __name__ == "__main__":
    main()
