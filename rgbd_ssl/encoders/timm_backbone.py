"""The generic adapter, which runs any timm model's own forward pass from the output of its first convolution."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile
from os.path import commonprefix
from statistics import median
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rgbd_ssl.compat import override_attributes
from rgbd_ssl.encoders.backbones import BATCH_NORM_CLASSES, Backbone, Features, run_checkpointed
from rgbd_ssl.encoders.vit_blocks import divide_rounding_up
from rgbd_ssl.errors import InputError, get_first_line, require

MAX_RELATIVE_ERROR = 1e-3


class TimmBackbone(Backbone):
    """The embedding is the model's first convolution, so no norm's statistics depend on a dropped modality.

    The model's modules are never replaced. Each call runs a shallow copy whose stem returns the embedding.
    """

    channels_last = False
    freezes_trained_batch_norm = True

    def __init__(self, model: Any, tile_size: Sequence[int] | None = None) -> None:
        """`tile_size` is the only (height, width) in pixels that `model` accepts; None if it accepts any."""
        require(
            getattr(model, "feature_info", None) and hasattr(model, "forward_intermediates"),
            "it has no feature maps (feature_info and forward_intermediates)",
        )
        super().__init__(model)
        names = model.pretrained_cfg.get("first_conv") or ""
        names = [names] if isinstance(names, str) else list(names)
        modules = dict(model.named_modules())
        # A reparameterisable stem has parallel convolutions; the embedding is then the module that sums them.
        self.embedding_name = ".".join(commonprefix([name.split(".") for name in names]))
        require(
            self.embedding_name and all(_is_colour_convolution(modules.get(name)) for name in names),
            f"its stem ({', '.join(names)}) is not a convolution of the three colour channels",
        )
        self.stem_stride: int = modules[names[0]].stride[0]
        self.size_divisor = self.levels[-1]["reduction"]
        self.num_features = model.num_features
        self.head_hidden_size = getattr(model, "head_hidden_size", model.num_features)
        self.tile_size = tile_size
        self.grad_checkpointing = False
        self._use_channels_last_weights()
        block_names = list(_find_block_names(model)) or [level["module"] for level in self.levels]
        self.block_names = [
            name
            for name in block_names
            if not _is_within(self.embedding_name, name) and not _is_within(name, self.embedding_name)
        ]

    def create_embedding(self, channel_count: int, copy_filters: bool) -> nn.Module:
        # A copy keeps the convolution's subclass, such as "same" padding or weight standardisation.
        embedding = copy.deepcopy(self.embedding)
        for convolution in filter(_is_colour_convolution, embedding.modules()):
            convolution.in_channels = channel_count
            convolution.weight = nn.Parameter(F.pad(convolution.weight.detach(), (0, 0, 0, 0, 0, channel_count - 3)))
            if not copy_filters:
                convolution.reset_parameters()
        return embedding.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def set_grad_checkpointing(self, enable: bool) -> None:
        self.grad_checkpointing = enable  # timm's own updates batch norm statistics twice, and some models lack it.

    def measure_weight_scale(self) -> float | None:
        """The median standard deviation of the convolutions' weights, if the model has batch norm."""
        if not any(isinstance(module, BATCH_NORM_CLASSES) for module in self.modules()):
            return None
        return median(float(module.weight.detach().std()) for module in self.modules() if isinstance(module, nn.Conv2d))

    def get_blocks(self) -> list[nn.Module]:
        return [self.model.get_submodule(name) for name in self.block_names]

    def get_input_parameters(self) -> list[nn.Parameter]:
        first_block = self.get_blocks()[0]
        modules = takewhile(lambda module: module is not first_block, self.model.modules())
        return [parameter for module in modules for parameter in module.parameters(recurse=False)]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def find_unused_names(self, levels: Sequence[int]) -> list[str]:
        """Reads the autograd graph of one training pass, because the order of modules does not tell.

        A model on the meta device is not run, so a loaded export has none until it gets a new pyramid.
        """
        if next(self.parameters()).is_meta:
            return []
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            probe = copy.deepcopy(self).to("cpu", torch.float32).requires_grad_()
            probe.is_batch_norm_frozen = True
            probe.train()  # In eval mode, some models cache tensors that they derive from parameters.
            features = probe(probe.embedding(torch.zeros(1, 3, *self._get_probe_size())), levels)
        used_parameters = _find_graph_leaves(features.intermediates)
        return [name for name, parameter in probe.model.named_parameters() if parameter not in used_parameters]

    def _get_probe_size(self) -> Sequence[int]:
        """A small (height, width) that the model accepts."""
        return self.tile_size or (2 * self.size_divisor, 3 * self.size_divisor)

    def forward(self, embedded: Tensor, levels: Sequence[int] = (), pooled_only: bool = False) -> Features:
        if self.tile_size is None:
            return self._run_model(embedded, levels)
        return self._run_in_tiles(embedded, levels, self.tile_size)

    def get_size_overrides(self, grid: Sequence[int]) -> dict[str, Any]:
        """The model's attributes, by dotted name, that depend on the embedding's (h, w) `grid`."""
        return {}

    def _run_model(self, embedded: Tensor, levels: Sequence[int]) -> Features:
        size = [length * self.stem_stride for length in embedded.shape[2:]]
        overrides = self.get_size_overrides(embedded.shape[2:])
        overrides[self.embedding_name] = _Constant(embedded)
        if self.grad_checkpointing and torch.is_grad_enabled():
            for name in self.block_names:
                overrides[f"{name}.forward"] = partial(_forward_checkpointed, self.model.get_submodule(name))
        model = override_attributes(self.model, overrides)
        placeholder = embedded.new_zeros(()).expand(embedded.shape[0], 3, *size)  # The model reads only its shape.
        indices = sorted(set(levels))
        if indices:
            final, feature_maps = model.forward_intermediates(placeholder, indices=indices, stop_early=False)
        else:
            final, feature_maps = model.forward_features(placeholder), []
        return Features(
            model.forward_head(final, pre_logits=True),
            self._convert_to_map(final, size),
            [feature_maps[indices.index(level)] for level in levels],
        )

    def _convert_to_map(self, final: Tensor, size: Sequence[int]) -> Tensor:
        """The output of `forward_features` for an input of (H, W) `size`, as (B, C, h, w)."""
        if final.ndim == 4:
            return final.permute(0, 3, 1, 2) if getattr(self.model, "output_fmt", None) == "NHWC" else final
        height, width = (length // self.size_divisor for length in size)
        patch_tokens = final[:, -height * width :]  # Prefix tokens come first.
        return patch_tokens.unflatten(1, (height, width)).permute(0, 3, 1, 2)

    def _run_in_tiles(self, embedded: Tensor, levels: Sequence[int], tile_size: Sequence[int]) -> Features:
        """Pads at the bottom and right to whole tiles, and runs each separately, which keeps the strides."""
        batch_size, _, height, width = embedded.shape
        tile_height, tile_width = (length // self.stem_stride for length in tile_size)
        row_count = divide_rounding_up(height, tile_height)
        column_count = divide_rounding_up(width, tile_width)
        padded = F.pad(embedded, (0, column_count * tile_width - width, 0, row_count * tile_height - height))
        tiles = padded.unflatten(3, (column_count, tile_width)).unflatten(2, (row_count, tile_height))
        pooled, final, intermediates = self._run_model(tiles.permute(0, 2, 4, 1, 3, 5).flatten(0, 2), levels)

        def join_tiles(feature_maps: Tensor) -> Tensor:
            """(B · rows · columns, C, tile height, tile width) to (B, C, h, w), without the padding."""
            joined = feature_maps.unflatten(0, (batch_size, row_count, column_count)).permute(0, 3, 1, 4, 2, 5)
            map_height = height * feature_maps.shape[2] // tile_height
            map_width = width * feature_maps.shape[3] // tile_width
            return joined.flatten(4, 5).flatten(2, 3)[..., :map_height, :map_width]

        # Each tile's pooled output is weighted by its fraction of the unpadded area.
        areas = F.pad(torch.ones_like(embedded[:1, 0]), (0, padded.shape[3] - width, 0, padded.shape[2] - height))
        weights = areas.view(row_count, tile_height, column_count, tile_width).sum((1, 3)) / (height * width)
        pooled = (pooled.unflatten(0, (batch_size, -1)) * weights.view(-1, 1)).sum(1)
        return Features(pooled, join_tiles(final), [join_tiles(feature_maps) for feature_maps in intermediates])

    @torch.no_grad()
    def check_outputs(self) -> None:
        """Raise an `InputError` unless the adapter reproduces the model and its maps have the declared shapes."""
        height, width = self._get_probe_size()
        parameter = next(self.parameters())
        image = torch.randn(1, 3, height, width, generator=torch.Generator().manual_seed(0), device="cpu").to(parameter)
        was_training = self.training
        self.eval()
        try:
            embedded = self.embedding(image)
            pooled, final, intermediates = self(embedded, range(len(self.levels)))
            expected = override_attributes(self.model, self.get_size_overrides(embedded.shape[2:]))(image)
        except Exception as error:  # A model may assert or fail in any operator.
            raise InputError(f"it fails on a {height}×{width} input ({get_first_line(error)})") from error
        finally:
            self.train(was_training)
        final_level = self.levels[-1] | {"num_chs": self.num_features}
        for level, feature_map in zip([*self.levels, final_level], [*intermediates, final], strict=False):
            shape = (level["num_chs"], height / level["reduction"], width / level["reduction"])
            require(
                feature_map.shape[1:] == shape,
                f"a {height}×{width} input gives a map of shape {tuple(feature_map.shape[1:])}, which does not match "
                f"the declared {level['num_chs']} channels at stride {level['reduction']}",
            )
        require(
            pooled.shape == (1, self.head_hidden_size)
            and (pooled - expected).norm() <= MAX_RELATIVE_ERROR * expected.norm(),
            f"its output does not depend on the image through {self.embedding_name} alone",
        )


class HieraBackbone(TimmBackbone):
    """timm's Hiera fixes its token grid at construction. Here it follows the input, as for a ViT."""

    def get_size_overrides(self, grid: Sequence[int]) -> dict[str, Any]:
        model = self.model
        native_grid = model.tokens_spatial_shape

        def rescale_size(size: Sequence[int]) -> list[int]:
            return [length // (native // old) for length, native, old in zip(grid, native_grid, size, strict=True)]

        schedule = model.reroll.schedule
        overrides = {
            "mask_spatial_shape": rescale_size(model.mask_spatial_shape),
            "unroll.size": list(grid),
            "reroll.schedule": {index: (strides, rescale_size(size)) for index, (strides, size) in schedule.items()},
        }
        if model.pos_embed_win is None:  # Otherwise timm resamples it to `mask_spatial_shape`.
            positions = model.pos_embed.mT.unflatten(2, native_grid)
            overrides["pos_embed"] = F.interpolate(positions, tuple(grid), mode="bicubic").flatten(2).mT
        return overrides


class _Constant(nn.Module):
    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self.output = output

    def forward(self, _image: Tensor) -> Tensor:
        return self.output


def _forward_checkpointed(block: nn.Module, *arguments: Any, **options: Any) -> Any:
    """Replaces `block.forward`, so the block's hooks run once, outside the checkpoint."""
    # DenseNet appends to its list of feature maps after the call, which would change the recomputation's input.
    snapshots = [list(argument) if isinstance(argument, list) else argument for argument in arguments]
    return run_checkpointed(block, partial(block.forward, **options), *snapshots)


def _find_graph_leaves(outputs: Sequence[Tensor]) -> set[Tensor]:
    """The tensors that a backward pass from `outputs` would give a gradient."""
    visited_nodes = set()
    pending_nodes: list[Any] = [output.grad_fn for output in outputs]
    while pending_nodes:
        node = pending_nodes.pop()
        if node is not None and node not in visited_nodes:
            visited_nodes.add(node)
            pending_nodes.extend(next_node for next_node, _ in node.next_functions)
    return {node.variable for node in visited_nodes if hasattr(node, "variable")}


def _is_colour_convolution(module: nn.Module | None) -> TypeGuard[nn.Conv2d]:
    return isinstance(module, nn.Conv2d) and module.in_channels == 3


def _is_within(name: str, parent_name: str) -> bool:
    return f"{name}.".startswith(f"{parent_name}.")


def _find_block_names(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The dotted names of the repeated units: the composite children of containers, but not stages of such units."""
    for name, child in module.named_children():
        if name == "head" or not any(True for _ in child.parameters()):
            continue
        if _is_container(child) or any(_is_container(getattr(child, key, None)) for key in ("blocks", "layers")):
            yield from _find_block_names(child, f"{prefix}{name}.")
        elif prefix and _is_composite(child):
            yield prefix + name


def _is_composite(module: nn.Module) -> bool:
    return any(True for child in module.children() for _ in child.parameters())


def _is_container(module: nn.Module | None) -> bool:
    is_sequence = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    return module is not None and is_sequence and any(map(_is_composite, module.children()))
