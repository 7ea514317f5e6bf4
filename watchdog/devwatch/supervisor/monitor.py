"""The sampling loop: sample, decide, hand the decisions on, and sleep for as long as the headroom allows."""

import time
from collections.abc import Callable

from devwatch.config.schema import Config
from devwatch.model import Decision, Emit, Reading, Sample
from devwatch.outputs.views import reading_view
from devwatch.policy import engine, pacing
from devwatch.processes.registry import JobRegistry
from devwatch.supervisor.nap import Nap
from devwatch.supervisor.sampler import Sampler

Observer = Callable[[Sample, engine.State], None]


class Monitor:
    def __init__(self, config: Config, sampler: Sampler, registry: JobRegistry, emit: Emit) -> None:
        self.config = config
        self.state: engine.State = {}
        self.sample = Sample(time.monotonic(), ())
        self.pace = pacing.pace(self.state, self.sample.time, config.interval)
        self.lag = 0.0  # how late the last sample was
        self.longest_gap = float("inf")
        self.on_decision: Callable[[Decision], None] = lambda _decision: None
        self.observers: list[Observer] = []  # called with each sample; they must not block
        self._sampler, self._registry, self._emit = sampler, registry, emit
        self._lost: set[tuple[str, str]] = set()
        self._nap = Nap()

    async def run(self) -> None:
        while True:
            self.look()
            await self._rest()
            if self.lag > engine.BLIND_SECONDS:
                self._emit("sampling_gap", "warning", seconds=round(self.lag, 3))

    def wake(self) -> None:
        self._nap.end()

    def look_afresh(self) -> None:
        self._sampler.expire_estimates()
        self.look()

    def look(self) -> None:
        sample = self.sample = self._sampler.sample(
            self._registry.jobs.values(), hurried=self.pace.is_pressing
        )
        self.state, decisions = engine.step(self.state, self.config, sample)
        self.pace = pacing.pace(self.state, sample.time, min(self.config.interval, self.longest_gap))
        self._registry.hurry(hurried=self.pace.is_pressing)
        for reading in sample.readings:
            self._note_health(reading)
            if self.config.log_level == "debug":
                self._emit("sample", "debug", **reading_view(reading, sample.fractions))
        for observer in self.observers:
            observer(sample, self.state)
        for decision in decisions:
            self.on_decision(decision)

    async def _rest(self) -> None:
        """Until the next sample is due, a glance brings news, or somebody wakes us."""
        due = time.monotonic() + self.pace.gap
        while True:
            until = min(due, time.monotonic() + self.pace.glance_gap)
            was_woken = await self._nap.take(until - time.monotonic())
            self.lag = max(0.0, time.monotonic() - until)
            if was_woken or until + self.lag >= due:
                return
            floors = self.pace.floors
            glance = self._sampler.glance(self._registry.jobs.values(), {kind for kind, _ in floors})
            if pacing.is_news(floors, glance):
                return

    def _note_health(self, reading: Reading) -> None:
        # A device that has never answered has no UUID yet, so its name identifies it.
        key = reading.source, "" if reading.is_device else reading.pool
        if reading.free is None and key not in self._lost:
            has_ended = reading.kind == "job" and not any(
                job.is_running for job in self._registry.jobs.values()
            )
            if not has_ended:
                self._lost.add(key)
                self._emit(
                    "source_lost", "warning", source=reading.source, pool=reading.pool, reason=reading.reason
                )
        elif reading.free is not None and key in self._lost:
            self._lost.remove(key)
            self._emit("source_restored", source=reading.source, pool=reading.pool)
