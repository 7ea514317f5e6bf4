"""The Prometheus metrics, computed when they are scraped.

No label holds a PID, a user or a command line. None is named `job` or `instance`, which Prometheus reserves.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import Histogram, Metric, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from devwatch import __version__, limits
from devwatch.model import Reading
from devwatch.outputs.metrics import Metrics
from devwatch.policy import engine
from devwatch.text import printable

LAG_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5)

Series = Mapping[Any, float | None]  # keyed by a tuple of label values; None is left out


class Collector:
    def __init__(self, metrics: Metrics) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._metrics = metrics
        self._lag = Histogram(
            "devwatch_loop_lag_seconds", "How late samples were.", buckets=LAG_BUCKETS, registry=None
        )
        metrics.on_lag = self._lag.observe

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._pools()
        yield from self._jobs()
        yield from self._policy()
        yield from self._health()

    def _pools(self) -> Iterator[Metric]:
        def usable(reading: Reading) -> int | None:
            return limits.usable(reading, limits.fraction_for(reading.kind, self._metrics.sample.fractions))

        def seconds_left(reading: Reading) -> float | None:
            current = engine.state_of(self._metrics.state, reading)
            return current.pool.seconds_left if current and reading.free is not None else None

        for name, help_text, value_of in (
            ("source_up", "Whether the pool could be read.", lambda r: r.free is not None),
            ("pool_size_bytes", "The size of the pool.", lambda r: r.total),
            ("pool_free_bytes", "What is free in the pool.", lambda r: r.free),
            ("pool_usable_bytes", "What is free under devwatch's env limit.", usable),
            ("pool_time_left_seconds", "Until the pool runs out; absent unless it is falling.", seconds_left),
        ):
            series = {_pool_labels(reading): value_of(reading) for reading in self._metrics.sample.readings}
            yield _family("gauge", name, help_text, ("source", "pool"), series)

    def _jobs(self) -> Iterator[Metric]:
        counts = Counter({(selector.name,): 0 for selector in self._metrics.config.jobs} | {("",): 0})
        used: Counter[tuple[str, ...]] = Counter()
        shown = {r.pool: r.source for r in self._metrics.sample.readings if r.is_device or r.kind == "host"}
        for job in self._metrics.sample.jobs:
            counts[job.selector or "",] += 1
            for pool in job.use.keys() & shown.keys():
                if (use := job.use[pool]) is not None:
                    used[job.selector or "", shown[pool]] += use
        yield _family("gauge", "jobs", "Jobs, by the [[job]] table that selects them.", ("selector",), counts)
        yield _family("gauge", "jobs_memory_bytes", "What those jobs hold.", ("selector", "source"), used)

    def _policy(self) -> Iterator[Metric]:
        active = {
            (watch.rule.name, *_pool_labels(reading)): timer.active
            for reading in self._metrics.sample.readings
            if (current := engine.state_of(self._metrics.state, reading))
            for watch, timer in zip(current.watches, current.timers, strict=True)
        }
        firings = {(rule.name,): self._metrics.firings[rule.name] for rule in self._metrics.config.rules}
        labels = ("rule", "source", "pool")
        yield _family("gauge", "rule_active", "Whether the rule has fired and not cleared.", labels, active)
        yield _family("counter", "rule_firings", "Times that the rule fired.", ("rule",), firings)
        yield _family(
            "counter", "actions", "Actions that ended.", ("action", "outcome"), self._metrics.actions
        )
        yield _family(
            "counter", "freed_bytes", "What the jobs say that actions freed.", (), {(): self._metrics.freed}
        )

    def _health(self) -> Iterator[Metric]:
        yield _family("gauge", "build_info", "The version of devwatch.", ("version",), {(__version__,): 1})
        yield _family(
            "counter", "config_reloads", "Reloads of the config.", ("outcome",), self._metrics.reloads
        )
        for name, help_text, value in (
            ("config_applied", "0 while the config file is rejected.", self._metrics.config_is_applied),
            ("dry_run", "Whether actions are only logged.", self._metrics.config.dry_run),
            ("sample_age_seconds", "Since the last sample.", time.monotonic() - self._metrics.sample.time),
        ):
            yield _family("gauge", name, help_text, (), {(): value})
        yield from self._lag.collect()


def _pool_labels(reading: Reading) -> tuple[str, str]:
    return reading.source, "job" if reading.kind == "job" else reading.pool  # a job's pool name has a PID


def _family(kind: str, name: str, help_text: str, labels: tuple[str, ...], series: Series) -> Metric:
    family = (CounterMetricFamily if kind == "counter" else GaugeMetricFamily)(
        f"devwatch_{name}", help_text, labels=labels
    )
    for values, number in series.items():
        if number is not None:
            family.add_metric([printable(value) for value in values], number)
    return family
