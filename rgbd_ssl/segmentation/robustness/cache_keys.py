"""Digests of everything that a cached robustness result depends on."""

import hashlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from rgbd_ssl.compat import has_hooks
from rgbd_ssl.segmentation.robustness.candidates import Candidate
from rgbd_ssl.segmentation.robustness.samples import Sample
from rgbd_ssl.segmentation.segmenter import Segmenter

CACHEABLE_PACKAGES = ("rgbd_ssl", "timm", "torch", "torchvision", "transformers")


def hash_candidate(candidate: Candidate) -> str | None:
    """None disables caching, for a model whose config and weights do not determine its outputs."""
    model = candidate.model
    if candidate.cache_key is not None:
        return repr((candidate.name, candidate.cache_key, candidate.inputs))
    if not isinstance(model, Segmenter) or any(map(_is_customised, model.modules())):
        return None
    configs = [getattr(module, "config", None) for module in model.modules()]
    return _hash_values([candidate.inputs, model, configs, *model.parameters(), *model.buffers()])


def hash_samples(samples: Sequence[Sample]) -> str:
    """Hashes the decoded tensors, so the digest covers the depth unit, the class mapping and the input size."""
    return _hash_values(
        value
        for index, frame, targets in samples
        for value in (index, frame.rgb, frame.depth, frame.intrinsics, *(target.labels for target in targets))
    )


def _is_customised(module: nn.Module) -> bool:
    """Whether the outputs may depend on more than the weights and the config."""
    return bool(
        type(module).__module__.partition(".")[0] not in CACHEABLE_PACKAGES
        or module.training
        or has_hooks(module)
        or any(callable(getattr(type(module), name, None)) for name in vars(module))
    )


def _hash_values(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            digest.update(repr((value.dtype, value.shape)).encode())
            digest.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            digest.update(repr(value).encode())
    return digest.hexdigest()
