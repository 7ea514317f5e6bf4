"""A real ipykernel, spoken to as Jupyter does."""

import json
import re
import sys
import textwrap
from typing import NamedTuple

from jupyter_client import BlockingKernelClient
from jupyter_client.connect import write_connection_file

from tests.support import PATIENCE


class Outcome(NamedTuple):
    error: str | None  # the name of what the cell raised
    stdout: str
    stderr: str

    @property
    def advice(self):
        """The commands in the verdict's last row, as a cell."""
        return "\n".join(re.findall(r"`((?:del|%reset|%devwatch free)[^`]*)`", self.stderr.splitlines()[-1]))


class Kernel:
    def __init__(self, start, folder, name="kernel", env=None):
        file, _ = write_connection_file(str(folder / f"{name}.json"), ip=f"{folder}/{name}", transport="ipc")
        env = {"IPYTHONDIR": str(folder / f"{name}-ipython")} | (env or {})
        self.running = start(sys.executable, "-m", "ipykernel_launcher", "-f", file, env=env)
        self.client = BlockingKernelClient(connection_file=file)
        self.client.load_connection_file()
        self.client.start_channels(hb=False)
        self.client.wait_for_ready(PATIENCE)

    def send(self, code):
        return self.client.execute(textwrap.dedent(code).strip(), stop_on_error=False)

    def collect(self, request):
        streams = {"stdout": "", "stderr": ""}
        while True:
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            if message["parent_header"].get("msg_id") == request:
                if message["msg_type"] == "stream":
                    streams[message["content"]["name"]] += message["content"]["text"]
                if message["content"].get("execution_state") == "idle":
                    break
        while (reply := self.client.get_shell_msg(timeout=PATIENCE))["parent_header"]["msg_id"] != request:
            pass
        return Outcome(reply["content"].get("ename"), **streams)

    def run(self, code):
        return self.collect(self.send(code))

    def quietly(self, code):
        """Runs a cell that must finish, with no word from devwatch."""
        outcome = self.run(code)
        assert (outcome.error, outcome.stderr) == (None, "")
        return outcome.stdout

    def value(self, expression):
        return json.loads(self.quietly(f"print(__import__('json').dumps({expression}))"))
