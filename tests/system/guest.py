"""A throwaway machine with systemd as PID 1 and a real OOM killer. Nothing written in it is kept.

Its CPU is emulated, so only outcomes and ratios within one boot mean anything.
"""

import contextlib
import json
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from tests.support import REPOSITORY, wait_until
from tests.system.image import image

SCRIPT_SECONDS = 900


class Guest:
    def __init__(self, control, share, console):
        self._control, self._console = control, console
        self.share = share  # /share in the guest
        self.is_lost = False  # a script was given up on, so its answer would be taken for the next one's

    def attempt(self, script):
        """Runs a bash script as root. Returns its status and its output."""
        assert not self.is_lost, "the guest has stopped answering"
        self.is_lost = True
        print(json.dumps(textwrap.dedent(script)), file=self._control, flush=True)
        with contextlib.suppress(TimeoutError):
            if answer := self._control.readline():
                self.is_lost = False
                return tuple(json.loads(answer))
        raise AssertionError(
            f"{script}\ngot no answer. The console ends:\n{self._console.read_text()[-3000:]}"
        )

    def run(self, script):
        status, output = self.attempt(script)
        assert status == 0, f"{script}\nended with {status}:\n{output}"
        return output.strip()

    def write(self, path, text):
        self.run(
            f"printf %s {shlex.quote(json.dumps(textwrap.dedent(text)))} | python3 -c {shlex.quote(_UNQUOTE)} > {path}"
        )

    def wait_until(self, condition, seconds=240):
        self.run(f"timeout {seconds} bash -c {shlex.quote(f'until {condition}; do sleep 0.5; done')}")

    def oom_kills(self):
        return int(self.run("awk '/^oom_kill /{print $2}' /proc/vmstat"))


_UNQUOTE = "import json, sys; sys.stdout.write(json.load(sys.stdin))"


@contextlib.contextmanager
def booted(cgroup="v2", megabytes=1024):
    """A guest with this checkout installed from its wheel, and tests/support and examples under /root."""
    files = image()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as control:
        share = Path(folder) / "share"
        wheel = ["wheel", "--quiet", "--no-deps", f"--wheel-dir={share}", REPOSITORY]
        subprocess.run([sys.executable, "-m", "pip", *wheel], check=True)
        for helpers in ("tests/support", "examples"):
            shutil.copytree(REPOSITORY / helpers, share / "helpers", dirs_exist_ok=True)
        with subprocess.Popen(_qemu(files, folder, cgroup, megabytes), stdin=subprocess.DEVNULL) as qemu:
            try:
                wait_until(lambda: control.connect_ex(f"{folder}/control") == 0, "QEMU")
                control.settimeout(SCRIPT_SECONDS)
                with control.makefile("rw") as port:
                    assert port.readline().strip() == "ready"
                    guest = Guest(port, share, Path(folder) / "console")
                    guest.wait_until(
                        "mkdir -p /share && mount -t 9p -o trans=virtio,msize=512000 share /share"
                    )
                    guest.run("cp -r /share/helpers/* /root; cp hog.py /var/tmp")
                    guest.run("pip install --quiet --no-index --no-deps /share/*.whl")
                    yield guest
            finally:
                qemu.kill()


def _qemu(files, folder, cgroup, megabytes):
    kernel_line = (
        f"root=/dev/vda rw console=ttyS0 quiet panic=1 systemd.unified_cgroup_hierarchy={int(cgroup == 'v2')}"
    )
    options = {
        "-accel": "tcg",
        "-cpu": "max",
        "-smp": 2,
        "-m": megabytes,
        "-display": "none",
        "-nic": "none",
        "-kernel": files / "kernel",
        "-initrd": files / "initrd",
        "-append": kernel_line,
        "-drive": f"file={files}/disk,format=raw,if=virtio,snapshot=on",
        "-virtfs": f"local,path={folder}/share,mount_tag=share,security_model=none",
    }
    ports = ["-serial", f"file:{folder}/console", "-serial", f"unix:{folder}/control,server=on,wait=on"]
    return [
        *("setpriv", "--pdeathsig", "KILL"),  # however the tests end, the guest ends too
        "qemu-system-x86_64",
        "-no-reboot",
        *ports,
        *(str(word) for pair in options.items() for word in pair),
    ]
