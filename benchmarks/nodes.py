"""Times launches on many nodes. Run it with `make bench-nodes` while the machine is otherwise idle."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
from run import alternate, show
from systems import SUPPLE, HyperQueue

import supple

REAL = 64
CROWD = 2048
CROWD_PROCESSES = 4
ROUNDS = 15
IDLE_SECONDS = 30


class Cluster:
    """A controller with no node of its own, and agents that join it over TCP."""

    def __init__(self, directory: Path, fanout: int = 32) -> None:
        directory.mkdir()
        (directory / "cluster.toml").write_text(f'nodes = 0\nlisten = "127.0.0.1:0"\nfanout = {fanout}\n')
        self.directory, self.agents = directory, []
        self._environment = os.environ | {"SUPPLE_HOME": str(directory / "home")}
        self.command("up", "--config", str(directory / "cluster.toml"))
        self.api, self.join_file = supple.connect(directory / "home"), str(directory / "home" / "join.json")

    @property
    def controller(self) -> psutil.Process:
        return psutil.Process(self.api.status().controller_pid)

    def command(self, *arguments: str) -> None:
        subprocess.run([SUPPLE, *arguments], env=self._environment, check=True, capture_output=True)

    def start(self, *command: object) -> None:
        self.agents.append(subprocess.Popen(list(map(str, command)), env=self._environment, stderr=subprocess.DEVNULL))

    def await_nodes(self, count: int) -> None:
        while self.api.status().nodes < count:
            assert all(agent.poll() is None for agent in self.agents)
            time.sleep(0.05)

    def launch(self, nodes: int) -> float:
        """Milliseconds from the submission until the end of the last task is known and stored."""
        start = time.perf_counter()
        info = self.api.submit(["/bin/true"], nodes=nodes, each=True, output=os.devnull).wait()
        seconds = time.perf_counter() - start
        assert (info.state, len(set(info.hosts))) == ("completed", nodes), info
        return seconds * 1000

    def close(self) -> None:
        for agent in self.agents:
            agent.terminate()
        for agent in self.agents:
            agent.wait()
        for note in self.directory.glob("home/agents/*/*.json"):
            shutil.rmtree(json.loads(note.read_text())["runtime"])
        self.api.close()
        self.command("down", "--cancel")


def cpu_seconds(process: psutil.Process) -> float:
    """Of all its threads, by the scheduler's own count, which is finer than clock ticks."""
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")) / 1e9


def family_megabytes(pid: int) -> float:
    agent = psutil.Process(pid)
    return sum(each.memory_full_info().pss for each in [agent, *agent.children()]) / 1e6


def rested(trial: object) -> float:
    time.sleep(0.5)
    return trial()


def real(directory: Path, hyperqueue: str | None) -> None:
    firsts: dict[str, list[float]] = {}
    later: dict[str, list[float]] = {}
    for number in range(3):
        with ExitStack() as stack:
            ours = stack.enter_context(closing(Cluster(directory / f"real{number}")))
            for node in range(1, REAL + 1):
                ours.start(SUPPLE, "agent", "--join", ours.join_file, "--name", f"n{node}", "--cpus", 1)
            ours.await_nodes(REAL)
            trials = {"Supple": lambda ours=ours: ours.launch(REAL)}
            if hyperqueue:
                peer = stack.enter_context(closing(HyperQueue(directory / f"hq{number}", hyperqueue, REAL, 1)))
                trials["HyperQueue"] = lambda peer=peer: peer.spread(REAL) * 1000
            time.sleep(3)
            for name, trial in trials.items():
                firsts.setdefault(name, []).append(rested(trial))
            for name, values in alternate(ROUNDS // 3, {n: lambda t=t: rested(t) for n, t in trials.items()}).items():
                later.setdefault(name, []).extend(values)
    show(f"One task on each of {REAL} agents, the first launch", "ms", firsts)
    show(f"One task on each of {REAL} agents, later launches", "ms", later)


def crowd(directory: Path, hyperqueue: str | None) -> None:
    results: dict[tuple[str, str], dict[str, list[float]]] = {}
    for name, fanout in (("tree", 32), ("flat", CROWD)):
        with closing(Cluster(directory / name, fanout)) as ours:
            for label, values in _crowd_figures(ours).items():
                results.setdefault(label, {})[name] = values
    for (label, unit), samples in results.items():
        show(f"{CROWD} agents: {label}", unit, samples)


def _crowd_figures(ours: Cluster) -> dict[tuple[str, str], list[float]]:
    share, script = CROWD // CROWD_PROCESSES, Path(__file__).with_name("crowd.py")
    for part in range(CROWD_PROCESSES):
        ours.start(sys.executable, script, ours.join_file, 1 + part * share, share, ours.directory)
    ours.await_nodes(CROWD)
    controller, times, used = ours.controller, [], []
    for _ in range(ROUNDS):
        time.sleep(1)
        before = cpu_seconds(controller)
        times.append(ours.launch(CROWD))
        time.sleep(0.7)  # for the orders that follow the job's end
        used.append((cpu_seconds(controller) - before) * 1000)
    before = cpu_seconds(controller)
    time.sleep(IDLE_SECONDS)
    idle, start = (cpu_seconds(controller) - before) / IDLE_SECONDS * 100, time.perf_counter()
    ours.command("up", "--restart")
    ours.await_nodes(CROWD)
    return {
        ("a launch on all, until each has answered", "ms"): times,
        ("the controller's CPU for that", "ms"): used,
        ("the idle controller", "% of a core"): [idle],
        ("from a restart of the controller until all are back", "s"): [time.perf_counter() - start],
    }


def memory(directory: Path, hyperqueue: str | None) -> None:
    """One agent alone, so that no other shares its libraries."""
    with closing(Cluster(directory / "memory")) as ours:
        ours.start(SUPPLE, "agent", "--join", ours.join_file)
        ours.await_nodes(1)
        ours.api.submit(["/bin/true"], array="1-200", output=os.devnull).wait()
        time.sleep(1)
        show("An idle agent with its keepers", "MB, proportional", {"Supple": [family_megabytes(ours.agents[0].pid)]})


def main() -> None:
    parts = {part.__name__: part for part in (real, crowd, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--hyperqueue", metavar="PYTHON", help="a Python that has the hyperqueue package")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/var/tmp") as name:
        for part in given.parts or parts:
            parts[part](Path(name), given.hyperqueue)


if __name__ == "__main__":
    main()
