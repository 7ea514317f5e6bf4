"""A plain Python job that takes memory in a chosen way. It needs only the standard library."""

import argparse
import mmap
import os
import signal
import sys
import time
from pathlib import Path

MiB = 1 << 20

parser = argparse.ArgumentParser()
parser.add_argument("name", help="lets a config select this process and no other")
parser.add_argument("--start", type=int, default=0, help="MiB taken at once, before any fork")
parser.add_argument("--take", type=float, default=0, help="MiB taken bit by bit")
parser.add_argument("--rate", type=float, default=200, help="MiB a second; 0 is full speed")
parser.add_argument("--into", choices=["heap", "shm", "mapped-shm", "shared-pages"], default="heap")
parser.add_argument("--workers", type=int, default=0, help="forked children, which then do the taking")
parser.add_argument("--when", type=Path, help="wait for this file first")
parser.add_argument("--stay", type=float, default=600, help="seconds to live afterwards")
parser.add_argument("--on-term", choices=["die", "save", "ignore"], default="die")
parser.add_argument("--save-seconds", type=float, default=0.2)
parser.add_argument("--report", nargs="*", default=[], help="signals to print and survive")
options = parser.parse_args()


def say(text):
    os.write(1, f"{text}\n".encode())


def save_and_exit(*_):
    say("saving")
    time.sleep(options.save_seconds)
    say("saved")
    sys.exit(0)


def take(amount):
    began = time.monotonic()
    for count in range(int(amount)):
        if options.into == "shm":
            Path(f"/dev/shm/{options.name}-{os.getpid()}-{count}").write_bytes(b"x" * MiB)
        elif options.into == "mapped-shm":
            with Path(f"/dev/shm/{options.name}-{os.getpid()}-{count}").open("w+b") as file:
                file.truncate(MiB)
                with mmap.mmap(file.fileno(), MiB) as mapping:
                    mapping[::4096] = b"y" * (MiB // 4096)
        elif options.into == "shared-pages":
            kept[count][::4096] = b"y" * (MiB // 4096)
        else:
            kept.append(bytearray(b"x") * MiB)
        if options.rate:
            time.sleep(
                max(0, began + (count + 1) * max(1, options.workers) / options.rate - time.monotonic())
            )


def wait_for_cue():
    while options.when and not options.when.exists():
        time.sleep(0.02)


kept = [bytearray(b"x") * MiB for _ in range(options.start)]
parent, workers = os.getpid(), []
for _ in range(options.workers):
    if not (pid := os.fork()):
        wait_for_cue()
        take(options.take / options.workers)
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(0)
    workers.append(pid)

signal.signal(
    signal.SIGTERM, {"die": signal.SIG_DFL, "save": save_and_exit, "ignore": signal.SIG_IGN}[options.on_term]
)
for name in options.report:
    signal.signal(signal.Signals[name], lambda number, _: say(f"got {signal.Signals(number).name}"))
say(" ".join(map(str, ["ready", parent, *workers])))
wait_for_cue()
if not workers:
    take(options.take)
    say("taken")
time.sleep(options.stay)
say("finished")
