"""Fills memory with the kernel's reclaimable directory entries, by looking for files that do not exist."""

import os
import sys

for number in range(int(sys.argv[1])):
    os.access(f"/var/tmp/{number:0200}", os.F_OK)
print("finished")
