"""Builds the guest's disk: Debian 12 with systemd, devwatch's dependencies, and torch in an environment apart.

Needs root, and Debian's qemu-system-x86, mmdebstrap and e2fsprogs. The image is kept until its recipe changes.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.support import REPOSITORY, write

TOOLS = {"qemu-system-x86_64": "qemu-system-x86", "mmdebstrap": "mmdebstrap", "mke2fs": "e2fsprogs"}
PACKAGES = (
    "systemd,systemd-sysv,dbus,libpam-systemd,udev,kmod,procps,linux-image-amd64,python3-venv,earlyoom,nohang"
    ",slurmctld,slurmd,slurm-client,munge"
)
ENVIRONMENTS = {
    "/opt/devwatch": tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"],
    "/opt/torch": ["torch==2.13.0", "numpy"],
}
# Runs each script that arrives on the control port, and answers with its status and output.
SERVANT = """
    import json, subprocess, tempfile
    port = open("/dev/ttyS1", "r+b", buffering=0)
    subprocess.run(["stty", "raw", "-echo"], stdin=port)
    answers, requests = open(port.fileno(), "w", closefd=False), open(port.fileno(), closefd=False)
    print("ready", file=answers, flush=True)
    for request in requests:
        with tempfile.TemporaryFile() as output:
            command = ["bash", "-e", "-o", "pipefail", "-c", json.loads(request)]
            status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            output.seek(0)
            print(json.dumps([status, output.read().decode(errors="replace")]), file=answers, flush=True)
"""
SERVANT_UNIT = """
    [Service]
    ExecStart=/usr/bin/python3 /usr/local/lib/servant.py
    Environment=PATH=/opt/devwatch/bin:/usr/sbin:/usr/bin HOME=/root
    WorkingDirectory=/root
    OOMPolicy=continue
    OOMScoreAdjust=-1000
    [Install]
    WantedBy=multi-user.target
"""


def image():
    """The folder that holds `disk`, `kernel` and `initrd`."""
    recipe = hashlib.sha256(repr((PACKAGES, ENVIRONMENTS, Path(__file__).read_text())).encode()).hexdigest()[
        :12
    ]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "devwatch-tests"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if missing := [package for tool, package in TOOLS.items() if not shutil.which(tool)]:
            subprocess.run(["apt-get", "update", "--quiet"], check=True)
            subprocess.run(["apt-get", "install", "--yes", "--quiet", *missing], check=True)
        if not (cache / recipe).exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                _build(Path(scratch) / "root", Path(scratch) / "image").rename(cache / recipe)
    return cache / recipe


def _build(root, image):
    def run(*command):
        subprocess.run(list(map(str, command)), check=True)

    mirrors = Path("/etc/apt/sources.list.d/debian.sources")
    own_mirrors = [mirrors] if mirrors.exists() and "bookworm" in mirrors.read_text() else []
    run("mmdebstrap", "--quiet", "--variant=apt", f"--include={PACKAGES}", "bookworm", root, *own_mirrors)
    for environment, requirements in ENVIRONMENTS.items():
        download = [
            "download",
            "--quiet",
            "--python-version=3.11",
            "--only-binary=:all:",
            f"--dest={root}/wheels",
        ]
        run(sys.executable, "-m", "pip", *download, *requirements)
        inside = ["chroot", root, "env", "-i", "PATH=/usr/bin"]
        run(*inside, "python3", "-m", "venv", environment)
        run(
            *inside,
            f"{environment}/bin/pip",
            "install",
            "--quiet",
            "--no-index",
            "-f",
            "/wheels",
            *requirements,
        )
    shutil.rmtree(root / "wheels")
    write(root / "usr/local/lib/servant.py", SERVANT)
    write(root / "etc/systemd/system/servant.service", SERVANT_UNIT)
    write(root / "etc/fstab", "/dev/vda / ext4 rw 0 0\n")
    for link in (root / "etc/systemd/system").glob("*.wants/*"):
        if link.name.startswith(("earlyoom", "nohang", "slurm", "munge")) or link.suffix == ".timer":
            link.unlink()
    (root / "etc/systemd/system/multi-user.target.wants/servant.service").symlink_to("../servant.service")
    image.mkdir()
    shutil.copy(next(root.glob("boot/vmlinuz-*")), image / "kernel")
    shutil.copy(next(root.glob("boot/initrd.img-*")), image / "initrd")
    run("mke2fs", "-q", "-t", "ext4", "-d", root, image / "disk", "16G")
    return image
