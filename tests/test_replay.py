"""`supple simulate`: policies, elastic jobs, sweeps and output."""

import json
import os
import pty
import random
import subprocess
from collections import Counter
from itertools import accumulate, pairwise

import pytest
from harness import BIN
from logs import histories, simulate, supple, swf

from supple.core.terms import Terms
from supple.formats.logs.job import LoggedJob
from supple.formats.logs.traits import Needs
from supple.formats.site import Site, SiteNode, pool
from supple.policy.presets import PRESETS, build
from supple.sim.elasticity import Elasticity
from supple.sim.replay import Replay


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def replayed(rows, processors, *options):
    supple("simulate", "-", "--schedule", "s.csv", *options, input=swf(rows, processors))
    return list(histories("s.csv").values())


@pytest.mark.parametrize(
    ("policy", "starts"),
    [("fcfs", [0, 100, 200, 300, 300]), ("easy", [0, 100, 303, 3, 100]), ("conservative", [0, 100, 200, 300, 4])],
)
def test_who_may_pass_whom(policy, starts):
    rows = [(0, 100, 3, 100), (1, 100, 2, 100), (2, 100, 4, 100), (3, 300, 1, 300), (4, 50, 1, 50)]
    assert [sizes[0][0] for sizes in replayed(rows, 4, "--policy", policy)] == starts


@pytest.mark.parametrize(("policy", "start"), [("easy", 1200), ("easy-plus-plus", 102)])
def test_a_prediction_lets_a_job_backfill_that_its_limit_would_not(policy, start):
    rows = [(0, 10, 1, 5000, 7), (0, 30, 1, 5000, 7), (100, 1000, 3, 1000), (101, 100, 4, 100), (102, 20, 1, 5000, 7)]
    assert replayed(rows, 4, "--policy", policy)[-1][0][0] == start


def speed(logged, size):
    serial = 0.25 / (logged - 1)
    return size / (1 + serial * (size - 1)) / (logged / (1 + serial * (logged - 1)))


def test_a_malleable_job_follows_amdahls_law_and_pays_for_each_resize():
    first, second = replayed([(0, 1000, 4, 2000), (100, 50, 1, 50)], 8, "--policy", "equipartition", "--malleable", 1)
    left = 1000 - 100 * speed(4, 8) - 40 * speed(4, 7)
    assert first == [(0, 8), (100, 7), (150, 8), (pytest.approx(160 + left / speed(4, 8)), 0)]
    assert second == [(100, 1), (150, 0)]


@pytest.mark.parametrize(
    ("policy", "sizes"),
    [("min", [[12, 10, 9], [2], [1]]), ("pref", [[12, 4, 3], [8], [1]]), ("avg", [[12, 10, 9], [2], [1]])],
)
def test_a_published_strategy_takes_a_newcomers_whole_need_from_the_running_jobs(policy, sizes):
    rows = [(0, 1000, 4, 1000), (100, 1000, 8, 1000), (200, 1000, 1, 1000)]
    found = replayed(rows, 12, "--policy", policy, "--malleable", 1)
    assert [[size for time, size in job if time <= 200] for job in found] == sizes


def test_an_evolving_job_asks_after_30_percent_and_goes_back_after_80():
    (sizes,) = replayed([(0, 1000, 4, 1000)], 16, "--policy", "adaptive", "--evolving", 1, "--pause", 0)
    times = accumulate([0, 300 / speed(4, 2), 500 / speed(4, 8), 200 / speed(4, 2)])
    assert sizes == list(zip(map(pytest.approx, times), [2, 8, 2, 0], strict=True))


def test_a_moldable_job_starts_on_what_is_free_and_stays_so():
    _, sizes = replayed([(0, 10, 1, 10), (1, 100, 4, 100)], 4, "--policy", "adaptive", "--moldable", 1)
    assert sizes == [(1, 3), (pytest.approx(1 + 100 / speed(4, 3)), 0)]


@pytest.mark.parametrize("drawn", [False, True])
def test_each_kind_gets_its_share(drawn):
    elasticity = Elasticity(malleable=0.5, moldable=0.2, evolving=0.3, random=drawn, seed=4)
    kinds = Counter(map(elasticity.kind, range(1, 10001)))
    assert kinds == pytest.approx({"malleable": 5000, "moldable": 2000, "evolving": 3000}, abs=150 if drawn else 1)


