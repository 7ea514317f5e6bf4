"""Which plots a report has, and what is on each."""

from collections.abc import Callable, Iterator

from devwatch.config.schema import Config
from devwatch.incidents import phrases
from devwatch.incidents.case import Case
from devwatch.incidents.charts import Chart
from devwatch.incidents.entries import SampleEntry
from devwatch.incidents.growth import Point
from devwatch.model import Reading
from devwatch.policy import conditions
from devwatch.text import format_bytes

CLOSE_UP_SECONDS = 120.0
MARGIN = 1.04  # right of the last sample, for a forecast to point into
MOST_POOLS, MOST_MARKS, MOST_FORECASTS, MOST_NAMED_PROCESSES = 12, 60, 8, 5
_ROLE_NAMES = {"trainer": "trainer", "worker": "loader worker", "other": "process"}


class Plots:
    def __init__(self, case: Case, config: Config | None) -> None:
        self._case, self._config = case, config
        self._zero = case.record.header.time
        self._samples = case.record.samples
        self._whole = 0.0, max(case.record.end - self._zero, 0.1) * MARGIN
        self._readings = {r.pool: r for s in self._samples for r in s.sample.readings if r.total and r.used}

    def main(self) -> Iterator[Chart]:
        """The pool in question, close up too if the run was long, and the job's processes."""
        if reading := self._case.reading:
            yield self._pool(reading, self._whole)
            if self._whole[1] > 5 * CLOSE_UP_SECONDS:
                end = self._case.time - self._zero + CLOSE_UP_SECONDS / 8
                close_up = self._pool(reading, (end - CLOSE_UP_SECONDS, end))
                close_up.title += ", close up"
                yield close_up
        if self._case.job_id:
            yield self._processes(self._case.job_id)

    def other_pools(self) -> list[Chart]:
        own = self._case.job.use if self._case.job else self._readings
        others = [r for pool, r in self._readings.items() if pool != self._case.pool and pool in own]
        return [self._pool(reading, self._whole, height=170) for reading in others[:MOST_POOLS]]

    def _pool(self, reading: Reading, span: tuple[float, float], height: int = 280) -> Chart:
        case, pool, total = self._case, reading.pool, reading.total or 0

        def used_in(entry: SampleEntry) -> int | None:
            return next((r.used for r in entry.sample.readings if r.pool == pool), None)

        def use_in(entry: SampleEntry) -> int | None:
            return job.use.get(pool) if (job := case.job_in(entry)) else None

        used = self._series(used_in, span)
        chart = Chart(phrases.pool_owner(reading), span, max([total, *(size for _, size in used)]), height)
        if reading.kind != "job":
            chart.add_area("others", "all use", used)
        chart.add_area("job", case.name, self._series(use_in, span))
        chart.add_level("limit", f"limit, {format_bytes(total)}", total)
        if pool == case.pool:
            self._add_rule_lines(chart, reading)
        self._add_forecasts(chart, pool)
        self._add_actions(chart)
        return chart

    def _add_rule_lines(self, chart: Chart, reading: Reading) -> None:
        total = reading.total or 0
        if reading.throttle_at and reading.throttle_at < total:
            chart.add_level("rule", "memory.high", reading.throttle_at)
        for rule in self._config.rules if self._config else ():
            line = conditions.watch_for(rule, total).threshold
            if rule.watch and rule.watch.cover(reading.source) and line and 0 < line < total:
                chart.add_level("rule", rule.name, total - line)

    def _add_forecasts(self, chart: Chart, pool: str) -> None:
        """From each firing, the line on which the pool was expected to run out."""
        firings = [e for e in self._case.events if e.event == "rule_fired" and e.fields.get("pool") == pool]
        for firing in firings[-MOST_FORECASTS:]:
            time = firing.time - self._zero
            match firing.fields:
                case {"seconds_left": float(left), "total": int(total), "free": int(free)} if left > 0:
                    shown = min(left, chart.span[1] - time)
                    if time >= chart.span[0] and shown > 0:
                        ends = [(time, total - free), (time + shown, int(total - free * (1 - shown / left)))]
                        chart.add_line("forecast", "forecast", ends)

    def _add_actions(self, chart: Chart) -> None:
        case = self._case
        marks = [
            (event.time - self._zero, str(event.fields.get("action", "error")))
            for event in case.events
            if event.event in ("action_started", "job_error") and event.fields.get("action") != "synchronize"
        ]
        if case.end and not case.was_stopped:
            marks.append((case.end.time - self._zero, "OOM kill" if case.was_oom_killed else "exit"))
        for time, name in reversed(
            [m for m in marks if chart.span[0] <= m[0] <= chart.span[1]][-MOST_MARKS:]
        ):
            is_ending = name in ("stop", "kill", "error", "OOM kill")
            chart.add_mark("ending" if is_ending else "saving" if name == "checkpoint" else "", name, time)

    def _processes(self, job: str) -> Chart:
        """Stacked: the largest of those that lived to the end by PID, and the rest together."""
        held = [
            (entry.time - self._zero, {pid: size for sizes in roles.values() for pid, size in sizes.items()})
            for entry in self._samples
            if (roles := entry.held.get(job))
        ]
        last = self._case.run_up[-1].held.get(job, {}) if self._case.run_up else {}
        ranked = sorted(
            (-size, pid, role) for role, sizes in last.items() for pid, size in sizes.items() if pid
        )
        totals = [(time, sum(sizes.values())) for time, sizes in held]
        ceiling = max((size for _, size in totals), default=0) or 1
        chart = Chart(f"RAM by process of {self._case.name}", self._whole, ceiling, height=230)
        below: list[Point] = [(time, 0) for time, _ in held]
        for number, (_, pid, role) in enumerate(ranked[:MOST_NAMED_PROCESSES]):
            top = [
                (time, base + sizes.get(pid, 0)) for (time, sizes), (_, base) in zip(held, below, strict=True)
            ]
            known = self._case.processes.get(pid)
            name = _ROLE_NAMES.get(known.role if known else role, "process")
            chart.add_area(f"process-{number}", f"{name} {pid}", top, below)
            below = top
        if below != totals:
            chart.add_area("others", "other processes", totals, below)
        self._add_actions(chart)
        return chart

    def _series(self, size_in: Callable[[SampleEntry], int | None], span: tuple[float, float]) -> list[Point]:
        within = (entry for entry in self._samples if span[0] <= entry.time - self._zero <= span[1])
        return [(entry.time - self._zero, size) for entry in within if (size := size_in(entry)) is not None]
