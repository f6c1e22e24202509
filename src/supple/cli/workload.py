"""`supple workload`."""

import gc
from collections.abc import Iterable, Iterator

from supple.cli import logs
from supple.cli.output import parser, print_json, print_lines, print_table
from supple.experiments.description import BURST_SECONDS, Section, describe
from supple.formats.logs.swf import swf_lines
from supple.formats.logs.workload import Workload
from supple.formats.text import duration, printable, rough_duration
from supple.sim.scenario import count_repairs, keep_those_that_fit, put_in_order

BAR_WIDTH = 40
WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


def workload(arguments: list[str]) -> None:
    command = parser("workload", json=True)
    command.add_argument("--swf", metavar="FILE", help="also write its jobs in the Standard Workload Format")
    command.add_argument("--seed", type=logs.bounded(int, 0, 2**32), default=1, metavar="N", help="of a generator")
    logs.add_arguments(command)
    given = command.parse_args(arguments)
    gc.disable()
    if given.swf:
        logs.check_target(given.swf, given)
    (log,), site = logs.load(given, [given.seed])
    if site:
        keep_those_that_fit(log, site)
    logs.require_jobs(given.log, log)
    put_in_order(log.jobs)
    processors, repaired = site.cpus if site else 0, count_repairs(log.jobs)
    facts = describe(log, processors)
    if given.swf:
        with logs.writing(given.swf) as file:
            file.writelines(swf_lines(log.jobs, _header(log, processors)))
    if given.json:
        print_json({"workload": logs.account(log, repaired), **facts, "assumptions": log.assumptions})
    else:
        print_lines([*logs.account_lines(log, repaired), *map(printable, log.assumptions), ""])
        _print(facts)


def _header(log: Workload, processors: int) -> dict[str, object]:
    start = None if log.epoch is None else round(log.epoch + log.jobs[0].submit)
    header = {
        "MaxProcs": processors,
        "UnixStartTime": start,
        "TimeZone": round(log.zone_offset),
        "TimeZoneString": start and log.zone,
    }
    return {name: value for name, value in header.items() if value}


def _print(facts: Section) -> None:
    load = f"{facts['load']:.1%} of {facts['processors']:,} {facts['unit']}s" if facts["load"] else ""
    users, arrivals, bursts = facts["users"], facts["arrivals"], facts["arrivals"]["burst_share"]
    rows = [
        ("submitted over", rough_duration(facts["span_s"])),
        ("work", f"{facts['cpu_hours']:,.1f} {facts['unit']} hours"),
        ("offered load", load or ("not known without --processors or --cluster" if facts["span_s"] else "")),
        ("run times", _spread(facts["run_time_s"])),
        ("recorded waits", _spread(facts["recorded_wait_s"])),
        ("users", users["count"] or "not in the log"),
        ("in bursts", bursts and f"{bursts:.0%} of the jobs follow their user's last within {BURST_SECONDS} s"),
    ]
    print_table([row for row in rows if row[1]])
    _print_shares("SIZE", [(row["size"], row) for row in facts["sizes"]])
    clock = arrivals["zone"] or "counted from the log's start"
    print_lines(_bars(f"Submissions by hour ({clock})", [f"{hour:02}" for hour in range(24)], arrivals["by_hour"]))
    if arrivals["by_weekday"]:
        print_lines(_bars("Submissions by day", WEEKDAYS, arrivals["by_weekday"]))
    if users["top"]:
        _print_shares("USER", [(row["user"], row) for row in users["top"]])
    print_lines(_estimates(facts["estimates"]))


def _spread(spread: Section | None) -> str:
    names = {"median": "p50", "mean": "mean", "9 in 10 under": "p90", "longest": "max"}
    return ", ".join(f"{word} {rough_duration(spread[key])}" for word, key in names.items()) if spread else ""


def _print_shares(title: str, rows: list[tuple[str, Section]]) -> None:
    used = any(row.get("median_used_share") for _, row in rows)
    table = [(title, "JOBS", "OF JOBS", "OF CPU TIME", "MEDIAN USE OF LIMIT" * used)]
    for name, row in rows:
        use = f"{row['median_used_share']:.0%}" if row.get("median_used_share") else ""
        table.append((name, f"{row['jobs']:,}", f"{row['job_share']:.1%}", f"{row['cpu_time_share']:.1%}", use))
    print_lines([""])
    print_table(table, right_from=1)


def _bars(title: str, labels: Iterable[str], counts: list[int]) -> Iterator[str]:
    yield from ("", title)
    for label, count in zip(labels, counts, strict=True):
        yield f"  {label} {count / sum(counts):6.1%} {'#' * round(BAR_WIDTH * count / max(counts))}"


def _estimates(estimates: Section | None) -> Iterator[str]:
    if estimates is None:
        yield from ("", "The log has no time limits, so nothing can be said of its users' estimates.")
        return
    labels = [f"{tenth * 10:>2}-{tenth * 10 + 9}%".ljust(6) for tenth in range(10)] + ["   all"]
    title = f"How much of its time limit a job uses (median {estimates['median_used_share']:.0%})"
    yield from _bars(title, labels, [*estimates["by_tenth_used"], estimates["reached_limit"]])
    limits = (
        f"{duration(each['limit_s'])} ({each['jobs'] / estimates['jobs']:.0%})"
        for each in estimates["commonest_limits"]
    )
    yield f"The commonest limits: {', '.join(limits)}"
