"""Turns decisions into actions: one task for each firing, its actions in order."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import anyio
from anyio.abc import TaskGroup

from devwatch.actions import ACTION_SPECS, Target
from devwatch.actions.context import ActionContext
from devwatch.config.schema import Action, Checkpoint, Kill, Log, Rule, Stop
from devwatch.model import Decision, Level, Reading, Result
from devwatch.outputs.log import EventLog
from devwatch.outputs.views import reading_view
from devwatch.policy import engine
from devwatch.processes.job import LiveJob
from devwatch.processes.registry import JobRegistry
from devwatch.sources.consumers import find_consumer
from devwatch.supervisor.monitor import Monitor
from devwatch.supervisor.second_look import SecondLook
from devwatch.threads import off_loop

# A rule that ends jobs has a short cooldown, to try again after a second look. Where trying again cannot help
# (a dry run, a job that is not selected, a failed save), it rests this long instead.
RESTING_SECONDS = 30.0
NAMING_SECONDS = 5.0
ASIDE_SECONDS = 3.0

Firing = tuple[str, str, str | None]  # rule, pool, culprit


class Responder:
    def __init__(
        self,
        tasks: TaskGroup,
        monitor: Monitor,
        registry: JobRegistry,
        second_look: SecondLook,
        log: EventLog,
    ) -> None:
        # The recorder's: a census, told whether the stop comes next; and the verdict on a job or a pool.
        self.after_save: Callable[[LiveJob, bool], Awaitable[None]] | None = None
        self.explain: Callable[[LiveJob | None, str], Awaitable[str | None]] | None = None
        self._tasks, self._monitor, self._registry = tasks, monitor, registry
        self._second_look, self._log = second_look, log
        self._running: dict[Firing, anyio.Event] = {}
        self._resting: dict[Firing, float] = {}
        self._announced: dict[tuple[str, str], Reading] = {}  # by rule and pool, until it clears
        self._aside: set[anyio.Event] = set()

    def respond(self, decision: Decision) -> None:
        culprit = self._registry.jobs.get(decision.culprit or "")
        if decision.change == "cleared":
            if self._announced.pop((decision.rule, decision.reading.pool), None):
                self._log.emit("rule_cleared", **self._facts(decision, None))
            return
        rule = next(rule for rule in self._monitor.config.rules if rule.name == decision.rule)
        firing = rule.name, decision.reading.pool, decision.culprit if rule.ends_job else None
        now = time.monotonic()
        self._resting = {key: until for key, until in self._resting.items() if until > now}
        subjects = [culprit] if culprit else self._jobs_of(decision)
        if firing in self._running or firing in self._resting or _is_overtaken(rule, subjects):
            return
        facts = self._facts(decision, culprit)
        self._log.emit("rule_fired", "warning", **facts)
        state = self._monitor.state
        self._announced = {key: pool for key, pool in self._announced.items() if engine.state_of(state, pool)}
        self._announced[rule.name, decision.reading.pool] = decision.reading
        self._running[firing] = anyio.Event()
        self._tasks.start_soon(self._carry_out, firing, rule, decision, facts)

    async def respond_to_signal(self, name: str, job: LiveJob) -> None:
        for rule in self._monitor.config.rules:
            if rule.on_signal == name:
                facts = {"rule": rule.name, "signal": name, "job": job.name, "pid": job.pid}
                self._log.emit("rule_fired", "warning", **facts)
                context = ActionContext(self._log.emit, facts, to_be_stopped=job)
                await self._perform_all(rule, context, [job], job, None)

    async def settle(self) -> None:
        """Waits for the actions under way, each of which has a deadline."""
        while self._running:
            await next(iter(self._running.values())).wait()
        with anyio.move_on_after(ASIDE_SECONDS):  # these go on without us
            while self._aside:
                await next(iter(self._aside)).wait()

    async def _carry_out(self, firing: Firing, rule: Rule, decision: Decision, facts: dict[str, Any]) -> None:
        jobs = self._jobs_of(decision)
        culprit = self._registry.jobs.get(decision.culprit or "")
        looked_again = False

        async def objection(job: LiveJob, urgent: bool) -> str | None:
            nonlocal looked_again
            looked_again = True
            if rule not in self._monitor.config.rules:
                return "the rule has been changed since it fired"
            return await self._second_look.objection(decision, job, urgent)

        stops = culprit and culprit.may_signal and any(isinstance(action, Stop) for action in rule.actions)
        context = ActionContext(
            self._log.emit,
            facts,
            objection,
            room=lambda: self._room(decision.reading),
            seconds_left=decision.seconds_left,
            to_be_stopped=culprit if stops else None,
        )
        try:
            await self._perform_all(rule, context, jobs, culprit, decision.reading)
        finally:
            if rule.ends_job and culprit and not looked_again:
                self._resting[firing] = time.monotonic() + RESTING_SECONDS
            self._running.pop(firing).set()

    async def _perform_all(
        self,
        rule: Rule,
        context: ActionContext,
        jobs: Sequence[LiveJob],
        culprit: LiveJob | None,
        pool: Reading | None,
    ) -> None:
        for action in rule.actions:
            aim = ACTION_SPECS[type(action)].aim
            if ACTION_SPECS[type(action)].aside:
                self._aside.add(finished := anyio.Event())
                self._tasks.start_soon(self._tell_aside, finished, action, context, culprit, pool)
            elif aim is Target.NO_JOB:
                await self._tell(action, context, culprit, pool)
            elif aim is Target.CULPRIT and culprit:
                await self._perform(action, context, culprit)
            elif action.ends_job and pool:
                await self._name_consumer(action, context, pool)
            elif not jobs:
                self._finish(
                    action, context, None, Result("skipped", "no job that devwatch knows uses this pool")
                )
            else:
                async with anyio.create_task_group() as tasks:
                    for job in jobs:
                        tasks.start_soon(self._perform, action, context, job)

    async def _tell(
        self, action: Action, context: ActionContext, culprit: LiveJob | None, pool: Reading | None
    ) -> None:
        """An action that speaks to the outside gets the verdict as it stands, among its facts."""
        if pool and self.explain and not isinstance(action, Log):
            verdict = await self.explain(culprit, pool.pool)
            context = replace(context, facts={**context.facts, "verdict": verdict})
        await self._perform(action, context, None)

    async def _tell_aside(self, finished: anyio.Event, *arguments: Any) -> None:
        await self._tell(*arguments)
        self._aside.remove(finished)
        finished.set()

    async def _perform(self, action: Action, context: ActionContext, job: LiveJob | None) -> None:
        self._log.emit("action_started", **_subject(action, context, job))
        self._log.flush()
        began, perform = time.monotonic(), ACTION_SPECS[type(action)].perform
        if (self._monitor.config.dry_run or (job and job.dry_run)) and not isinstance(action, Log):
            result = Result("skipped", "dry run")
        elif job and job.ending and not action.ends_job:
            result = Result("skipped", "the job is being ended")
        else:
            try:
                result = await (perform(action, context, job) if job else perform(action, context))
            except* Exception as errors:  # noqa: BLE001 - one action's fault must not end the watch
                result = Result("failed", "; ".join(map(repr, errors.exceptions)))
        self._finish(action, context, job, result, seconds=round(time.monotonic() - began, 3))
        if isinstance(action, Checkpoint) and job and self.after_save and "pool" in context.facts:
            await self.after_save(job, context.to_be_stopped is job and result.outcome == "done")

    async def _name_consumer(self, action: Action, context: ActionContext, pool: Reading) -> None:
        """Only a job shown to be consuming the pool is ended. Otherwise the event says who is."""
        members = {pid for job in self._registry.jobs.values() for pid in job.tree.members}
        consumer, fields = None, {}
        with anyio.move_on_after(NAMING_SECONDS):
            consumer = await off_loop(lambda: find_consumer(pool, members))
        if consumer:
            fields = {
                "consumer": consumer.name,
                "consumer_pid": consumer.pid,
                "consumer_bytes": consumer.size,
            }
        self._finish(
            action, context, None, Result("skipped", "no job is what is consuming the pool"), **fields
        )

    def _finish(
        self, action: Action, context: ActionContext, job: LiveJob | None, result: Result, **more: Any
    ) -> None:
        level: Level = "info"
        if result.outcome in ("failed", "timed_out") or action.ends_job:
            level = "error" if result.outcome == "failed" else "warning"
        self._log.emit("action_finished", level, **_subject(action, context, job), **asdict(result), **more)

    def _jobs_of(self, decision: Decision) -> list[LiveJob]:
        return [self._registry.jobs[job] for job in decision.jobs if job in self._registry.jobs]

    def _room(self, reading: Reading) -> int | None:
        current = engine.state_of(self._monitor.state, reading)
        return None if current is None else current.pool.free + current.pool.reading.reclaimable

    def _facts(self, decision: Decision, culprit: LiveJob | None) -> dict[str, Any]:
        sample, reading = self._monitor.sample, decision.reading
        job = next(
            (job for job in sample.jobs if job.id in ([decision.culprit] if culprit else decision.jobs)), None
        )
        fractions = {**sample.fractions, **(job.fractions if job else {})}
        view = reading_view(reading, fractions, job.reserved.get(reading.pool) if job else None)
        wanted = ("source", "pool", "total", "free", *(["usable", "fraction"] if "fraction" in view else []))
        facts = {"rule": decision.rule} | {key: view[key] for key in wanted}
        if decision.seconds_left is not None:
            facts["seconds_left"] = round(decision.seconds_left, 2)
        return facts | ({"job": culprit.name, "pid": culprit.pid} if culprit else {})


def _subject(action: Action, context: ActionContext, job: LiveJob | None) -> dict[str, Any]:
    about = {
        "action": action.name,
        "signal": getattr(action, "signal", None),
        "rule": context.facts["rule"],
    }
    return about | ({"job": job.name, "pid": job.pid} if job else {})


def _is_overtaken(rule: Rule, jobs: Sequence[LiveJob]) -> bool:
    """Once a job is being stopped, only a kill has anything to add. As it dies, no bystander is named for it."""
    kills = any(isinstance(action, Kill) for action in rule.actions)
    endings = ("kill",) if kills else ("kill", "stop")
    return rule.ends_job and bool(jobs) and all(job.ending in endings for job in jobs)
