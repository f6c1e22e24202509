"""A site's terms and its own stages, through the commands."""

import shutil
import subprocess
import sys

import pytest
from harness import ROOT, kill, until
from logs import histories, simulate, supple, swf

CLASSES = "[classes]\nlow.requeue = true\nurgent = { level = 1, preempts = true }"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("policy = 'fast'", "there is no policy 'fast'; the policies are fcfs,"),
        ("polcy = 'easy'", "there is no setting `polcy`"),
        ("priority.luck = 1", "there is no priority factor 'luck'; the factors are expansion,"),
        ("priority.size = -1", "priority.size cannot be -1"),
        ("[classes]\na = {}\nb.level = 2", "classes.b.level cannot be 2"),
        ("classes.a.levle = 1", "in classes.a: Object contains unknown field `levle`; the settings are users,"),
        ("classes.a.preempts = true", "needs a level above 0"),
        ("users.ann.class = 'gold'", "there is no table [classes.gold]"),
        ("[accounts]\na.parent = 'b'\nb.parent = 'a'", "form a loop"),
        ("[partitions]\na.default = true\nb.default = true", "not a and b"),
        ("partitions.a.max_time = '1h'", "partitions.a.max_time cannot be '1h': write MINUTES"),
        ("partitions.a.nodes = 'n[1-3]'", "names the node n3, which the cluster does not have"),
        ("partitions.a.users = 'ann'", "partitions.a.users cannot be 'ann': expected a list"),
        ("reservations.a = { start = 2030-01-02 }", "reservations.a lacks `end`"),
        ("reservations.a = { start = 2030-01-02, end = 2030-01-01 }", "must end after it starts"),
        ("reservations.a = { start = '1/2/30', end = 2030-01-01 }", "write a date and time such as"),
        ("policy = 'easy'\nclasses.a.level = 1", "the policy easy has no priorities, so it would ignore classes.a"),
        ("classes.a.preempts = True", "line 1, column 22), 'classes.a.preempts = True'. Text needs quotes"),
        (
            "reservations.a = { start = 2030-01-01, end = 2030-01-03 }\n"
            "reservations.b = { start = 2030-01-02, end = 2030-01-04 }",
            "the reservations a and b claim the same CPUs",
        ),
        ("stages = ['mine']", "no package has an entry point 'mine'"),
    ],
)
def test_terms_that_do_not_work_are_refused_by_name_and_start_nothing(site, text, message):
    (site.work / "bad.toml").write_text(text)
    assert message in site.error("up", "--nodes", 2, "--config", "bad.toml")
    assert not site.daemons()


def test_terms_change_while_jobs_run_and_outlast_a_crash(site):
    site.up(terms="limits.max_jobs = '1'")
    _, running = site.start()
    waiting = site.submit("", "true")
    kill(site.controller())
    site.run("up")
    why = site.json("why", waiting)
    assert (why["reason"], site.show(waiting)["reason"]) == ("limit", "limit")
    assert "on running jobs for user" in why["message"]
    site.up(terms="policy = 'EASY++'").run("wait", waiting)
    assert (running("1 + 1"), site.json("status")["policy"]) == (2, "easy-plus-plus")


def test_a_job_that_new_terms_rule_out_is_not_told_to_wait(site):
    id = site.up().submit("-H -n 4")
    site.up(terms="limits.max_cpus = 2\nreservations.old = { start = 2020-01-01, end = 2020-01-02 }").run("release", id)
    assert site.json("why", id)["waiting_helps"] is False
    assert "reservation old ended at" in site.error("submit", "--reservation", "old", "--", "true")


def test_a_job_is_told_its_partition_account_and_class(site):
    site.up(nodes=2, terms=f"partitions.second.nodes = 'n2'\naccounts.lab = {{}}\n{CLASSES}")
    id, program = site.start("-p second -A lab -q low")
    assert [program.env[f"SLURM_JOB_{name}"] for name in ("PARTITION", "ACCOUNT", "QOS")] == ["second", "lab", "low"]
    assert [site.show(id)[key] for key in ("hosts", "partition", "account", "qos")] == [["n2"], "second", "lab", "low"]
    assert "no effect" not in site.run("submit", "-p", "second", "--", "true")[1]
    assert "there is no class 'gold'; this cluster has low, urgent" in site.error("submit", "-q", "gold", "--", "true")


