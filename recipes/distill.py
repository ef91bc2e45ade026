"""Cross-modal feature distillation: from colour, depth or both, predict a frozen teacher's features of clean colour.

    accelerate launch -q recipes/distill.py --data.path DIRECTORY [--anchor.teacher TIMM_NAME]

The loss is `rgbd_ssl.methods.anchor.AnchorLoss`, which the other recipes add to their own. Its settings are under
`anchor`. Shapes: B frames per process, C encoder channels, h × w feature map cells.
"""

from dataclasses import dataclass, field

from torch import Tensor

from rgbd_ssl.augment import Batch, MultiViewTransform, ViewSettings
from rgbd_ssl.encoders import create_encoder
from rgbd_ssl.errors import exit_on_user_error
from rgbd_ssl.methods import Method
from rgbd_ssl.pretraining import (
    PretrainSettings,
    configure_method,
    create_batches,
    export_encoder,
    fit_method,
    open_pretraining_data,
    resolve_settings,
)
from rgbd_ssl.training import Trainer, parse_settings
from rgbd_ssl.training.task import Metrics

RECIPE_NAME = "distill"
"""Names the default output directory and appears in the model card. Change it in a copy."""


@dataclass(frozen=True)
class Settings(PretrainSettings):
    """Pretrain an RGB-D encoder by dense cross-modal feature distillation."""

    # To change the default augmentation: default_factory=lambda: ViewSettings(size=224, area=(0.08, 1.0))
    views: ViewSettings = field(default_factory=ViewSettings)


class Distillation(Method):
    view_count = 1
    length_scale = 2.0
    needs_anchor = True
    replayable = True
    accumulable = True

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        assert self.anchor is not None
        # Encode one view of each frame, under modality dropout.
        features = self.encode(batch["views"])  # final: (B, C, h, w), pooled: (B, C)

        # `begin_step` has added the teacher's features of the whole frame, which the loss crops to the view:
        # (1 − cos) of the feature maps + anchor.pooled · (1 − cos) of the pooled outputs + anchor.geometry · MSE.
        return self.anchor(features, batch)


@exit_on_user_error()
def main() -> None:
    settings = parse_settings(Settings)
    trainer = Trainer(settings)  # First, because it starts the process group and seeds the initialisation.
    encoder = create_encoder(**vars(settings.encoder)).to(trainer.device)
    data = open_pretraining_data(settings, encoder)
    method = Distillation(encoder)

    settings = resolve_settings(settings, data.settings, method, data.frame_count)
    transform = MultiViewTransform(settings.views, method.view_count)
    batches = create_batches(settings, data, transform)
    configure_method(method, settings, data, batches, trainer)  # Modality dropout and feature distillation.

    with trainer.open_run_directory(RECIPE_NAME, settings, data.inputs):
        evaluator = fit_method(trainer, method, batches, data)  # Resumes if there is a checkpoint.
        export_encoder(RECIPE_NAME, method, evaluator)


if __name__ == "__main__":
    main()
