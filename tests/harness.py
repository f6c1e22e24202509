"""A real cluster in a temporary directory, driven through the user's commands and the Python API."""

import json
import os
import shutil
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


def kill_family(process):
    with suppress(psutil.Error):
        family = [process, *process.children(recursive=True)]
        for member in family:
            with suppress(psutil.Error):
                member.kill()
        until(lambda: not any(alive(member.pid) for member in family))


def cgroups_of(runtime):
    """Those that the agents in this directory have made, innermost first."""
    found = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        for mount in [Path("/sys/fs/cgroup"), *Path("/sys/fs/cgroup").glob("*")]:
            for tail in ("/job-*", ""):
                found += (mount / line.split(":", 2)[2].lstrip("/")).glob(f"{runtime.name}*{tail}")
    return list(dict.fromkeys(found))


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
        self._puppets, self._agents = [], []
        self.runtimes = set()  # the directories that its daemons have made under /tmp
        address = str(directory / "puppets")
        self._listener = socket.create_server(address, family=socket.AF_UNIX, backlog=128)
        os.chmod(address, 0o666)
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
        self.note_runtimes(self.home)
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
        config.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items()) + terms)
        self.run("up", "--nodes", nodes, "--cpus", cpus, "--config", config)
        return self

    def start_agent(self, name, *options, prefix=(), file=None, cpus=4, env=None):
        """Run `supple agent`, with a state directory of its own as on another machine."""
        home = self.home.with_name(f"home-{name}")
        command = [*prefix, BIN / "supple", "agent", "--join", file or self.home / "join.json", "--name", name]
        command += [*(["--cpus", cpus] if cpus is not None else []), *options]
        with open(home.with_suffix(".log"), "ab") as log:
            env = self.env | {"SUPPLE_HOME": str(home)} | (env or {})
            agent = subprocess.Popen(list(map(str, command)), env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        agent.home, agent.log = home, home.with_suffix(".log")
        self._agents.append(agent)
        return agent

    def join(self, name, *options, **details):
        """The same, but it returns when the node is up."""
        agent = self.start_agent(name, *options, **details)
        until(lambda: (node := self.nodes().get(name)) and node.agent_pid == agent.pid)
        return agent

    def nodes(self):
        return {node.name: node for node in self.api.nodes()}

    def log(self):
        return (self.home / "logs" / "controller.log").read_text()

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
        marks = {str(self.home), *(str(agent.args[agent.args.index("--join") + 1]) for agent in self._agents)}
        named = [each for each in found if marks.intersection((each.info["cmdline"] or ())[3:5])]
        return [each for each in named if alive(each.pid)]

    def note_runtimes(self, home):
        with suppress(OSError):
            for path in [*home.glob("controller.json"), *home.glob("agents/*/*.json")]:
                self.runtimes.add(Path(json.loads(path.read_text())["runtime"]))

    def close(self):
        self.note_runtimes(self.home)
        self.api.close()
        self._listener.close()
        for puppet in self._puppets:
            puppet.close()
        for daemon in self.daemons():
            kill_family(daemon)
        for agent in self._agents:
            agent.kill()
            agent.wait()
            self.note_runtimes(agent.home)
        for runtime in self.runtimes:
            shutil.rmtree(runtime, ignore_errors=True)
            for group in cgroups_of(runtime):
                with suppress(OSError):
                    group.rmdir()
        for log in [*self.home.glob("logs/*"), *(agent.log for agent in self._agents)]:
            assert "Traceback" not in log.read_text(), log.read_text()
