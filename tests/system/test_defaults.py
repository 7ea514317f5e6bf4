"""`exec` at its default settings, against a real kernel's OOM killer."""

import pytest

from tests.system.scenarios import SCENARIOS, under_exec


@pytest.mark.parametrize("name", SCENARIOS)
def test_it_ends_well(guest, name):
    command, ending, in_cgroup = SCENARIOS[name]
    outcome = under_exec(guest, command, in_cgroup=in_cgroup)
    assert (outcome.ending, outcome.status) == (ending, 0 if ending == "finished" else 75), outcome.output


def test_an_unchanged_torch_script_leaves_a_checkpoint_that_loads(guest):
    outcome = under_exec(guest, "/opt/torch/bin/python train.py --leak 4 --steps 1000", memory=600)
    assert (outcome.ending, outcome.status) == ("killed", 75), outcome.output
    last = [event for event in outcome.events if event["event"] == "checkpoint_saved"][-1]
    load = f"import torch; c = torch.load('{last['path']}', weights_only=True); print(c['step'], c['exact'])"
    assert guest.run(f'/opt/torch/bin/python -c "{load}"') == f"{last['step']} True"
