"""The recipe in docs/recipes.md, on Debian's Slurm."""

import re

import pytest

from tests.system.scenarios import HOG, SAVES
from tests.system.slurm import FOLDER, RECIPES, Slurm
from tests.test_docs import blocks

TRAIN = "/opt/torch/bin/python /root/resumable.py"


@pytest.fixture
def slurm(guest):
    slurm, kills = Slurm(guest), guest.oom_kills()
    slurm.start()
    yield slurm
    slurm.stop()
    assert guest.oom_kills() == kills


@pytest.fixture(scope="module")
def unbroken_weights(guests):
    output = guests("v2").run(f"OMP_NUM_THREADS=1 devwatch exec -- {TRAIN}")
    return re.search(r"weights \w+", output)[0]


def starts(output):
    return [int(step) for step in re.findall(r"starting at step (\d+)", output)]


def test_a_leaking_job_is_requeued_and_ends_with_the_same_weights(slurm, unbroken_weights):
    job = slurm.submit_recipe(f"{TRAIN} --leak 4", memory=600)
    ended, output, errors = slurm.wait(job), slurm.output(job), slurm.errors(job)
    assert ended["JobState"] == "COMPLETED", output + errors
    assert int(ended["Restarts"]) >= 1
    assert starts(output) == sorted(set(starts(output)))
    assert "source=cgroup" in errors
    assert unbroken_weights in output


@pytest.mark.parametrize("partition", ["normal", "graceful"])
def test_a_preempted_job_is_saved_and_ends_with_the_same_weights(slurm, unbroken_weights, partition):
    # The first time, it slows down at step 20 until Slurm's signal comes.
    slurm.guest.write(
        f"{FOLDER}/slow.py",
        """
        import itertools, os, runpy, time
        from torch.optim.optimizer import register_optimizer_step_post_hook
        def wait(*_, calls=itertools.count(1)):
            if next(calls) >= 20 and "SLURM_RESTART_COUNT" not in os.environ:
                print("slow"), time.sleep(1)
        register_optimizer_step_post_hook(wait)
        runpy.run_path("/root/resumable.py", run_name="__main__")
        """,
    )
    job = slurm.submit_recipe("/opt/torch/bin/python slow.py", memory=600, options=f"--partition={partition}")
    slurm.wait_for_output(job, "slow")
    urgent = slurm.submit("--partition=urgent --mem=600M --wrap=true")
    ended, output, errors = slurm.wait(job), slurm.output(job), slurm.errors(job)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1"), output + errors
    assert slurm.wait(urgent)["JobState"] == "COMPLETED"
    assert starts(output) == [0, 19 + output.count("slow")], errors  # no step was lost
    assert unbroken_weights in output


def test_of_two_tasks_only_the_leaking_one_is_stopped_and_a_higher_status_hides_no_requeue(slurm):
    slurm.guest.write(
        f"{FOLDER}/task.sh",
        f"""
        echo "task $SLURM_PROCID has $DEVWATCH_RUN_DIR"
        case $SLURM_PROCID-$SLURM_RESTART_COUNT in
            0-) exec {HOG} {SAVES} --take 2000 --rate 15 --when calm ;;
            1-) {HOG} --start 150 > calm.out &
                until grep -q taken calm.out; do sleep 1; done; sleep 10; touch calm
                until grep -q restarts_ended slurm-*.err; do sleep 1; done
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
