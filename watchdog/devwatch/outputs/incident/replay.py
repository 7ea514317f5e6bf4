"""Runs a record's samples through the policy again.

The thinned samples run first, and give only a rough answer. Where the unthinned ones begin, the recorded state
takes over: its forecast and blame do not depend on the rules, and neither does an unchanged rule's timer on the
other rules. A changed rule keeps the timer that the thinned samples gave it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from devwatch.config import tables
from devwatch.config.schema import LONGEST_INTERVAL, Config
from devwatch.config.units import Seconds
from devwatch.model import Decision, Sample
from devwatch.outputs.incident import snapshot
from devwatch.outputs.incident.entries import ConfigEntry, PolicyEntry, SampleEntry
from devwatch.outputs.incident.record import Record
from devwatch.outputs.incident.redaction import redacted_tables
from devwatch.policy import engine


class Step(NamedTuple):
    sample: Sample
    config: Config
    decisions: list[Decision]
    is_exact: bool


def replay(record: Record, config: Config | None = None) -> Iterator[Step]:
    """With no `config`, under those that were in force."""
    # Redacted as the recorded one was, so that an unchanged rule compares equal.
    chosen = config and tables.build(Config, redacted_tables(config))
    if not (configs := record.all(ConfigEntry)) and chosen is None:
        return
    recorded = _load(configs[0]) if configs else chosen
    assert recorded is not None
    state: engine.State = {}
    is_thinned, is_exact = True, False
    for entry in record.entries:
        if isinstance(entry, ConfigEntry):
            recorded = _load(entry)
        elif isinstance(entry, PolicyEntry):
            restored = snapshot.thaw(entry.state, recorded)
            is_thinned, is_exact = False, restored is not None
            state = state if restored is None else _with_timers_of(state, restored)
        elif isinstance(entry, SampleEntry):
            current = chosen or recorded
            state, decisions = engine.step(state, _patient(current) if is_thinned else current, entry.sample)
            yield Step(entry.sample, current, decisions, is_exact)


def _load(entry: ConfigEntry) -> Config:
    with tables.located("the recorded config"):
        return tables.build(Config, entry.tables)


def _patient(config: Config) -> Config:
    """The gaps between thinned samples are no sign that nobody was looking."""
    return msgspec.structs.replace(config, interval=Seconds(LONGEST_INTERVAL))


def _with_timers_of(rough: engine.State, exact: engine.State) -> engine.State:
    """As after a reload, the engine will pick each rule's timer from these; the later of two wins."""
    return {
        key: pool._replace(watches=rough[key].watches + pool.watches, timers=rough[key].timers + pool.timers)
        if key in rough
        else pool
        for key, pool in exact.items()
    }
