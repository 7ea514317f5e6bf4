"""A fake clock and fake readings, for the pure core."""

from devwatch.config.loading import parse
from devwatch.model import Job, Reading, Sample
from devwatch.policy import engine, pacing
from tests.support import GiB


def config_of(rule, interval="1s"):
    text = f'interval = "{interval}"\ndefault_rules = false\n[[rule]]\nname = "test"\n{rule}'
    return parse(text.encode(), None)


class World:
    """One pool. `config=None` is the default policy."""

    def __init__(self, config=None, total=10 * GiB, source="host"):
        self.config = config or parse(b"", None)
        self.total, self.source = total, source
        self.state, self.now, self.history, self.samples = {}, 0.0, [], 0
        self.started, self.job_fields, self.fractions = {}, {}, {}

    def see(self, free, after=1.0, jobs=None, **reading):
        """Advances the clock, takes a sample, and returns the decisions."""
        self.now += after
        self.reading = Reading(
            self.source, "pool", self.total, None if free is None else int(free), **reading
        )
        views = tuple(
            Job(
                name,
                name,
                1,
                self.started.get(name, -1e6),
                {"pool": use and int(use)},
                **self.job_fields.get(name, {}),
            )
            for name, use in (jobs or {}).items()
        )
        self.state, decisions = engine.step(
            self.state, self.config, Sample(self.now, (self.reading,), views, self.fractions)
        )
        self.history += [(self.now, decision) for decision in decisions]
        return decisions

    def changes(self, *frees, **options):
        return [[decision.change for decision in self.see(free, **options)] for free in frees]

    def follow(self, job_use, seconds, others=lambda _: 0):
        """Samples at the policy's own pace until the time is up or the pool is empty. Shares are of the total."""
        self.job_fields.setdefault("job", {}).setdefault("stepping", True)

        while self.now < seconds:
            gap = self.pace.gap
            own, rest = job_use(self.now + gap) * self.total, others(self.now + gap) * self.total
            if own + rest >= self.total:
                return
            self.see(self.total - own - rest, gap, {"job": own})
            self.samples += 1

    def first(self, rule_prefix):
        """The time and the decision at which such a rule first blamed a job, or None."""
        blaming = (
            entry for entry in self.history if entry[1].culprit and entry[1].rule.startswith(rule_prefix)
        )
        return next(blaming, None)

    @property
    def pace(self):
        return pacing.pace(self.state, self.now, self.config.interval)

    @property
    def seconds_left(self):
        return engine.state_of(self.state, self.reading).pool.seconds_left
