"""What `simulate` and `workload` share: naming a log and a machine, and accounting for the log's rows."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from gzip import GzipFile
from io import TextIOWrapper
from typing import Any, TextIO

from supple.core.errors import UsageError
from supple.core.spec import MAX_SIZE
from supple.formats.logs.source import read_json, read_workload
from supple.formats.logs.workload import ReadOptions, Workload
from supple.formats.site import Site, SiteNode, pool
from supple.formats.text import listed, printable
from supple.sim.scenario import NO_PLACE, TOO_LARGE

GENERATORS = ("mix", "esp", "esp-throughput", "esp-evolving")
GENERATED_PROCESSORS = 512
MIX_JOBS, MIX_LOAD = 5000, 0.75


def bounded(kind: type, least: float, most: float) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            value = float(text[:-1]) / 100 if text.endswith("%") and kind is float else kind(text)
            if least <= value <= most:
                return value
        except ValueError:
            pass
        raise ArgumentTypeError(
            f"give a {'whole ' * (kind is int)}number from {least:.10g} to {most:.10g}, not {text!r}"
        )

    return read


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument(
        "log",
        metavar="LOG",
        help=f"a file, - for standard input, a cluster's state directory, or one of {', '.join(GENERATORS)}",
    )
    add = command.add_argument_group("the machine, where the log does not say").add_argument
    add("--processors", type=bounded(int, 1, MAX_SIZE), metavar="N", help="one pool of so many")
    add("--cluster", action="append", metavar="FILE", help="Supple's cluster file, or slurm.conf and topology.conf")
    add = command.add_argument_group("reading the log").add_argument
    add(
        "--columns",
        default="",
        metavar="LIST",
        help="such as submit=Queued,run=Used:minutes; or all the names, if it has no header",
    )
    add("--date-format", default="", metavar="FORMAT", help="as for strptime; or seconds, or a spreadsheet's days")
    add(
        "--flops", type=bounded(float, 1, 1e30), default=0.0, metavar="RATE", help="of a node, for Batsim and ElastiSim"
    )
    add("--bandwidth", type=bounded(float, 1, 1e30), default=0.0, metavar="RATE", help="likewise, in bytes a second")
    add("--application-model", default="", metavar="FILE", help="for all jobs of an ElastiSim workload")
    add = command.add_argument_group("the generated mix").add_argument
    add("--jobs", type=bounded(int, 1, 10**7), metavar="N", help=f"default {MIX_JOBS}")
    add("--load", type=bounded(float, 0.01, 10), metavar="SHARE", help=f"default {MIX_LOAD}")


def is_generated(given: Namespace) -> bool:
    return given.log in GENERATORS and not os.path.isfile(given.log)


def load(given: Namespace, seeds: list[int]) -> tuple[list[Workload], Site | None]:
    """One workload, or from a generator one for each seed; and the machine, if anything names one."""
    if (given.jobs or given.load) and not (given.log == "mix" and is_generated(given)):
        raise UsageError("--jobs and --load shape the generated mix, and no other workload")
    given.terms = None  # a cluster file of Supple's has some
    site = _given_site(given)
    options = ReadOptions(given.columns, given.date_format, given.flops, given.bandwidth, given.application_model)
    if is_generated(given):
        site = site or pool(GENERATED_PROCESSORS, "the default; see --processors")
        return [_generate(given, site.cpus, seed) for seed in seeds], site
    if os.path.isdir(given.log) or os.path.basename(given.log) == "state.db":
        workload, own_site = _history(given.log.removesuffix("state.db") or ".")
        return [workload], site or own_site
    if given.log != "-" and not os.path.exists(given.log):
        raise UsageError(f"there is no file {given.log}; with no log at hand, try one of {', '.join(GENERATORS)}")
    workload = read_workload("/dev/stdin" if given.log == "-" else given.log, options)
    if workload.processors > MAX_SIZE and not site:
        raise UsageError(f"{given.log} states {workload.processors} processors, over {MAX_SIZE}; give --processors")
    if site and workload.in_nodes and not site.pooled:
        site = pool(len(site.nodes), f"those of {site.source}, since the log counts whole nodes")
    return [workload], site or (pool(workload.processors, "as the log says") if workload.processors else None)


def require_jobs(name: str, workload: Workload) -> None:
    if not workload.rows:
        raise UsageError(f"{name} has no rows, so there is no job to replay")
    if not workload.jobs:
        reasons = "; ".join(f"{reason}: {count}" for reason, count in workload.skipped.items())
        advice = "; check --processors or --cluster" if workload.skipped.keys() & {TOO_LARGE, NO_PLACE} else ""
        raise UsageError(
            f"none of the {workload.rows} rows of {name} is a job that can be replayed ({reasons}){advice}"
        )


def account(workload: Workload, repaired: dict[str, int]) -> dict[str, object]:
    return {
        "rows": workload.rows,
        "used": len(workload.jobs),
        "skipped": dict(sorted(workload.skipped.items())),
        "repaired": dict(sorted(repaired.items())),
        "skipped_lines": workload.skipped_lines,
    }


def account_lines(workload: Workload, repaired: dict[str, int]) -> Iterator[str]:
    yield f"{workload.format}: {workload.rows:,} rows, {len(workload.jobs):,} used"
    for reason, count in sorted(workload.skipped.items()):
        lines = [str(line) for line in workload.skipped_lines.get(reason, ())]
        where = f" (line{'s' * (count > 1)} {listed(lines[:5])}{'...' * (count > 5)})" if lines else ""
        yield f"{count:>9,} skipped: {printable(reason)}{where}"
    for reason, count in sorted(repaired.items()):
        yield f"{count:>9,} repaired: {printable(reason)}"


def check_target(path: str, given: Namespace) -> None:
    """Before the work, so that a typing mistake costs neither that nor a log."""
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else os.path.dirname(path) or ".", os.W_OK):
        raise UsageError(f"cannot write {path}; name a file in a directory that exists and is yours")
    for source in (given.log, given.application_model, vars(given).get("config") or "", *(given.cluster or ())):
        if os.path.isfile(path) and os.path.isfile(source) and os.path.samefile(path, source):
            raise UsageError(f"{path} is an input, and would be overwritten; choose another name")


@contextmanager
def writing(path: str) -> Iterator[TextIO]:
    try:
        raw = GzipFile(path, "wb", mtime=0) if path.endswith(".gz") else open(path, "wb")  # noqa: SIM115
        with TextIOWrapper(raw, encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None


def _given_site(given: Namespace) -> Site | None:
    if given.processors and given.cluster:
        raise UsageError("give --processors or --cluster, not both")
    if not given.cluster:
        return pool(given.processors, "--processors") if given.processors else None
    from supple.formats import files, slurm_conf

    with files.open_text(path := given.cluster[0]) as file:
        if slurm_conf.recognises(file.read(files.MAX_LINE)):
            return slurm_conf.read_slurm_conf(given.cluster)
    from supple.client.config import checked, read_config

    try:
        settings = checked(read_config(path))
    except UsageError as error:
        raise UsageError(f"--cluster takes a slurm.conf, or Supple's cluster file in TOML; {error}") from None
    if not (settings.cpus and settings.node_names) or len(given.cluster) > 1:
        raise UsageError(f"{path} is no slurm.conf, so it must be the only cluster file, and set nodes and cpus")
    given.terms = settings.terms
    names = [f"n{number + 1}" for number in range(len(settings.node_names))]
    return Site([SiteNode(name, settings.cpus, gpus=settings.gpus or 0) for name in names], os.path.basename(path))


def _generate(given: Namespace, processors: int, seed: int) -> Workload:
    from supple.sim import generators

    if given.log == "mix":
        return generators.mix(processors, seed, given.jobs or MIX_JOBS, given.load or MIX_LOAD)
    if given.log == "esp-evolving":
        return generators.evolving_esp(processors, seed)
    return generators.esp(processors, seed, throughput=given.log != "esp")


def _history(home: str) -> tuple[Workload, Site | None]:
    from supple.client.cluster import connect

    if not os.path.exists(os.path.join(home, "state.db")):
        raise UsageError(f"{home} is a directory, but no cluster's; name a log in it")
    with connect(home) as cluster:
        rows = b",".join(page[1:-1] for page in cluster.job_pages(ended=True) if page != b"[]")
        cpus = sum(node.cpus for node in cluster.nodes())
    return read_json(b"[%b]" % rows, home, ReadOptions()), pool(cpus, "the cluster's") if cpus else None