def random_jobs(rng, cpus):
    submits = accumulate(rng.choice([0, 0, 1, 10, 60]) for _ in range(80))
    jobs = []
    for number, submit in enumerate(submits, 1):
        limit = rng.choice([10, 60, 100, 600])
        run = rng.choice([limit, rng.randint(1, limit)])
        jobs.append(LoggedJob(number, submit, run, rng.choice([1, 2, rng.randint(1, cpus)]), limit, str(number % 3)))
    return jobs


@pytest.mark.parametrize("policy", PRESETS)
@pytest.mark.parametrize("seed", range(25))
def test_every_job_does_its_work_and_the_machine_is_never_overbooked(policy, seed):
    rng = random.Random(seed)
    jobs, site = random_jobs(rng, 16), pool(16, "")
    if seed % 2:
        site = Site([SiteNode(f"n{number}", 4, 1000) for number in range(4)], "")
        for job in jobs:
            job.needs = Needs(nodes=rng.choice([0, -(-job.size // 4)]), memory=rng.randint(0, 250) * job.size)
    elasticity = Elasticity(0.3, 0.2, 0.2) if PRESETS[policy].elastic else None
    schedule = Replay(jobs, site, build(Terms(policy=policy)), elasticity).run()
    changes = Counter()
    for position, job in enumerate(jobs):
        done, pieces = 0, list(schedule.pieces(position, job))
        for step, (since, until, size) in enumerate(pieces):
            done += max(until - since - 10 * bool(step), 0) * (speed(job.size, size) if size != job.size else 1)
            changes.update({since: size})
            changes.subtract({until: size})
        assert pieces[0][0] >= job.submit
        assert done == pytest.approx(job.run)
    assert max(accumulate(changes[time] for time in sorted(changes))) <= 16


@pytest.mark.parametrize("seed", range(25))
def test_under_conservative_with_exact_limits_no_later_job_delays_an_earlier_one(seed):
    jobs = random_jobs(random.Random(seed), 16)
    for job in jobs:
        job.limit = job.run

    def starts(count):
        return Replay(jobs[:count], pool(16, ""), build(Terms(policy="conservative")), None).run().starts

    assert starts(40) == starts(80)[:40]


@pytest.mark.parametrize("policy", PRESETS)
def test_a_policy_decides_the_same_until_a_true_run_time_shows(policy):
    def starts(run_of_long_jobs):
        jobs = random_jobs(random.Random(3), 16)
        for job in jobs:
            job.run = run_of_long_jobs if job.limit == 600 else job.run
        return Replay(jobs, pool(16, ""), build(Terms(policy=policy)), None).run().starts

    early = [[start if start < 500 else None for start in starts(run)] for run in (500, 590)]
    assert early[0] == early[1]
    assert starts(500) != starts(590)


def test_esp_has_its_published_order_and_makespan():
    options = ["esp-throughput", "--seed", 0]
    assert simulate(*options, "--exact-limits", "--policy", "easy")["runs"][0]["makespan_s"] == 12458
    supple("workload", *options, "--swf", "esp.swf")
    with open("esp.swf") as file:
        runs = [int(line.split()[3]) for line in file if not line.startswith(";")]
    assert (len(runs), runs[:10]) == (228, [267, 267, 267, 1432, 1432, 322, 267, 725, 1846, 725])
    drained = simulate("esp", "--seed", 0, "--exact-limits", "--policy", "easy")
    assert (drained["workload"]["used"], drained["runs"][0]["makespan_s"]) == (230, 14872)


def test_the_same_input_and_seed_give_the_same_bytes_compiled_or_not(tmp_path):
    def outputs(seed, *options, **variables):
        files = ["--schedule", "s.csv", "--report", "r.html", "--seed", seed]
        out = supple("simulate", "mix", "--jobs", 700, "--malleable", 0.5, *files, *options, env=os.environ | variables)
        return out, *((tmp_path / name).read_bytes() for name in ("s.easy.csv", "s.adaptive.csv", "r.html"))

    first = outputs(5, PYTHONHASHSEED="1")
    assert outputs(5, "--workers", 1, PYTHONHASHSEED="2", SUPPLE_COMPILED="0", TZ="Asia/Tokyo") == first
    assert all(a != b for a, b in zip(first, outputs(6), strict=True))


SWEEP = ["mix", "--jobs", 900, "--policy", "easy,adaptive", "--malleable", "0,1", "--seed", "1,2"]


def test_a_sweep_gives_what_its_runs_give_alone():
    runs = simulate(*SWEEP, "--workers", 2)["runs"]
    assert [(run["seed"], run["malleable"], run["policy"]) for run in runs[3:5]] == [(1, 1, "adaptive"), (2, 0, "easy")]
    assert runs[-1:] == simulate(*SWEEP[:3], "--policy", "adaptive", "--malleable", 1, "--seed", 2)["runs"]


def test_a_sweep_on_dask_gives_the_same():
    from distributed import LocalCluster

    with LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as cluster:
        assert simulate(*SWEEP, "--dask", cluster.scheduler_address, "--report", "r.html") == simulate(*SWEEP)
        assert cluster.scheduler.n_tasks >= 6


def test_a_long_run_shows_a_progress_bar_on_a_terminal():
    ours, theirs = pty.openpty()
    command = [BIN / "supple", "simulate", "mix", "--jobs", "100000", "--malleable", "1"]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TQDM_NCOLS": "80", "TQDM_NROWS": "24"}) as process:
        os.close(theirs)
        seen = b""
        while b"jobs/s" not in seen:
            seen += os.read(ours, 1000)
        process.send_signal(2)
    os.close(ours)
    assert process.returncode == 130


def test_the_table_sets_recorded_waits_beside_simulated_ones():
    log = "submit,wait,run,cpus\n0,600,60,1\n0,1200,60,1\n"
    lines = supple("simulate", "-", "--processors", 1, "--policy", "easy", input=log).splitlines()
    assert [line.split()[:4] for line in lines[1:3]] == [
        ["easy", "0.5", "min", "1.0"],
        ["as", "recorded", "15.0", "min"],
    ]


def test_ids_stay_text_in_a_schedule():
    log = 'id,submit,run,cpus\n=1+1,0,5,1\n"a,b",0,5,1\n'
    supple("simulate", "-", "--processors", 2, "--policy", "easy", "--schedule", "s.csv", input=log)
    assert list(histories("s.csv")) == ["'=1+1", "a,b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--policy best", "the policies are fcfs, easy"),
        ("--malleable 50", "from 0 to 1"),
        ("--malleable nan", "from 0 to 1"),
        ("--malleable 0.6 --evolving 0.6", "add up to more than 1"),
        ("--processors 0", "from 1 to"),
        ("--processors 1", "larger than the machine: 1"),
        ("--schedule log.swf", "would be overwritten"),
        ("--report missing/r.html", "cannot write missing/r.html"),
        ("--missing-limit 1h", "write MINUTES"),
    ],
)
def test_a_wrong_call_is_refused_with_the_cause(tmp_path, options, message):
    (tmp_path / "log.swf").write_text(swf([(0, 1, 2, 1)], 2))
    assert message in supple("simulate", "log.swf", *options.split(), status=2)


def test_workload_describes_what_is_submitted():
    rows = [(9 * 3600, 100, 1, 1000, 1), (9 * 3600 + 30, 300, 4, 300, 1), (33 * 3600, 50, 3, 200, 2)]
    log = "; UnixStartTime: 1704067200\n; TimeZoneString: Europe/Berlin\n" + swf(rows, 4)
    facts = json.loads(supple("workload", "-", "--json", input=log))
    assert facts["load"] == pytest.approx(1450 / (4 * 86400))
    assert [(row["size"], row["jobs"]) for row in facts["sizes"]] == [("1", 1), ("3-4", 2)]
    arrivals = facts["arrivals"]
    assert (arrivals["by_hour"][10], arrivals["by_weekday"][:2], arrivals["burst_share"]) == (3, [2, 1], 1 / 3)
    assert [(row["user"], row["median_used_share"]) for row in facts["users"]["top"]] == [("1", 0.55), ("2", 0.25)]
    assert (facts["estimates"]["median_used_share"], facts["estimates"]["reached_limit"]) == (0.25, 1)
    assert "10 100.0% ####" in supple("workload", "-", input=log)


def test_the_mix_offers_its_load_mostly_by_day():
    facts = json.loads(supple("workload", "mix", "--load", 0.6, "--json"))
    assert facts["load"] == pytest.approx(0.6, rel=0.02)
    assert facts["arrivals"]["by_hour"][14] > 2 * facts["arrivals"]["by_hour"][3]
    assert all(a["cpu_time_share"] >= b["cpu_time_share"] for a, b in pairwise(facts["users"]["top"]))