@pytest.mark.parametrize("mode", ["", "--elastic=workers", "--elastic=restart", "--elastic=managed"])
def test_a_preempted_job_runs_again_with_its_id_its_output_and_its_checkpoints(site, mode):
    site.up(cpus=1, terms=CLASSES)
    id, first = site.start(f"-q low {mode}")
    first("print('once', flush=True) or open(os.environ['SUPPLE_CHECKPOINT_DIR'] + '/saved', 'w').close()")
    urgent, program = site.start("-q urgent")
    assert (program.env["SUPPLE_JOB_ID"], site.show(id)["state"]) == (urgent, "pending")
    kill(site.controller())
    site.run("up")
    program.exit()
    second = site.arrival()
    assert (second.env["SUPPLE_JOB_ID"], second.env["SLURM_RESTART_COUNT"]) == (id, "1")
    assert second("os.listdir(os.environ['SUPPLE_CHECKPOINT_DIR'])") == ["saved"]
    second.exit()
    assert (site.wait(id)["state"], site.sizes(id), site.output(id)) == ("completed", [1, 0, 1], "once\n")
    assert simulate(site.home, env=site.env)["workload"]["used"] == 2


def test_why_names_a_reservation_and_a_limit_that_ends_before_it(site):
    site.up(terms="reservations.repair = { start = 2090-01-01T08:00:00, end = '2090-01-01 12:00' }")
    why = site.json("why", site.submit())
    assert (why["reason"], why["expected_start"]) == ("limit", pytest.approx(why["until"]))
    assert "reservation repair" in why["message"]
    site.run("wait", site.submit(f"-t 0:{why['start_now_limit_s']}", "true"))


def test_why_shows_each_factor_and_the_start_of_every_job_in_the_queue(site):
    site.up(terms=f"policy = 'priority'\n{CLASSES}")
    running, _ = site.start("-n 4 -t 60")
    ids = [site.submit("-n 4 -t 10") for _ in range(3)] + [f"{site.submit('-n 2 -t 10 -a 0-9')}_5"]
    answers = [site.json("why", id) for id in ids]
    began = site.show(running)["started"]
    assert [round((why["expected_start"] - began) / 60, -1) for why in answers] == [60, 70, 80, 110]
    factors = {factor["name"]: factor for factor in answers[0]["factors"]}
    assert list(factors) == ["age", "expansion", "size", "fit", "class", "share", "flexibility"]
    assert factors["size"] == {"name": "size", "value": 1, "weight": 0.5, "days": 0.5}
    assert answers[0]["priority"] == pytest.approx(sum(factor["days"] for factor in factors.values()))
    assert "it is expected to start at" in site.out("why", ids[0])


def test_what_was_learned_outlasts_a_restart(site):
    site.up(cpus=1)
    id, program = site.start()
    program.exit()
    site.run("wait", id)
    site.run("down")
    site.up(cpus=1)
    assert site.api.usage()[0].ended_jobs == 1
    site.start("-t 60")
    site.submit()
    assert site.json("why", site.submit())["expected_start"] is not None


REPORTER = """
import sys, time, supple
me, scales, done, last = supple.current_job(), sys.argv[1] == "scales", 0.0, time.time()
while True:
    if notice := me.next_notice(0.02):
        notice.acknowledge()
    done, last = done + (time.time() - last) * (me.size if scales else 40) * 1e-5, time.time()
    me.report(progress=done)
"""


def test_live_a_job_that_reports_no_gain_loses_its_extra_cpus_to_one_that_scales(site):
    """The flat one is far nearer its end, so it is favoured until it has been measured."""
    site.up(cpus=8)
    flat, scaling = (
        site.submit("-n 1-8 --elastic=managed", sys.executable, "-c", REPORTER, how) for how in ("flat", "scales")
    )
    until(lambda: len(site.api.job(flat).info().speeds) > 1 and site.api.job(scaling).size == 7)
    assert site.api.job(flat).size == 1


def test_a_replay_follows_the_terms(tmp_path):
    (tmp_path / "terms.toml").write_text(
        f"limits.max_cpus = 3\nusers.1.class = 'low'\nusers.2.class = 'urgent'\n{CLASSES}"
    )
    (tmp_path / "log.swf").write_text(swf([(0, 100, 3, 100, 1), (10, 20, 2, 20, 2), (20, 5, 4, 5, 3)], 4))
    options = ["--config", "terms.toml", "--policy", "adaptive", "--schedule", "s.csv"]
    result = simulate("log.swf", *options, cwd=tmp_path)
    assert result["workload"]["skipped"] == {"the terms refuse it": 1}
    assert histories(tmp_path / "s.csv") == {"1": [(0, 3), (10, 0), (30, 3), (130, 0)], "2": [(10, 2), (30, 0)]}
    assert (result["runs"][0]["resizes_per_job"], result["runs"][0]["mean_wait_s"]) == (0, 0)


