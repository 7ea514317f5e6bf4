"""Stand-ins for vendors' libraries, built from C, so that the real bindings run with no GPU.

pytest_plugins = ["tests.stand_ins.fixtures"]  # nvml, level_zero, mach

def test_something(nvml):
    nvml.add(total=80 * GiB, free=GiB)
    nvml.set(0, fault="hang")
"""

import shutil

from tests.support import GiB

NVML_GPU_IS_LOST, NVML_DRIVER_MISMATCH = 15, 18
LEVEL_ZERO_DEVICE_LOST = 0x70000001


class StandIn:
    """The state that a library reads at each call. A device is `0`, and its slice or tile `"0.1"`."""

    def __init__(self, library, state):
        self.library = library
        self._state = state
        self._count = 0
        self.set(".", count=0)

    def add(self, total=80 * GiB, free=60 * GiB, name="Stand-in GPU", **more):
        """Adds a device, and returns its index."""
        index = self._count
        self.set(index, total=total, free=free, name=name, **{"uuid": gpu_uuid(index)} | more)
        self._count += 1
        self.set(".", count=self._count)
        return index

    def set(self, device, **values):
        """Device "." is the driver itself. `fault` is "hang", "crash" or an error code. None removes."""
        folder = self._state / str(device)
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in values.items():
            if value is None:
                (folder / name).unlink(missing_ok=True)
                continue
            text = "".join(f"{k} {v}\n" for k, v in value.items()) if isinstance(value, dict) else str(value)
            (folder / "next").write_text(text)
            (folder / "next").replace(folder / name)

    def remove(self, device):
        shutil.rmtree(self._state / str(device))


def gpu_uuid(index):
    return f"GPU-{index}f3a9c1e-0000-4000-8000-00000000000{index}"
