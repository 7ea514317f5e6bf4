"""The recipe in docs/clusters.md, on Debian's Slurm."""

import re

import pytest

from tests.system.scenarios import HOG, SAVES
from tests.system.slurm import FOLDER, RECIPES, Slurm
from tests.test_docs import blocks

URGENT = "--partition=urgent --ntasks=2 --mem=100M --wrap=true"  # needs the whole node
# One job has every trouble, and then trains again from scratch for comparison, because torch starts so slowly here.
TROUBLED = """
    import os, runpy, time
    from torch.optim.optimizer import register_optimizer_step_post_hook

    requeues, leaked = int(os.environ.get("SLURM_RESTART_COUNT", 0)), []

    def trouble(*_):
        if requeues == 0:
            leaked.append(b"x" * (6 << 20)), time.sleep(0.3)
        elif requeues == 1:
            print("slow"), time.sleep(2)

    register_optimizer_step_post_hook(trouble)
    runpy.run_path("/root/resumable.py", run_name="__main__")
    del os.environ["DEVWATCH_RUN_DIR"]
    runpy.run_path("/root/resumable.py", run_name="__main__")
"""


@pytest.fixture
def slurm(guest):
    slurm, kills = Slurm(guest), guest.oom_kills()
    slurm.start()
    yield slurm
    slurm.stop()
    assert guest.oom_kills() == kills


def test_a_job_that_leaks_and_is_then_preempted_is_requeued_twice_and_ends_with_the_same_weights(slurm):
    slurm.guest.write(f"{FOLDER}/troubled.py", TROUBLED)
    job = slurm.submit_recipe("/opt/torch/bin/python troubled.py", memory=500)
    slurm.wait_for_output(job, "slow")
    slurm.submit(URGENT)
    ended, output, errors = slurm.wait(job), slurm.output(job), slurm.errors(job)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "2"), output + errors
    first, restarted, requeued, preempted, unbroken = map(int, re.findall(r"starting at step (\d+)", output))
    assert first == unbroken == 0 < restarted < requeued
    assert preempted == requeued + output.count("slow"), output + errors  # no step was lost
    assert "source=cgroup" in errors
    weights, unbroken_weights = re.findall(r"weights \w+", output)
    assert weights == unbroken_weights


def test_a_job_that_exits_within_its_grace_time_is_requeued(slurm):
    command = f"""sh -c '[ "$SLURM_RESTART_COUNT" ] || exec {HOG} {SAVES}'"""
    job = slurm.submit_recipe(command, memory=200, options="--partition=graceful")
    slurm.wait_for_output(job, "ready")
    slurm.submit(URGENT)
    ended = slurm.wait(job)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1"), slurm.errors(job)
    assert "saved" in slurm.output(job)


def test_of_two_tasks_only_the_leaking_one_is_stopped_and_a_higher_status_hides_no_requeue(slurm):
    """The calm task has just taken more than the leaking one will have by its stop."""
    slurm.guest.write(
        f"{FOLDER}/task.sh",
        f"""
        echo "task $SLURM_PROCID has $DEVWATCH_RUN_DIR"
        case $SLURM_PROCID-$SLURM_RESTART_COUNT in
            0-) exec {HOG} {SAVES} --take 2000 --rate 15 --when calm ;;
            1-) {HOG} --start 185 > calm.out &
                until grep -q taken calm.out; do sleep 1; done; sleep 10; touch calm
                until grep -q 'stopped .*status=' slurm-*.err; do sleep 1; done
                kill $! && echo "the calm task lived"; exit 137 ;;
        esac
        """,
    )
    job = slurm.submit_recipe("sh task.sh", memory=450, options="--ntasks=2")
    ended, output, errors = slurm.wait(job), slurm.output(job), slurm.errors(job)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1"), output + errors
    assert (output.count("saved"), output.count("the calm task lived")) == (2, 1)
    assert errors.count("stopped=True") == 2
    folders = re.findall(r"task (\d) has (\S+)", output)
    assert (len(folders), len(set(folders)), len({folder for _, folder in folders})) == (5, 2, 2)


def test_a_cancelled_job_is_not_requeued_and_is_found_by_name_when_submitted_again(slurm):
    command = """sh -c 'cd "$DEVWATCH_RUN_DIR"; cat work || { echo begun | tee work; sleep 600; }'"""
    first = slurm.submit_recipe(command, memory=200, flags="--restarts 1 --name bert")
    slurm.wait_for_output(first, "begun")
    slurm.guest.run(f"scancel {first}")
    assert slurm.wait(first)["JobState"] == "CANCELLED"
    second = slurm.submit_recipe(command, memory=200, flags="--restarts 1 --name bert")
    assert (slurm.wait(second)["JobState"], slurm.output(second)) == ("COMPLETED", "begun")


def test_the_daemon_guards_a_job_that_has_no_exec(slurm):
    guest = slurm.guest
    guest.run("devwatch service install; systemctl daemon-reload")
    guest.write("/etc/devwatch/watch.toml", blocks(RECIPES, "toml")[0])
    guest.run("systemctl start devwatch")
    job = slurm.submit(f"--mem=400M --wrap='srun {HOG} {SAVES} --take 2000 --rate 15'")
    slurm.wait(job)
    assert "saved" in slurm.output(job).split("\n"), guest.run("journalctl -u devwatch -n 40")