FAULTY_STAGES = """
from supple.policy.stages import Place
class Broken(Factor):
    def value(self, state, job, now): return 1 / (job.request.cpus - 2)
class Deaf(GpusFirst):
    def learn(self, effects, now): raise KeyError("oops")
class ByName(Place):
    def choose(self, request, units, rooms): return {node.name: units for node in rooms}
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The example's package, and in it some stages that fail."""
    directory = tmp_path_factory.mktemp("stages")
    source = shutil.copytree(ROOT / "examples" / "site_stages", directory / "source")
    with open(source / "site_stages.py", "a") as file:
        file.write(FAULTY_STAGES)
    with open(source / "pyproject.toml", "a") as file:
        file.write('broken = "site_stages:Broken"\nnone = "site_stages:__name__"\n')
        file.write('by-name = "site_stages:ByName"\ndeaf = "site_stages:Deaf"\n')
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", directory / "lib", source], check=True)
    return str(directory / "lib")


def test_a_sites_own_stages_work_live(site, installed):
    site.env["PYTHONPATH"] = installed
    site.up(cpus=8, terms="stages = ['one-wide-job', 'gpus-first', 'broken', 'deaf']\npriority.gpus-first = 3")
    wide, _ = site.start("-n 3")
    second, victim = site.submit("-n 3"), site.submit("-c 2")
    site.start()
    why = site.json("why", second)
    assert (why["reason"], why["jobs"], site.show(second)["reason"]) == ("wide", [wide], "wide")
    assert {"name": "gpus-first", "value": 0, "weight": 3, "days": 0} in why["factors"]
    assert "ZeroDivisionError('division by zero') at site_stages.py, line" in site.json("why", victim)["message"]
    assert "the stage deaf failed to learn: KeyError('oops')" in site.json("status")["problem"]
    (site.work / "bad.toml").write_text("stages = ['none']")
    assert "cannot load the stage none" in site.error("up", "--config", "bad.toml")


@pytest.mark.parametrize("compiled", ["0", "1"])
def test_a_sites_own_stage_works_in_a_replay(site, installed, compiled):
    site.env |= {"PYTHONPATH": installed, "SUPPLE_COMPILED": compiled}
    (site.work / "terms.toml").write_text("stages = ['one-wide-job']")
    (site.work / "log.swf").write_text(swf([(0, 100, 3, 100), (0, 100, 3, 100), (0, 100, 2, 100)], 8))
    runs = simulate("log.swf", "--config", "terms.toml", env=site.env)["runs"]
    assert [(run["makespan_s"], run["max_wait_s"]) for run in runs] == [(200, 100)] * 2
    (site.work / "terms.toml").write_text("stages = ['gpus-first']")
    assert len(simulate("log.swf", "--config", "terms.toml", env=site.env)["runs"]) == 2
    for name, words in (("by-name", "must put 3 units on the keys of `rooms`"), ("deaf", "stage deaf failed to learn")):
        (site.work / "terms.toml").write_text(f"stages = ['{name}']")
        assert words in supple("simulate", "log.swf", "--config", "terms.toml", env=site.env, status=1)


def test_the_docs_show_the_example_as_it_is():
    code = (ROOT / "docs" / "stages.md").read_text().split("```python\n")[1].split("```")[0]
    assert code in (ROOT / "examples" / "site_stages" / "site_stages.py").read_text()


def test_the_terms_in_the_docs_work(site):
    text = (ROOT / "docs" / "terms.md").read_text().split("```toml\n")[1].split("```")[0]
    site.up(nodes=4, cpus=1, terms=text).run("run", "-A", "physics", "-q", "urgent", "--", "true")


def test_esp_with_evolving_jobs_delays_others_only_as_far_as_it_may(tmp_path):
    def run(bound):
        (tmp_path / "terms.toml").write_text(f"fairness.job_delay_seconds = {bound}")
        return simulate("esp-evolving", "--processors", 120, "--config", tmp_path / "terms.toml")["runs"][1]

    strict, free = run(0), run("inf")
    assert strict["delay_granted_s"] == 0 < free["delay_granted_s"]
    assert strict["resizes_per_job"] > 0
