"""What a job holds of each device: the driver's word, and the job's own as far as it can be trusted."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from devwatch.model import Reading
from devwatch.processes.job import LiveJob
from devwatch.sources.gpu import visibility


class AllocatorStats(NamedTuple):
    """A job's allocators' figures, by pool."""

    basis: object  # what they were worked out from
    pools: set[str]  # that the job can see, or says that it uses
    reserved: Counter[str]
    cached: Counter[str]
    failed_allocations: Counter[str]


NO_STATS = AllocatorStats(None, set(), Counter(), Counter(), Counter())


def stats_of(job: LiveJob, devices: Sequence[Reading], earlier: AllocatorStats) -> AllocatorStats:
    """They are worked out again only after a new message, so the limit on messages bounds the cost."""
    # A process uses no more devices than there are.
    figures = [figure for peer in job.agents for figure in peer.state.devices[: len(devices)]]
    basis = figures, [(device.source, device.pool, device.total) for device in devices]
    if basis == earlier.basis:
        return earlier
    pools = {device.pool for device in visibility.visible(devices, job.environ)}
    claims = AllocatorStats(basis, pools, Counter(), Counter(), Counter())
    for figure in figures:
        if "allocated" in figure and (device := visibility.match(figure, devices, job.environ)):
            reserved = min(figure.get("reserved", 0), device.total or 0)
            claims.pools.add(device.pool)
            claims.reserved[device.pool] += reserved
            claims.cached[device.pool] += max(0, reserved - figure["allocated"])
            claims.failed_allocations[device.pool] += figure.get("retries") or 0
    return claims


def device_use(job: LiveJob, device: Reading, claims: AllocatorStats, held: int | None) -> int | None:
    """Blame rests on this, and one job's false figure would move it onto another."""
    claimed = claims.reserved.get(device.pool) if job.is_trusted else None
    if device.processes is None:
        return held if claimed is None and device.shares_host else claimed
    # The driver's PIDs may be another namespace's, and torch does not count the context, so the larger stands.
    return max(sum(device.processes.get(pid) or 0 for pid in job.tree.members), claimed or 0)
