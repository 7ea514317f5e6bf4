"""Which line the stacks of a record blame, and which size follows, on a fake clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devwatch.config.units import parse_size
from devwatch.incidents import pools
from devwatch.incidents.diagnosis import judge
from devwatch.incidents.diagnosis.sizing import with_headroom
from devwatch.incidents.record.entries import StackEntry
from devwatch.model import Reading
from devwatch.sources.stack.frames import Frame
from tests.incidents.simulation import JOB, TRAINER, Simulation
from tests.support import GiB, MiB

STOP = "stop a slow leak"


def read(run, line, *, once=True, inside="c", reason="rise", untouched=0, is_waiting=False, is_growing=True):
    """A stack at the size of the last sample."""
    own = Frame("/job.py", line, "<module>", True, once, loop=0 if once else 5)
    frames = [own, Frame("/site-packages/a.py", 1, inside)]
    held = run.record().samples[-1].sample.jobs[0].use[run.pool]
    entry = StackEntry(run.now, JOB, TRAINER, reason, frames, held, untouched, is_waiting, is_growing)
    run.history.add_note(("stack", run.now), entry)
    return run


def calm(**options):
    return Simulation(**options).run(60, GiB, stepping=False)


def jump_to(run, gibibytes):
    return run.run(0.1, gibibytes * GiB, gap=0.1, stepping=False)


def climb(look, stepping=False):
    run = Simulation()
    for number in range(7):
        run.run(20, lambda t, base=number * 2 + 1: (base + t / 10) * GiB, stepping=stepping)
        look(run, number)
    return judge(run.run(60, lambda t: (15 + t / 10) * GiB, stepping=stepping, until=STOP).stop().record())


def killed(run):
    return judge(run.exit(-9, oom_kill_ago=0).record())


@pytest.mark.parametrize("once", [True, False])
def test_an_allocation_that_was_being_filled_gives_the_line_and_the_size(once):
    verdict = killed(jump_to(read(jump_to(calm(), 8), 7, once=once, untouched=16 * GiB), 12))
    assert "One call in train.py needed more" in verdict.summary
    assert verdict.lines == ["/job.py:7"]
    assert verdict.facts["size"].startswith("`--mem=27G`, since it had allocated 24.0 GiB")


def test_a_call_that_allocates_as_it_goes_gives_only_a_lower_bound():
    verdict = killed(read(jump_to(read(jump_to(calm(), 8), 3), 12), 7))
    assert verdict.lines == ["/job.py:7"]
    assert verdict.facts["size"].startswith("at least `--mem=18G`; that is only a lower bound")


def test_a_call_whose_memory_was_given_back_is_not_blamed():
    run = read(jump_to(calm(), 12), 3).run(60, GiB, stepping=False)
    assert killed(jump_to(run, 13)).lines == []


def test_a_line_at_which_the_job_slept_is_not_blamed():
    assert killed(jump_to(read(jump_to(calm(), 8), 3, is_waiting=True), 13)).lines == []


def test_a_job_that_ran_on_far_past_its_limit_is_blamed_for_the_line_that_grew():
    run = jump_to(read(jump_to(calm(source="job", pool="job:100"), 12), 3), 20)
    assert judge(read(run, 4, reason="ending").stop().record()).lines == ["/job.py:3"]


@pytest.mark.parametrize("reason", ["rise", "ending"])
def test_a_jump_that_was_over_before_any_stack_was_read_blames_no_line(reason):
    run = jump_to(calm(source="job", pool="job:100"), 16.1)
    verdict = judge(read(run, 4, reason=reason).stop().record())
    assert verdict.lines == []
    assert verdict.facts["seen at"].startswith("/job.py:4, once it had stopped growing")


def test_after_a_jump_the_first_place_that_was_seen_is_named():
    run = jump_to(read(jump_to(calm(source="job", pool="job:100"), 20), 4), 20)
    verdict = judge(read(run, 6, reason="ending").stop().record())
    assert verdict.lines == []
    assert verdict.facts["seen at"].startswith("/job.py:4, once it had stopped growing")


def test_a_jump_that_ended_while_its_kill_was_confirmed_blames_no_line():
    run = jump_to(jump_to(calm(source="job", pool="job:100"), 20), 21).event("job_phase", phase="killing")
    assert judge(read(run, 4, reason="ending").stop().record()).lines == []


def test_a_slow_call_is_no_leak():
    verdict = climb(lambda run, _: read(run, 7))
    assert (verdict.kind, verdict.lines) == ("spike", ["/job.py:7"])


def test_a_long_call_that_may_be_a_librarys_loop_gets_its_line_and_no_guess():
    verdict = climb(lambda run, number: read(run, 7, inside=f"part{number}"))
    assert (verdict.kind, verdict.lines) == ("unknown", ["/job.py:7"])


@pytest.mark.parametrize(("once", "stepping"), [(False, False), (True, True)], ids=["loop", "trainer"])
def test_a_leak_is_not_blamed_on_the_line_that_was_caught_running(once, stepping):
    verdict = climb(lambda run, _: read(run, 7, once=once), stepping)
    assert (verdict.kind, verdict.lines) == ("leak", [])
    assert ("seen at" in verdict.facts) != stepping


def test_a_leak_with_no_holder_is_placed_in_its_loop_whichever_lines_were_caught():
    verdict = climb(lambda run, number: read(run, 7 + number % 3, once=False))
    assert verdict.facts["seen at"].startswith("the loop at /job.py:5, in 7 of 7 stacks")


def test_a_line_of_a_loop_at_which_nothing_grew_is_not_even_mentioned():
    assert "seen at" not in climb(lambda run, _: read(run, 7, once=False, is_growing=False)).facts


def test_a_leak_is_not_blamed_on_the_call_after_it():
    assert climb(lambda run, number: read(run, 7 + (number == 6), once=number == 6)).lines == []


def test_a_record_that_just_stops_is_explained_by_an_allocation_that_could_not_fit():
    verdict = judge(read(jump_to(calm(), 8), 7, untouched=16 * GiB).record())
    assert (verdict.kind, verdict.lines) == ("spike", ["/job.py:7"])
    assert judge(read(jump_to(calm(), 8), 7, untouched=4 * GiB).record()).kind == "unknown"


@given(st.integers(32 * MiB, 4 << 40))
def test_a_size_clears_the_default_stop_with_less_than_a_quarter_to_spare(need):
    size = with_headroom(need)
    assert min(size / 10, 8 * GiB) < size - need <= need / 4
    flag = pools.setting(Reading("job", "job:1"), size)
    assert parse_size(flag.strip("`").removeprefix("--limit ")) == size


@pytest.mark.parametrize(
    ("source", "pool", "setting"),
    [
        ("cgroup", "/slurm/job_7", "`--mem=1536M`"),
        ("cgroup", "/kubepods/pod1", "`memory: 1536Mi`"),
        ("cgroup", "/", "`--memory=1536M` (`memory: 1536Mi` for a pod)"),
        ("cgroup", "/system.slice/a.service", "`MemoryMax=1536M`"),
        ("shm", "shm", "`--shm-size=1536M`"),
        ("host", "host", "a machine with 1.5 GiB of RAM"),
    ],
)
def test_a_size_is_written_as_its_limit_is(source, pool, setting):
    assert pools.setting(Reading(source, pool), 1536 * MiB) == setting
