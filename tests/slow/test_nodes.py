"""Two torchrun nodes, for what takes too long for every run of the tests."""

import pytest

from tests.end_to_end.test_nodes import (
    check_a_leak_on_one_node,
    finished,
    torchrun_nodes,
    unbroken_weights,  # noqa: F401 - a fixture
)

pytestmark = [pytest.mark.usefixtures("bystander"), pytest.mark.timeout(900)]


@pytest.fixture
def weights(request):
    return request.getfixturevalue("unbroken_weights")


def test_a_leak_under_a_static_rendezvous(devwatch, tmp_path, weights):
    check_a_leak_on_one_node("static", devwatch, tmp_path, weights)


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_memory_errors_before_the_first_step_and_after_it(rendezvous, devwatch, tmp_path, weights):
    for when in ("early", 20, 40):
        (tmp_path / f"crash-{when}").touch()
    (tmp_path / "stall-40").touch()
    for node in torchrun_nodes(devwatch, rendezvous, ["--restarts", 3]):
        assert finished(node) == ([0, 20, 40], weights)


def test_torchruns_own_restarts(devwatch, tmp_path, weights):
    for when in ("early", 20, 40):
        (tmp_path / f"crash-{when}").touch()
    (tmp_path / "stall-40").touch()  # torchrun then restarts rank 0 without counting it
    # In a store that is kept, gloo finds the addresses of the dead ranks, and often fails to connect.
    fresh_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    for node in torchrun_nodes(devwatch, "c10d", launcher=["--max-restarts=3"], **fresh_store):
        assert finished(node) == ([0, 20, 40], weights)
        assert not node.events("job_restarting")
