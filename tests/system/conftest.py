import pytest

from tests.system.guest import booted


def pytest_collection_modifyitems(items):
    # Each change of cgroup version costs a boot.
    items.sort(key=lambda item: item.name.endswith("[v1]"))
    for item in items:
        if "system" in item.path.parts:
            item.add_marker(pytest.mark.timeout(1800))  # the first one builds the image


@pytest.fixture(scope="session")
def guests():
    """One guest at a time, kept for as long as the tests ask for the same cgroup version."""
    running = {}

    def shut_down():
        for context, _ in running.values():
            context.__exit__(None, None, None)
        running.clear()

    def guest_with(cgroup):
        if cgroup not in running or running[cgroup][1].is_lost:
            shut_down()
            context = booted(cgroup)
            running[cgroup] = context, context.__enter__()
            running[cgroup][1].run(
                "systemd-run --quiet --unit=bystander python3 /var/tmp/hog.py job --start 30 --stay 86400"
            )
        return running[cgroup][1]

    yield guest_with
    shut_down()


@pytest.fixture
def cgroup():
    """Parametrise this to run on "v1" too."""
    return "v2"


@pytest.fixture
def guest(guests, cgroup):
    guest = guests(cgroup)
    yield guest
    if not guest.is_lost:
        guest.run("systemctl is-active bystander")
        guest.attempt("systemctl stop devwatch job || true; rm -rf /dev/shm/* /root/job.* devwatch-output")
