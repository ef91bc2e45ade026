"""Mixed precision."""

import torch

from rgbd_ssl.errors import require


def resolve_precision(requested: str | None, on_cpu: bool, bf16_on_cpu: bool) -> str:
    """`requested`, or by default 16 bits on a GPU. With `bf16_on_cpu`, also on a CPU that has bf16 instructions."""
    require(not (on_cpu and requested == "fp16"), "train.precision fp16 needs a GPU. Set it to bf16 or no.")
    if requested is not None:
        return requested
    if not on_cpu:
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    capabilities = torch.cpu.get_capabilities()
    has_bf16 = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return "bf16" if bf16_on_cpu and has_bf16 else "no"


def disable_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)
