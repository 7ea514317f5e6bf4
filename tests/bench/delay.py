"""From the crossing of a line to the signal's arrival, beside earlyoom.

Each guard runs with its hog in a private PID namespace, where it can see nothing else to kill. The line is
400 MiB under what is free, and the hog itself reads MemAvailable after each MiB to time the crossing.
"""

import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.bench.figures import DEVWATCH, Figure
from tests.support import MiB, write

RUNS, MARGIN = 20, 400 * MiB
HOG = """
    import mmap, os, signal, subprocess, sys, time
    meminfo = os.open("/proc/meminfo", os.O_RDONLY)
    available = lambda: int(os.pread(meminfo, 200, 0).split()[7]) * 1024
    guard, margin, pause = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
    if os.getpid() == 1:  # no guard may signal PID 1, nor devwatch its own ancestors
        line = available() - margin
        config = f'''default_rules = false
            [[job]]
            command = "python.* hog.py"
            [[rule]]
            name = "line"
            watch = "host"
            free_below = "{line}B"
            actions = ["stop"]'''
        open("watch.toml", "w").write(config)
        earlyoom_flags = [f"-M{line // 1024},1", "-s100", "-r0"]
        flags = ["run", "--config", "watch.toml"] if guard.endswith("devwatch") else earlyoom_flags
        subprocess.Popen([guard, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        sys.exit(subprocess.call([sys.executable, *sys.argv, str(line)]))
    line, crossed, kept = int(sys.argv[4]), None, []
    def report(*_):
        print(time.monotonic() - crossed if crossed else 0.0, flush=True)
        os._exit(0)
    signal.signal(signal.SIGTERM, report)
    time.sleep(pause)
    while len(kept) < 4096 and not (crossed and time.monotonic() - crossed > 1):
        kept.append(bytearray(b"x") * 2**20)
        if crossed is None and available() < line:
            crossed = time.monotonic()
        time.sleep(0.002)
    time.sleep(5)
    sys.exit("no signal came")
"""


def measure():
    write(Path("hog.py"), HOG)
    guards, delays, phases = {"devwatch": DEVWATCH, "earlyoom": _earlyoom()}, {}, random.Random(0)
    for _ in range(RUNS):
        for name, guard in guards.items():
            private = ["unshare", "--pid", "--fork", "--mount-proc"]
            hog = [sys.executable, "hog.py", guard, str(MARGIN), str(phases.uniform(1.2, 2.2))]
            delays.setdefault(name, []).append(1000 * float(subprocess.check_output([*private, *hog])))
            time.sleep(0.3)  # memory returns late
    for label, summary in (("median", statistics.median), ("worst", max)):
        theirs = summary(delays["earlyoom"])
        yield Figure(f"delay to the signal, {label} of {RUNS}: earlyoom", theirs, "ms")
        yield Figure(
            f"delay to the signal, {label} of {RUNS}: devwatch", summary(delays["devwatch"]), "ms", theirs / 5
        )


def _earlyoom():
    """Unpacked, not installed: installing it would start it on this machine."""
    subprocess.run(
        "apt-get download -qq earlyoom && dpkg -x earlyoom_*.deb earlyoom",
        shell=True,
        check=True,
        capture_output=True,
    )
    return str(Path("earlyoom/usr/bin/earlyoom").absolute())
