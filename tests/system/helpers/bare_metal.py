# SPDX-License-Identifier: GPL-2.0-or-later
"""This host's own programs and kernel, as a peer that knows nothing of us."""

import contextlib
import os
import signal
import subprocess
import tempfile
from types import SimpleNamespace

from pvrdma_lab.host import PATH
from pvrdma_lab.host.architecture import HOST
from pvrdma_lab.machine.agent import Result
from pvrdma_lab.machine.qemu import SLOWNESS
from rig import workloads


class Job:
    def __init__(self, script, stack):
        programs = workloads.programs()
        self.script = script
        self._output = stack.enter_context(tempfile.TemporaryFile("w+"))
        self._process = subprocess.Popen(
            ["sh", "-ec", script], stdin=subprocess.DEVNULL,
            stdout=self._output, stderr=self._output, start_new_session=True,
            env={"PATH": f"{PATH}:{programs}/usr/sbin",
                 "LD_LIBRARY_PATH": f"{programs}/usr/lib/{HOST.triplet}"})
        stack.callback(self.kill)

    def running(self):
        return self._process.poll() is None

    def result(self, seconds=60):
        status = self._process.wait(seconds * SLOWNESS)
        self._output.seek(0)
        return Result(status, self._output.read(), "")

    def wait(self, seconds=60):
        result = self.result(seconds)
        assert not result.status, f"{self.script}\n{result.output}"
        return result.output

    def kill(self):
        if self.running():
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class BareMetal(contextlib.ExitStack):
    """It has as much of a Guest as the tests' helpers use."""

    def __init__(self, ip, ip6):
        super().__init__()
        self.ip, self.ip6 = ip, ip6
        self.devices = [SimpleNamespace(ip=ip)]

    def start(self, script):
        return Job(script, self)

    def run(self, script, seconds=60):
        return self.start(script).wait(seconds)

    def until(self, script, seconds=60):
        self.run(f"until {script}\ndo sleep 0.1; done", seconds)

    def wait_listen(self, port, kind):
        assert kind == "rdma_cm"
        self.until(f"rdma resource show cm_id | "
                   f"grep -q 'LISTEN.*src-addr [^ ]*:{port} '")
