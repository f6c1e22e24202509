"""SWF, other simulators' workloads, Supple's own history, and descriptions of machines."""

import json
from pathlib import Path

import pytest
from logs import histories, simulate, supple, swf

from supple import UsageError
from supple.formats.logs.formulas import evaluate


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return name


def schedule(*arguments, policy="easy"):
    simulate(*arguments, "--policy", policy, "--schedule", "s.csv")
    return histories("s.csv")


UNTIDY = """; Version: 2.2
; MaxNodes: 8
; UnixStartTime: 0001000000
; TimeZoneString: CEST
; TimeZone: 7200
1 50 3 20.5 2 -1 -1 -1 -1 -1 1 -1 -1 -1 -1 -1 -1 -1
2 0 0 0 2 -1 -1 2 60 -1 1 1 1 -1 -1 -1 -1 -1
3 0 0 -1 2 -1 -1 2 60 -1 1 1 1 -1 -1 -1 -1 -1
4 -1 0 9 2 -1 -1 2 60 -1 1 1 1 -1 -1 -1 -1 -1
5 0 0 9 -1 -1 -1 -1 60 -1 1 1 1 -1 -1 -1 -1 -1
6 0 0 9 16 -1 -1 2 60 -1 1 1 1 -1 -1 -1 -1 -1

7 0 0 90 8 -1 -1 8 60 -1 1 1 1 -1 -1 -1 -1 -1
8 0 0 90
"""


def test_an_untidy_swf_loads_with_every_repair_counted():
    result = simulate(write("log", UNTIDY), "--report", "r.html")
    reasons = {"larger than the machine": 1, "no run time": 2, "no size": 1, "no submit time": 1, "unreadable": 1}
    assert (result["workload"]["skipped"], result["workload"]["skipped_lines"]) == (reasons, {"unreadable": [14]})
    assert list(result["workload"]["repaired"].values()) == [1, 1, 1]
    assert schedule("log") == {"7": [(0, 8), (60, 0)], "1": [(60, 2), (80.5, 0)]}
    page = Path("r.html").read_text()
    assert all(reason in page for reason in (*reasons, *result["workload"]["repaired"], "UTC+02:00", "CEST"))


@pytest.mark.parametrize(("separator", "point"), [("\t", "."), (",", "."), (";", ",")])
def test_an_swf_saved_by_a_spreadsheet_gives_the_same_result(separator, point):
    rows = [line.replace(".", point).split() for line in UNTIDY.splitlines()]
    quoted = [[f'"{cell}"' if separator in cell else cell for cell in row] + [""] * (18 - len(row)) for row in rows]
    text = "\ufeff" + "".join(separator.join(row) + "\r\n" for row in quoted)
    assert simulate(write("saved", text)) == simulate(write("log", UNTIDY))


@pytest.mark.parametrize(("rule", "start"), [("longest", 200), ("exact", 2), ("1:00", 2)])
def test_an_assumed_limit_gives_no_run_time_away_unless_asked(rule, start):
    log = write("log", swf([(0, 100, 3, 100), (1, 100, 4, 100), (2, 10, 1, -1)], 4))
    assert schedule(log, "--missing-limit", rule)["3"] == [(start, 1), (start + 10, 0)]


def test_a_batsim_jobs_run_time_is_that_of_its_profile():
    profiles = {
        "wait": {"type": "delay", "delay": 7},
        "each": {"type": "ParallelTaskHomogeneousProfile", "cpu": 300, "com": 10},
        "matrix": {"type": "parallel", "cpu": [100, 0], "com": [999, 50, 0, 0]},
        "all": {"type": "composed", "repeat": 2, "seq": ["wait", "each", "matrix"]},
        "trace": {"type": "smpi", "trace": "a.txt"},
    }
    jobs = [{"id": name, "subtime": 0, "res": 2, "profile": name} for name in profiles]
    log = write("log", {"nb_res": 16, "jobs": jobs, "profiles": profiles})
    assert "--flops and --bandwidth" in supple("simulate", log, status=2)
    ends = {id: sizes[-1][0] for id, sizes in schedule(log, "--flops", 100, "--bandwidth", 10).items()}
    assert ends == {"wait": 7, "each": 3, "matrix": 5, "all": 30}


def test_an_elastisim_job_runs_and_evolves_as_its_model_says():
    task = {"type": "cpu", "flops": "work", "computation_pattern": "all_ranks"}
    phase = {"iterations": "steps", "evolving_request": "phase_iteration == 1 ? num_nodes^2 : 2", "tasks": [task]}
    write("input/model.json", {"phases": [phase]})
    job = {"submit_time": 0, "application_model": "input/model.json", "arguments": {"work": 80, "steps": 3}}
    jobs = [job | {"type": "RIGID", "num_nodes": 8}, job | {"type": "evolving", "num_nodes_min": 1, "num_nodes_max": 4}]
    options = [write("input/jobs.json", {"jobs": jobs}), "--flops", 1, "--processors", 16, "--pause", 0]
    assert schedule(*options) == {"0": [(0, 8), (30, 0)], "1": [(0, 2), (120, 0)]}
    assert schedule(*options, policy="adaptive")["1"] == [(0, 2), (40, 4), (60, 2), (100, 0)]


