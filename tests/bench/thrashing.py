"""In the guest: what the kernel's help is worth when memory is short."""

import statistics

from tests.bench.figures import Figure
from tests.system.guest import booted
from tests.system.scenarios import CGROUP_MIB, HOG

CROSSINGS = 10
# The line is on a small /dev/shm of its own, which the job can cross at once however short RAM is.
CONFIG = """
    default_rules = false
    [[job]]
    command = "python3 crosser.py"
    [[rule]]
    name = "line"
    watch = "shm"
    used_above = "5%"
    cooldown = 0
    actions = [{ do = "signal", signal = "SIGUSR1" }]
"""
CROSSER = """
    import ctypes, os, random, signal, sys, time
    ctypes.CDLL(None).mlockall(3)  # so that the time is devwatch's alone
    signal.signal(signal.SIGUSR1, print)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    phases, file = random.Random(0), os.open("/dev/shm/line", os.O_RDWR | os.O_CREAT)
    open("ready", "w")
    while not os.path.exists("go"):
        time.sleep(1)
    for _ in range(int(sys.argv[1])):
        time.sleep(phases.uniform(2, 3))
        os.posix_fallocate(file, 0, 64 << 10)
        crossed = time.monotonic()
        signal.sigtimedwait([signal.SIGUSR1], 20)
        print(1000 * (time.monotonic() - crossed))
        os.ftruncate(file, 0)
"""
THRASHER = """
    kept = [bytearray(b"x") * 2**20 for _ in range(950)]
    open("go", "w")
    while True:
        for block in kept:
            block[::4096] = bytes(256)
"""
UNLOCKED = "-p CapabilityBoundingSet=~CAP_IPC_LOCK -p LimitMEMLOCK=0"
# Prints the cgroup's free MiB when each notification first comes. PSI's trigger is the most eager that it allows.
LISTENER = """
    import os, select
    poller, names = select.poll(), {}
    for name in ("events", "pressure"):
        names[descriptor := os.open(f"memory.{name}", os.O_RDWR if name == "pressure" else os.O_RDONLY)] = name
        os.write(descriptor, b"some 1 500000\\0") if name == "pressure" else os.read(descriptor, 4096)
        poller.register(descriptor, select.POLLPRI)
    while names and (ready := poller.poll(60_000)):
        free = int(open("memory.max").read()) - int(open("memory.current").read())
        for descriptor, _ in ready:
            poller.unregister(descriptor)
            print(names.pop(descriptor), free / 2**20)
"""


def measure():
    with booted() as guest:
        yield from _notifications(guest)
        yield from _delays(guest)


def _notifications(guest):
    guest.write("listener.py", LISTENER)
    output = guest.run(f"""
        cd /sys/fs/cgroup; mkdir leak; cd leak; echo {CGROUP_MIB}M > memory.max
        python3 /root/listener.py &
        sleep 3
        (echo $BASHPID > cgroup.procs; exec choom -n 0 -- {HOG} --take 2000 --rate 20 > /dev/null) || true
        wait
    """)
    heard = dict(line.split() for line in output.splitlines() if line.startswith(("events", "pressure")))
    for name in ("events", "pressure"):
        label = f"free in a {CGROUP_MIB} MiB cgroup when memory.{name} first notifies"
        yield Figure(label, float(heard.get(name, "nan")), "MiB")


def _delays(guest):
    for name, text in (("watch.toml", CONFIG), ("crosser.py", CROSSER), ("thrasher.py", THRASHER)):
        guest.write(name, text)
    guest.run("fallocate -l 1G /swap; chmod 600 /swap; mkswap /swap; swapon /swap")
    guest.run("mount -t tmpfs -o size=512K small /dev/shm")
    for label, options, thrashes in (
        ("calm", "", False),
        ("thrashing", "", True),
        ("thrashing, pages not locked", UNLOCKED, True),
    ):
        guest.run(f"systemd-run -qdG -u watcher {options} /opt/devwatch/bin/devwatch run --config watch.toml")
        guest.run(f"rm -f ready go; python3 crosser.py {CROSSINGS} > delays & echo $! > crosser")
        guest.wait_until("test -e ready && devwatch status | grep crosser.py")
        output = guest.run(f"""
            {"choom -n 0 -- python3 thrasher.py" if thrashes else "touch go; sleep 600"} &
            tail --pid=$(< crosser) -f /dev/null; kill -KILL $!; systemctl stop watcher; cat delays
        """)
        delays = [float(word) for word in output.split("\n")[-CROSSINGS:]]
        for word, summary in (("median", statistics.median), ("worst", max)):
            yield Figure(f"delay in the guest, {word}: {label}", summary(delays), "ms")
