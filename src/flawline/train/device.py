"""Where training runs: the device, its precision, and the other processes under torchrun."""

import ctypes
import logging
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from flawline.artifacts.run_directory import RunDirectory
from flawline.train.depthwise_backward import FastDepthwiseBackward
from flawline.utils.errors import FlawlineError
from flawline.utils.memory import is_out_of_memory, limit_memory
from flawline.utils.system_info import has_nvidia_gpu

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Parameter numbers of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class DeviceContext:
    """This process's device and autocast precision, and its rank among `world_size` processes."""

    device: torch.device
    precision: torch.dtype
    rank: int = 0
    world_size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the one process that logs and writes files."""
        return self.rank == 0

    @property
    def supports_cuda_graphs(self) -> bool:
        """Whether a step can run as a CUDA graph. FP16's gradient scaler would synchronise in the middle of it."""
        return self.device.type == "cuda" and self.precision != torch.float16 and self.world_size == 1

    @contextmanager
    def enable_autocast(self) -> Iterator[None]:
        """Run the enclosed forward pass in `precision`."""
        with ExitStack() as stack:
            stack.enter_context(torch.autocast(self.device.type, self.precision, self.precision != torch.float32))
            if self.device.type == "cpu" and self.precision == torch.bfloat16:
                stack.enter_context(FastDepthwiseBackward())
            yield

    def run_on_rank_zero(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and return its result or raise its error on every rank."""
        if self.world_size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.is_rank_zero:
            try:
                outcome[0] = action()
            except Exception as error:
                if not (isinstance(error, FlawlineError | OSError) or is_out_of_memory(error)):
                    raise
                outcome[0] = error
        distributed.broadcast_object_list(outcome, device=torch.device("cpu"))
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    @contextmanager
    def lock_run(self, run: RunDirectory) -> Iterator[None]:
        """Hold the lock of `run` on rank 0, on behalf of all ranks."""
        with ExitStack() as stack:

            def acquire_lock() -> None:
                """Acquire the lock, and return nothing, since a result would be pickled for the other ranks."""
                stack.enter_context(run.acquire_lock())

            self.run_on_rank_zero(acquire_lock)
            yield

    def __str__(self) -> str:
        """Return a description such as "2 × CPU in bfloat16"."""
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        if self.world_size > 1:
            name = f"{self.world_size} × {name}"
        return f"{name} in {str(self.precision).removeprefix('torch.')}"


@contextmanager
def open_device_context(name: str) -> Iterator[DeviceContext]:
    """Prepare the device `name` (auto, cpu, cuda or cuda:N) and any torchrun process group for training."""
    process_count = int(os.environ.get("WORLD_SIZE", 1))
    device = _choose_device(name, process_count)
    with ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_device(device)
            # No step can be captured on the default stream, nor one whose weights were traced there for pruning.
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            precision = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        else:
            precision = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
            torch.set_flush_denormal(True)
            stack.callback(torch.set_flush_denormal, False)
            _keep_freed_memory()
            stack.enter_context(limit_memory(int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
        if process_count > 1 and not distributed.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, timeout=timedelta(hours=2))
            stack.callback(distributed.destroy_process_group)
        yield DeviceContext(device, precision, int(os.environ.get("RANK", 0)), process_count)


def _choose_device(name: str, process_count: int) -> torch.device:
    """Return the device that `name` means for this process, which is one of `process_count`."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu" and has_nvidia_gpu():
            logger.warning("Training on the CPU, because PyTorch cannot use this machine's GPU. Run `flawline doctor`.")
    if name == "cpu":
        return torch.device("cpu")
    index_text = name.removeprefix("cuda:")
    if name != "cuda" and not index_text.isdecimal():
        raise FlawlineError(f"`device` '{name}' is not known. Choose from: auto, cpu, cuda, cuda:N.")
    if name != "cuda" and process_count > 1:
        raise FlawlineError(f"`device` {name} would put every process on one GPU. Under torchrun, use `device` cuda.")
    index = int(os.environ.get("LOCAL_RANK", 0) if name == "cuda" else index_text)
    if index >= torch.cuda.device_count():
        raise FlawlineError(
            f"`device` {name}: PyTorch sees {torch.cuda.device_count()} CUDA GPUs. Check nvidia-smi, or use "
            "`device` cpu."
        )
    return torch.device("cuda", index)


def _keep_freed_memory() -> None:
    """Stop glibc from returning large tensors to the kernel: the page faults on reuse cost a fifth of a step."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
