"""Queries about this machine: CPU, GPU, Jetson board, peak memory and cache directory."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

SYSTEM_ROOT = Path("/")
_MAX_THREADS = 8  # at this network's size, more threads only add synchronisation overhead


def count_available_cores() -> int:
    """Return the number of logical cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_thread_count() -> int:
    """Return the size for a thread pool: one thread for each available core, up to a limit."""
    return min(count_available_cores(), _MAX_THREADS)


def get_cache_directory() -> Path:
    """Return the user's cache directory for Flawline, by the platform's convention. It may not exist yet."""
    from platformdirs import user_cache_path  # only a back end that caches needs it

    return user_cache_path("flawline", appauthor=False)


def get_system_path(name: str) -> Path:
    """Return the path of the system file `name`, which is relative to `SYSTEM_ROOT`."""
    return SYSTEM_ROOT / name


def read_system_value(file: str | Path, pattern: str = r"([^\0\n]+)") -> str | None:
    """Return the first group of `pattern` in the system file `file`, by default its first line, or None if absent."""
    with suppress(OSError):
        if match := re.search(pattern, (SYSTEM_ROOT / file).read_text(errors="replace"), re.MULTILINE):
            return match[1].strip()
    return None


def is_jetson() -> bool:
    """Return whether this machine is an NVIDIA Jetson."""
    return "tegra" in platform.release() or get_system_path("etc/nv_tegra_release").exists()


def has_nvidia_gpu() -> bool:
    """Return whether this machine has an NVIDIA GPU, whether or not its driver works."""
    vendors = get_system_path("sys/class/drm").glob("card*/device/vendor")
    # The last two are those of WSL and Windows.
    driver_files = "dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1", "Windows/System32/nvcuda.dll"
    has_pci_device = any(read_system_value(vendor) == "0x10de" for vendor in vendors)
    return is_jetson() or has_pci_device or any(get_system_path(name).exists() for name in driver_files)


def read_cpu_flags() -> str | None:
    """Return the CPU's feature flags on x86 Linux, and None elsewhere."""
    return read_system_value("proc/cpuinfo", r"^flags\s*:(.+)$")


def has_cpu_bf16() -> bool:
    """Return whether the CPU has bf16 instructions, or True if its flags are unknown."""
    flags = read_cpu_flags()
    return flags is None or "bf16" in flags


def describe_cpu() -> str:
    """Return the CPU's model name and the number of available cores."""
    name = read_system_value("proc/cpuinfo", r"^model name\s*:(.+)$")
    return f"{name or platform.machine()}, {count_available_cores()} cores"


def read_peak_memory_mb() -> float | None:
    """Return this process's peak resident memory in MiB on Linux, and None elsewhere.

    psutil has no peak on Linux, and `getrusage` would report the parent's if that was higher.
    """
    peak_kilobytes = read_system_value("proc/self/status", r"^VmHWM:\s*(\d+) kB$")
    return round(int(peak_kilobytes) / 1024, 1) if peak_kilobytes else None