@pytest.mark.parametrize(
    ("formula", "value"),
    [("2^n/4", 2), ("n % 2 == 0 ? 1 : n > 2 ? 2 : 3", 2), ("1 + (n < 2 ? 5 : max(6, 7))", 8), ("if(n > 1, 4, 5)", 4)],
)
def test_formulas(formula, value):
    assert evaluate(formula, {"n": 3}) == value


@pytest.mark.parametrize("formula", ["open('f')", "n.real", "9^9^9^9", "1/0", "m", "(" * 900, "1+" * 5000, "1 ? 2"])
def test_a_formula_is_only_ever_arithmetic(formula):
    with pytest.raises(UsageError, match="cannot work out"):
        evaluate(formula, {"n": 3})


@pytest.mark.parametrize("text", ["{", "[1]", '{"jobs": [1]}', '{"jobs": [{"subtime": 0}]}', "[" * 100_000 + '"'])
def test_other_json_is_refused(text):
    assert "log: it" in supple("simulate", write("log", text), status=2)


def test_a_clusters_own_history_replays(cluster):
    cluster.run("wait", cluster.submit("-n 1-2 -c 2 --elastic=restart", "true"), cluster.submit("-a 1-2", "true"))
    cluster.submit("-H", "true")
    result = cluster.json("simulate", cluster.home)
    assert (result["processors"], result["workload"]["used"]) == (4, 3)
    write("history.json", cluster.out("queue", "--all", "--json"))
    assert cluster.json("simulate", "history.json", "--processors", 4)["runs"] == result["runs"]
    assert schedule("history.json", "--processors", 4)["1"][0][1] == 4


SLURM_CONF = """ClusterName=test  # a comment
TopologyPlugin=topology/tree
Include /etc/slurm/nodes.conf
PartitionName=DEFAULT MaxTime=10
partitionname=main Nodes=r[1-2]n[1-2],later
PartitionName=gpu Nodes=accelerated
NodeSet=accelerated Feature=a100
"""
NODES = """NodeName=DEFAULT Sockets=2 CoresPerSocket=2 RealMemory=1000
NodeName=r[1-2]n[1-2]
NodeName=g1 CPUs=8 \\
    Gres=gpu:a100:2(S:0),gpu_mem:16000 Feature=ib,a100
NodeName=login CPUs=64
NodeName=later State=FUTURE
"""
TOPOLOGY = "SwitchName=s1 Nodes=r1n[1-2],g1\nSwitchName=s2 Nodes=r2n[1-2]\n"


def starts_on_site(rows, topology=TOPOLOGY + "SwitchName=top Switches=s[1-2]\n"):
    for name, text in (("slurm", SLURM_CONF), ("nodes", NODES), ("topology", topology)):
        write(f"site/{name}.conf", text)
    lines = [f"{number}|0|100|{row}" for number, row in enumerate(rows, 1)]
    log = write("log", "\n".join(["JobID|Submit|Elapsed|Partition|AllocTRES", *lines]))
    return {id: sizes[0][0] for id, sizes in schedule(log, "--cluster", "site/slurm.conf").items()}


@pytest.mark.parametrize(
    ("rows", "starts"),
    [
        (["main|cpu=16,node=4", "main|cpu=1,node=1", "gpu|cpu=8,node=1"], {"1": 0, "2": 100, "3": 0}),
        (["main|cpu=4,node=4,mem=2400M", "main|cpu=1,node=1,mem=500M"], {"1": 0, "2": 100}),
        (["gpu|cpu=1,gres/gpu=2", "gpu|cpu=1,gres/gpu=1", "gpu|cpu=1,gres/gpu=3"], {"1": 0, "2": 100}),
    ],
    ids=["partitions", "memory", "gpus"],
)
def test_a_slurm_conf_says_where_jobs_fit(rows, starts):
    assert starts_on_site(rows) == starts


def test_no_job_spans_switches_that_nothing_joins():
    assert starts_on_site(["main|cpu=9", "main|cpu=6", "main|cpu=6", "main|cpu=4"], TOPOLOGY) == {
        "2": 0,
        "3": 0,
        "4": 100,
    }


def test_a_missing_include_is_named():
    assert "add /etc/slurm/nodes.conf with --cluster" in supple(
        "simulate", "esp", "--cluster", write("slurm.conf", SLURM_CONF), status=2
    )


def test_supples_cluster_file_gives_the_machine():
    assert simulate("esp", "--cluster", write("cluster.toml", "nodes = 16\ncpus = 8\n"))["processors"] == 128


def test_a_log_that_counts_nodes_gets_whole_nodes():
    cluster = write("cluster.toml", "nodes = 2\ncpus = 8\n")
    jobs = [{"id": id, "subtime": 0, "res": 2, "profile": "p"} for id in (1, 2)]
    log = write("log", {"jobs": jobs, "profiles": {"p": {"type": "delay", "delay": 7}}})
    assert schedule(log, "--cluster", cluster)["2"] == [(7, 2), (14, 0)]


def test_a_job_that_slows_as_it_grows_is_not_stopped_before_its_work_is_done():
    write("model.json", {"phases": [{"tasks": [{"type": "idle", "delay": "100*num_nodes", "pattern": "uniform"}]}]})
    job = {"type": "malleable", "submit_time": 0, "num_nodes_min": 1, "num_nodes_max": 16}
    log = write("jobs.json", {"jobs": [job | {"application_model": "model.json"}]})
    assert schedule(log, "--processors", 16, policy="adaptive")["0"] == [(0, 16), (1600, 0)]
