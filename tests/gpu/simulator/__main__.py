"""Runs a command, and all that it starts, on simulated GPUs.

python -m tests.gpu.simulator --mib 256 -- devwatch exec -- python train.py
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.gpu import simulator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--mib", type=int, default=256, help="the size of each GPU")
parser.add_argument("--gpus", type=int, default=1, choices=range(1, 9))
parser.add_argument("command", nargs="+")
options = parser.parse_args()

with tempfile.TemporaryDirectory(prefix="gpu-simulator-", dir="/var/tmp") as name:  # /tmp may be a tmpfs
    folder = simulator.build(Path(name))
    environ = os.environ | simulator.variables(folder, folder, options.mib, options.gpus)
    with subprocess.Popen(options.command, env=environ) as command:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends the command its own
        signal.signal(signal.SIGTERM, lambda *_: command.terminate())
sys.exit(command.returncode if command.returncode >= 0 else 128 - command.returncode)
