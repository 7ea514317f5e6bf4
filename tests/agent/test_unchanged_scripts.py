"""Trainer and Lightning go on from their checkpoints with no line added."""

import pytest

SCRIPT = "unchanged.py"


def lines(text, kind):
    return [line for line in text.splitlines() if line.startswith(kind)]


@pytest.fixture
def finished(job):
    def finished(*arguments, **options):
        run = job(SCRIPT, *arguments, **options)
        assert run.wait() == 0, run.stderr
        return run.stdout

    return finished


@pytest.fixture
def broken(job, tmp_path):
    def broken(interruption, *arguments):
        (tmp_path / "interrupt").write_text(interruption)
        run = job(SCRIPT, *arguments, save_on_sigterm=True)
        run.wait()
        return run.stdout

    return broken


@pytest.mark.parametrize("script", ["trainer", "trainer lora", "lightning", "lightning workers"])
def test_restarts_in_each_epoch_and_at_its_end_change_nothing(
    script, finished, broken, supervisor, new_supervisor
):
    unbroken = finished(*script.split(), under=new_supervisor())
    for place in (5, 10, 5):
        broken(f"sigterm {place}", *script.split())
    last = finished(*script.split())
    resumed = supervisor.events("checkpoint_resumed")
    assert [event["missing"] for event in resumed] == [""] * 3
    assert lines(last, "trained") == lines(unbroken, "trained")[2 * resumed[-1]["step"] :]
    assert lines(last, "weights") == lines(unbroken, "weights")
    assert supervisor.events("checkpoint_warning") == []


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_after_a_crash_in_an_accumulation_its_batches_are_trained_on(
    framework, finished, broken, new_supervisor
):
    unbroken = lines(finished(framework, under=new_supervisor()), "trained")
    assert lines(broken("crash 22", framework), "trained") == unbroken[:21]
    assert lines(finished(framework), "trained") == unbroken[20:]


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_models_that_are_trained_in_turn_keep_apart(framework, finished, broken, supervisor, new_supervisor):
    unbroken = finished(framework, "twice", under=new_supervisor())
    broken("sigterm 41", framework, "twice")
    again = finished(framework, "twice")
    (resumed,) = supervisor.events("checkpoint_resumed")
    assert len(lines(again, "trained")) == 64 - 2 * resumed["step"]
    assert lines(again, "weights") == lines(unbroken, "weights")


@pytest.mark.parametrize(("own_step", "first_step"), [(3, 4), (6, 6)])
def test_the_later_of_the_scripts_checkpoint_and_ours_is_taken(
    own_step, first_step, finished, broken, new_supervisor, tmp_path
):
    finished("trainer", "own_saves", under=new_supervisor())
    broken("sigterm 7", "trainer", "own_saves")
    (tmp_path / "own").write_text(f"out/checkpoint-{own_step}")
    again = finished("trainer", "own_saves")
    assert len(lines(again, "trained")) == 32 - 2 * first_step
