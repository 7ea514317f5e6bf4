"""The env limits (`XPU_MEMORY_FRACTION` and its kin): headroom kept in a pool, not an allocator cap."""

from __future__ import annotations

from collections.abc import Mapping

from devwatch.errors import UserError
from devwatch.model import Reading

# For each kind of source, the variables that limit it. The first that is set wins.
VARIABLES = {
    "host": ("CPU_MEMORY_FRACTION",),
    "cgroup": ("CPU_MEMORY_FRACTION",),
    "cuda": ("CUDA_MEMORY_FRACTION",),
    "rocm": ("ROCM_MEMORY_FRACTION", "CUDA_MEMORY_FRACTION"),
    "xpu": ("XPU_MEMORY_FRACTION",),
    "mps": ("MPS_MEMORY_FRACTION",),
}
NAMES = sorted({name for names in VARIABLES.values() for name in names})
XPU_ALLOCATABLE = 0.9  # the share of an Intel device that the allocator can count on


def read_fractions(environ: Mapping[str, str]) -> dict[str, float]:
    """The limits set in `environ`, by variable. An empty variable is unset."""
    return {name: parse_fraction(name, environ[name]) for name in NAMES if environ.get(name, "").strip()}


def parse_fraction(name: str, value: str | float) -> float:
    problem = f"{name}={value!r} is not a fraction above 0 and at most 1"
    try:
        fraction = float(value)
    except ValueError:
        raise UserError(f"{problem}; write it like 0.8") from None
    if 0 < fraction <= 1:
        return fraction
    hint = f"for {fraction:g}% write {fraction / 100:g}" if 1 < fraction <= 100 else "write it like 0.8"
    raise UserError(f"{problem}; {hint}")


def fraction_for(kind: str, fractions: Mapping[str, float]) -> float | None:
    return next((fractions[name] for name in VARIABLES.get(kind, ()) if name in fractions), None)


def allowance(kind: str, total: int, fraction: float) -> float:
    """How much of a pool the limit lets be used."""
    return total * XPU_ALLOCATABLE * fraction if kind == "xpu" else total * fraction


def usable(reading: Reading, fraction: float | None, reserved: int | None = None) -> int | None:
    """What is left under the limit. Outside a job, an Intel device's used bytes stand for `reserved`."""
    fraction = fraction or 1.0
    if reading.total is None:
        return None
    if reading.kind == "xpu":
        taken = reading.used if reserved is None else reserved
        return None if taken is None else max(0, int(allowance("xpu", reading.total, fraction) - taken))
    if reading.free is None:
        return None
    return max(0, int(reading.free - (1 - fraction) * reading.total))
