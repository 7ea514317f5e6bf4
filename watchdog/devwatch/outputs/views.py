"""Readings and jobs as flat, JSON-ready tables, for `status` and for events."""

from collections.abc import Mapping, Sequence
from typing import Any

from devwatch import limits
from devwatch.model import Job, Reading


def reading_view(
    reading: Reading, fractions: Mapping[str, float], reserved: int | None = None
) -> dict[str, Any]:
    fraction = limits.fraction_for(reading.kind, fractions)
    details = {
        "fraction": fraction,
        "reclaimable": reading.reclaimable or None,
        "pressure": reading.pressure,
        "throttle_at": reading.throttle_at,
        "shares_host": reading.shares_host or None,
        "name": reading.name,
        "reason": reading.reason,
    }
    return {
        "source": reading.source,
        "pool": reading.pool,
        "total": reading.total,
        "free": reading.free,
        "used": reading.used,
        "usable": limits.usable(reading, fraction, reserved),
    } | {key: value for key, value in details.items() if value is not None}


def job_view(job: Job, readings: Sequence[Reading], *, may_signal: bool) -> dict[str, Any]:
    use = {reading.source: job.use[reading.pool] for reading in readings if reading.pool in job.use}
    return {"name": job.name, "pid": job.pid, "may_signal": may_signal, "use": use}
