"""What Prometheus is told. Sampling only counts; the metrics are worked out when they are scraped.

No label holds a PID, a user or a command line, and none is named `job` or `instance`, which are Prometheus's.
"""

from __future__ import annotations

import bisect
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, get_args

from devwatch import __version__, limits
from devwatch.config.schema import ACTIONS, Config
from devwatch.model import Event, Outcome, Reading, Sample
from devwatch.policy import engine
from devwatch.text import printable

if TYPE_CHECKING:
    from prometheus_client import Metric

LAG_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, float("inf"))

Series = Mapping[Any, float | None]  # by a tuple of the labels' values; what is unknown is left out


class Metrics:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._sample = Sample(time.monotonic(), ())
        self._state: engine.State = {}
        # A counter that first appears at 1 shows no increase, so each begins at 0.
        self._actions = Counter(dict.fromkeys(itertools.product(ACTIONS, get_args(Outcome)), 0))
        self._reloads = Counter({("applied",): 0, ("rejected",): 0})
        self._firings: Counter[str] = Counter()
        self._freed = 0
        self._config_is_applied = True
        self._lags, self._lag_sum = [0] * len(LAG_BUCKETS), 0.0

    def observe(self, config: Config, sample: Sample, state: engine.State, lag: float) -> None:
        self._config, self._sample, self._state = config, sample, state
        self._lags[bisect.bisect_left(LAG_BUCKETS, lag)] += 1
        self._lag_sum += lag

    def hear(self, event: Event) -> None:
        fields = event.fields
        if event.name == "action_finished":
            if (key := (fields.get("action"), fields.get("outcome"))) in self._actions:
                self._actions[key] += 1
                self._freed += fields.get("freed_bytes", 0)
        elif event.name == "rule_fired":
            self._firings[fields.get("rule", "")] += 1
        elif event.name in ("config_reloaded", "config_rejected"):
            self._config_is_applied = event.name == "config_reloaded"
            self._reloads["applied" if self._config_is_applied else "rejected",] += 1

    def collect(self) -> Iterator[Metric]:
        """As prometheus_client asks of a collector."""
        yield from self._pools()
        yield from self._jobs()
        yield from self._policy()
        yield from self._health()

    def _pools(self) -> Iterator[Metric]:
        def usable(reading: Reading) -> int | None:
            return limits.usable(reading, limits.fraction_for(reading.kind, self._sample.fractions))

        def seconds_left(reading: Reading) -> float | None:
            current = engine.state_of(self._state, reading)
            return current.pool.seconds_left if current and reading.free is not None else None

        for name, meaning, figure in (
            ("source_up", "Whether the pool could be read.", lambda r: r.free is not None),
            ("pool_size_bytes", "The size of the pool.", lambda r: r.total),
            ("pool_free_bytes", "What is free in the pool.", lambda r: r.free),
            ("pool_usable_bytes", "What is free under devwatch's env limit.", usable),
            ("pool_time_left_seconds", "Until the pool runs out; absent unless it is falling.", seconds_left),
        ):
            series = {_pool_labels(reading): figure(reading) for reading in self._sample.readings}
            yield _family("gauge", name, meaning, ("source", "pool"), series)

    def _jobs(self) -> Iterator[Metric]:
        counts = Counter({(selector.name,): 0 for selector in self._config.jobs} | {("",): 0})
        held: Counter[tuple[str, ...]] = Counter()
        shown = {r.pool: r.source for r in self._sample.readings if r.is_device or r.kind == "host"}
        for job in self._sample.jobs:
            counts[job.selector or "",] += 1
            for pool in job.use.keys() & shown.keys():
                if (use := job.use[pool]) is not None:
                    held[job.selector or "", shown[pool]] += use
        yield _family("gauge", "jobs", "Jobs, by the [[job]] table that selects them.", ("selector",), counts)
        yield _family("gauge", "jobs_memory_bytes", "What those jobs hold.", ("selector", "source"), held)

    def _policy(self) -> Iterator[Metric]:
        active = {
            (watch.rule.name, *_pool_labels(reading)): timer.active
            for reading in self._sample.readings
            if (current := engine.state_of(self._state, reading))
            for watch, timer in zip(current.watches, current.timers, strict=True)
        }
        firings = {(rule.name,): self._firings[rule.name] for rule in self._config.rules}
        labels = ("rule", "source", "pool")
        yield _family("gauge", "rule_active", "Whether the rule has fired and not cleared.", labels, active)
        yield _family("counter", "rule_firings", "Times that the rule fired.", ("rule",), firings)
        yield _family("counter", "actions", "Actions that ended.", ("action", "outcome"), self._actions)
        yield _family(
            "counter", "freed_bytes", "What the jobs say that actions freed.", (), {(): self._freed}
        )

    def _health(self) -> Iterator[Metric]:
        from prometheus_client.core import HistogramMetricFamily

        yield _family("gauge", "build_info", "The version of devwatch.", ("version",), {(__version__,): 1})
        yield _family("counter", "config_reloads", "Reloads of the config.", ("outcome",), self._reloads)
        for name, meaning, value in (
            ("config_applied", "0 while the config file is rejected.", self._config_is_applied),
            ("dry_run", "Whether actions are only logged.", self._config.dry_run),
            ("sample_age_seconds", "Since the last sample.", time.monotonic() - self._sample.time),
        ):
            yield _family("gauge", name, meaning, (), {(): value})
        bounds = [str(bound).replace("inf", "+Inf") for bound in LAG_BUCKETS]
        buckets = list(zip(bounds, itertools.accumulate(self._lags), strict=True))
        yield HistogramMetricFamily(
            "devwatch_loop_lag_seconds", "How late samples were.", buckets, self._lag_sum
        )


def _pool_labels(reading: Reading) -> tuple[str, str]:
    return reading.source, "job" if reading.kind == "job" else reading.pool  # that pool's name holds a PID


def _family(kind: str, name: str, meaning: str, labels: tuple[str, ...], series: Series) -> Metric:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    family = (CounterMetricFamily if kind == "counter" else GaugeMetricFamily)(
        f"devwatch_{name}", meaning, labels=labels
    )
    for values, number in series.items():
        if number is not None:
            family.add_metric([printable(value) for value in values], number)
    return family
