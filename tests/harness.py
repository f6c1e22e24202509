"""A real cluster in a temporary directory, driven through the user's commands and the Python API."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import supple

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
PATIENCE = 60  # seconds; only a failing test ever waits this long
NOBODY = 65534

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it changes user, host name or mounts")


def as_nobody(read_anything=True):
    """Python may be installed where only root can read. That one capability gives no power over processes."""
    capability = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"] if read_anything else []
    return ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", *capability]


def until(condition):
    """Return the condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(pid):
    """Return when it is dead, and its sockets and locks have gone with it."""
    os.kill(pid, signal.SIGKILL)
    until(lambda: not alive(pid))


class PuppetError(Exception):
    pass


class Puppet:
    """The test's end of one process of puppet.py."""

    def __init__(self, sock):
        sock.settimeout(PATIENCE)
        self._socket, self._lines = sock, sock.makefile("rw")
        hello = json.loads(self._lines.readline())
        self.pid, self.env, self.cwd, self.argv = (hello[key] for key in ("pid", "env", "cwd", "argv"))
        self.rank, self.size = int(self.env["SUPPLE_RANK"]), int(self.env["SUPPLE_SIZE"])

    def __call__(self, expression):
        self.begin(expression)
        return self.result()

    def begin(self, expression):
        print(expression, file=self._lines, flush=True)

    def result(self):
        answer = json.loads(self._lines.readline())
        if "error" in answer:
            raise PuppetError(answer["error"])
        return answer["value"]

    def exit(self, code=0):
        self.begin(f"sys.exit({code})")
        self.wait()

    def wait(self):
        until(lambda: not alive(self.pid))

    def ignore(self, number=signal.SIGTERM):
        self(f"signal.signal({number}, signal.SIG_IGN)")

    def close(self):
        with suppress(OSError):
            self._lines.close()
        self._socket.close()


class Site:
    def __init__(self, directory):
        self.home, self.work = directory / "home", directory / "work"
        self.work.mkdir()
        self.prefix = []  # what each command runs under
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SUPPLE"))}
        self.env |= {"SUPPLE_HOME": str(self.home), "PATH": f"{BIN}:{os.defpath}", "CUDA_VISIBLE_DEVICES": ""}
        # A Slurm that is installed here must not make this look like a login node.
        self.env["SLURM_JOB_ID"] = "999"
        self.api = supple.connect(self.home)
        self._puppets = []
        address = f"supple-test-{os.urandom(8).hex()}"
        self._listener = socket.create_server(f"\0{address}", family=socket.AF_UNIX)
        self._listener.settimeout(PATIENCE)
        self.puppet = [sys.executable, str(ROOT / "tests" / "puppet.py"), address]

    def spawn(self, *arguments, **options):
        words = [word if isinstance(word, bytes) else str(word) for word in arguments]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        command = [*self.prefix, BIN / "supple", *words]
        return subprocess.Popen(command, cwd=self.work, env=self.env, errors="surrogateescape", **options)

    def run(self, *arguments, status=0):
        """Run `supple`, and return its output and its messages."""
        process = self.spawn(*arguments)
        try:
            out, err = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
        assert "Traceback" not in err, err
        assert process.returncode == status, err
        return out, err

    def out(self, *arguments):
        return self.run(*arguments)[0]

    def error(self, *arguments, status=2):
        out, err = self.run(*arguments, status=status)
        assert not out
        return err

    def json(self, *arguments):
        return json.loads(self.out(*arguments, "--json"))

    def up(self, nodes=1, cpus=4, terms="", **settings):
        config = self.work / "cluster.toml"
        config.write_text("".join(f"{name} = {value}\n" for name, value in settings.items()) + terms)
        self.run("up", "--nodes", nodes, "--cpus", cpus, "--config", config)
        return self

    def submit(self, options="", *command):
        """Submit the command, by default a puppet, and return the id."""
        return self.out("submit", *options.split(), "--", *(command or self.puppet)).strip()

    def start(self, options=""):
        """Submit a puppet, and return the id and the process."""
        return self.submit(options), self.arrival()

    def arrival(self):
        self._puppets.append(Puppet(self._listener.accept()[0]))
        return self._puppets[-1]

    def arrivals(self, count):
        return sorted((self.arrival() for _ in range(count)), key=lambda puppet: puppet.rank)

    def show(self, id):
        return self.json("show", id)

    def sizes(self, id):
        return [change["size"] for change in self.show(id)["sizes"]]

    def wait(self, id):
        self.spawn("wait", id).communicate(timeout=PATIENCE)
        return self.show(id)

    def output(self, id):
        return (self.work / f"supple-{id}.out").read_text(errors="surrogateescape")

    def controller(self):
        return self.json("status")["controller_pid"]

    def agent(self, node="n1"):
        return next(each["agent_pid"] for each in self.json("nodes") if each["name"] == node)

    def daemons(self):
        """The controller, agents and keepers that were started for this cluster."""
        found = psutil.process_iter(["cmdline"])
        named = [each for each in found if str(self.home) in (each.info["cmdline"] or ())[3:4]]
        return [each for each in named if alive(each.pid)]

    def close(self):
        self.api.close()
        self._listener.close()
        for puppet in self._puppets:
            puppet.close()
        for daemon in self.daemons():
            with suppress(psutil.Error):
                for process in [daemon, *daemon.children(recursive=True)]:
                    with suppress(psutil.Error):
                        process.kill()
        with suppress(OSError):
            subprocess.run(["rm", "-rf", json.loads((self.home / "controller.json").read_text())["runtime"]])
        for log in self.home.glob("logs/*"):
            assert "Traceback" not in log.read_text(), log.read_text()
