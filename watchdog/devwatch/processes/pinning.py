"""Another user's own /dev/shm, as in a container.

That user can mount anything there at any time, and a filesystem of their making could hang the sampling loop.
So the folder is opened once, shown to be a tmpfs, and from then on read through the descriptor.
"""

import os
import re

from devwatch.sources.kernel_files import read_optional
from devwatch.sources.shm import Shm


def pin_shm(pid: int) -> tuple[Shm, int] | None:
    """With the descriptor, which the caller closes. Can block."""
    try:
        descriptor = os.open(f"/proc/{pid}/root/dev/shm", os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    mount = re.search(rb"mnt_id:\s*(\d+)", read_optional(f"/proc/self/fdinfo/{descriptor}"))
    # mountinfo escapes the spaces in names, so the separator before the type cannot be forged.
    if mount and re.search(rb"(?m)^%b .*? - tmpfs " % mount[1], read_optional(f"/proc/{pid}/mountinfo")):
        return Shm(f"/proc/self/fd/{descriptor}", os.fstat(descriptor).st_dev), descriptor
    os.close(descriptor)
    return None
