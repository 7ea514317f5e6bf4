"""`exec` at its default settings, against a real kernel's OOM killer."""

import ast
import re

import pytest

from tests.system.scenarios import HOG, SAVES, SCENARIOS, run_job, under_exec

EARLIER = """
    [[rule]]
    name = "stop a fast leak"
    free_below = "25%"
    exhausted_within = "60s"
    postpone_stop = false
"""


@pytest.mark.parametrize("name", SCENARIOS)
def test_it_ends_well(guest, name):
    command, ending, in_cgroup = SCENARIOS[name]
    outcome = under_exec(guest, command, in_cgroup=in_cgroup)
    assert (outcome.ending, outcome.status) == (ending, 0 if ending == "finished" else 75), outcome.output


def keys_of_checkpoint(guest, path):
    keys = "{key: c[key] for key in ('step', 'torn', 'exact', 'exact_step')}"
    load = f"import torch; c = torch.load('{path}', weights_only=True); print({keys})"
    return ast.literal_eval(guest.run(f'/opt/torch/bin/python -c "{load}"'))


def test_an_unchanged_torch_script_leaves_an_exact_checkpoint_to_resume_from(guest):
    outcome = under_exec(guest, "/opt/torch/bin/python train.py --leak 4 --steps 1000", memory=600)
    assert (outcome.ending, outcome.status) == ("killed", 75), outcome.output
    paths = {event["step"]: event["path"] for event in outcome.events if event["event"] == "checkpoint_saved"}
    last = keys_of_checkpoint(guest, paths[max(paths)])
    assert (last["step"], last["torn"]) == (max(paths), False)
    # Near the limit the kernel evicts the job's code, and a step can outlast the wait for its end.
    resumed_step = last["step"] if last["exact"] else last["exact_step"]
    assert resumed_step in paths, outcome.output
    assert keys_of_checkpoint(guest, paths[resumed_step])["exact"]


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(EARLIER, id="an earlier threshold"),
        pytest.param("", id="defaults"),
    ],
)
def test_workers_that_leak_more_than_the_cgroup_has_are_replaced_and_the_job_finishes(guest, config):
    guest.write("job.toml", config)
    wrapper = "/opt/devwatch/bin/devwatch exec --config job.toml --log-file job.jsonl --"
    command = "/opt/torch/bin/python leaky_dataset.py --leak 4 --steps 200"
    outcome = run_job(guest, command, wrapper=wrapper, memory=700)
    assert outcome.ending != "killed by the kernel", outcome.output
    assert outcome.status == 0, outcome.output
    assert "workers_restarted" in [event["event"] for event in outcome.events]


@pytest.mark.parametrize("handler", [SAVES, ""], ids=["with a handler", "without"])
def test_of_three_tasks_that_leak_alike_in_one_cgroup_one_is_stopped_and_two_finish(guest, handler):
    task = f"/opt/devwatch/bin/devwatch exec -- {HOG} {handler} --take 130 --rate 4 --when job.go --stay 10"
    script = f"""
        for _ in 1 2 3; do ({task}; echo "status $?") & done
        until [ $(grep -c ^ready job.out) = 3 ]; do sleep 1; done
        touch job.go; wait
    """
    guest.write("job.sh", script)
    outcome = run_job(guest, "sh job.sh", memory=480)
    assert outcome.ending != "killed by the kernel", outcome.output
    assert sorted(re.findall(r"(?m)^status (\d+)", outcome.output)) == ["0", "0", "75"], outcome.output
