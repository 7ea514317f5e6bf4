"""Which vendors' drivers this machine has, told without loading any. Each answer is why not, or None."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from devwatch.sources.gpu import drm
from devwatch.sources.kernel_files import ROOT, read_optional

NVML = "libnvidia-ml.so.1"
LEVEL_ZERO = "libze_loader.so.1"
KFD = "sys/class/kfd/kfd"
# The usual module, its device in a sandbox with no /proc/driver, Jetson's module, and WSL.
_NVIDIA_SIGNS = ("proc/driver/nvidia/version", "dev/nvidiactl", "sys/module/nvgpu", f"usr/lib/wsl/lib/{NVML}")


def why_no_nvidia(root: Path) -> str | None:
    if root == ROOT and _on_library_path(NVML):
        return None
    if not any(os.access(root / sign, os.F_OK) for sign in _NVIDIA_SIGNS):
        return "NVIDIA's kernel driver is not loaded"
    if not _is_installed(NVML):
        return f"{NVML} is missing; install the driver's utilities, or start the container with --gpus"
    return None


def why_no_amd(root: Path) -> str | None:
    if os.access(root / KFD, os.F_OK) or drm.cards(root, "amdgpu"):
        return None
    return "no device uses the amdgpu kernel driver"


def why_no_intel(root: Path) -> str | None:
    if root == ROOT and _on_library_path(LEVEL_ZERO):
        return None
    if not drm.cards(root, "i915", "xe"):
        return "no device uses the i915 or xe kernel driver"
    if not _is_installed(LEVEL_ZERO):
        return f"{LEVEL_ZERO} is missing; install Level Zero's loader and Intel's compute runtime"
    return None


def why_no_apple(root: Path) -> str | None:
    if root == ROOT and (sys.platform, os.uname().machine) == ("darwin", "arm64"):
        return None
    return "this is not a Mac with Apple silicon"


def _on_library_path(library: str) -> bool:
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    return any(os.access(f"{folder}/{library}", os.F_OK) for folder in folders)


def _is_installed(library: str) -> bool:
    return _on_library_path(library) or library.encode() in read_optional("/etc/ld.so.cache")
