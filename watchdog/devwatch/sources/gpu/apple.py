"""Apple's GPU, whose memory is the host's. What torch holds of it comes from the agent."""

from pathlib import Path

from devwatch.model import Reading
from devwatch.sources.host import Host


class Driver:
    def __init__(self, root: Path) -> None:
        self._host = Host(root)

    def count(self) -> int:
        return 1

    def read(self, index: int) -> list[Reading]:
        return [self._host.shared_with(Reading(f"mps:{index}", "apple-gpu", name="Apple GPU"))]
