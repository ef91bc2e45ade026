"""The default device, and what each device type does well. No other package tests a device type."""

import os

import torch

from rgbd_ssl.compat import is_fake_tensor


def get_default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def should_train_on_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true" or not torch.cuda.is_available()


def count_training_gpus() -> int:
    return 0 if should_train_on_cpu() else torch.cuda.device_count()


def prefers_static_shapes(device: torch.device) -> bool:
    """Whether reading a value synchronises `device`, so that masking a computation is cheaper than skipping it."""
    return device.type != "cpu"


def uses_cpu_kernels(device: torch.device) -> bool:
    """Whether our CPU implementations of an operator, and torch's uint8 kernels, apply."""
    return device.type == "cpu"


def get_chunk_size(device: torch.device, cpu_size: int, accelerator_size: int) -> int:
    """A CPU is fastest on chunks that fit its cache, and an accelerator on chunks that fill it."""
    return cpu_size if device.type == "cpu" else accelerator_size


def supports_pinned_memory(device: torch.device) -> bool:
    return device.type == "cuda"


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a CPU tensor without waiting for the device, which a copy from pageable memory would."""
    return (tensor.pin_memory() if supports_pinned_memory(device) else tensor).to(device, non_blocking=True)


def supports_sync_batch_norm(device: torch.device) -> bool:
    return device.type == "cuda"


def can_read_values(tensor: torch.Tensor) -> bool:
    """False for a meta or fake tensor, and while a CUDA graph is being captured."""
    if tensor.is_meta or is_fake_tensor(tensor):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU's generator and that of `device`; `torch.manual_seed` would seed every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
