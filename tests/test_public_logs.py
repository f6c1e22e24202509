"""Real logs, and the schedules that another simulator made of them."""

import gzip

import pytest
from logs import PUBLIC, checked_figures, histories, needs_public, public, reference_starts, simulate, supple

pytestmark = needs_public

RESIZING = ("min", "pref", "avg", "dbes", "equipartition", "priority", "adaptive")


@pytest.mark.parametrize("policy", ["fcfs", "easy", "conservative"])
@pytest.mark.parametrize("log", ["KTH-SP2", "SDSC-BLUE"])
def test_every_start_equals_the_reference(tmp_path, log, policy):
    simulate(public(f"swf/{log}*"), "--policy", policy, "--schedule", tmp_path / "s.csv")
    starts = {id: sizes[0][0] for id, sizes in histories(tmp_path / "s.csv").items()}
    assert starts == reference_starts(f"{log}.{policy}")


def test_easy_plus_plus_is_within_2_percent_of_the_reference():
    (run,) = simulate(public("swf/KTH*"), "--policy", "easy-plus-plus")["runs"]
    assert (run["mean_wait_s"], run["mean_bounded_slowdown"]) == pytest.approx((6235.85, 63.501), rel=0.02)


def test_the_published_strategies_are_within_5_percent_of_their_references():
    runs = simulate(public("swf/KTH*"), "--policy", "min,pref,avg", "--malleable", "0.5,1")["runs"]
    references = [10679, 10778, 10652, 8926, 9346, 8983]
    assert [run["mean_turnaround_s"] for run in runs] == pytest.approx(references, rel=0.05)


@pytest.mark.parametrize(
    ("policy", "kind"),
    [
        *(
            (policy, "malleable")
            for policy in ("fcfs", "easy", "conservative", "easy-plus-plus", "mc-backfill", *RESIZING)
        ),
        ("adaptive", "moldable"),
        ("adaptive", "evolving"),
    ],
)
def test_the_checker_accepts_the_schedule_and_agrees_with_its_figures(tmp_path, policy, kind):
    log = public("swf/KTH*")
    (run,) = simulate(log, "--policy", policy, f"--{kind}", 0.5, "--schedule", tmp_path / "s.csv")["runs"]
    checked = checked_figures(log, tmp_path / "s.csv", 100, 0.5)
    del checked["rigid_mean_wait_s"]
    assert {key: run[key] for key in checked} == pytest.approx(checked)
    assert (run["resizes_per_job"] > 0) == (policy in RESIZING and kind != "moldable")


@pytest.mark.parametrize(("share", "slowdown", "turnaround"), [(0, 50.3, 13898), (0.5, 15.5, 10048), (1, 2.8, 8443)])
def test_adaptive_keeps_its_gains_and_its_bounds(tmp_path, share, slowdown, turnaround):
    log = public("swf/KTH*")
    simulate(log, "--malleable", share, "--schedule", tmp_path / "s.csv")
    easy, ours = (checked_figures(log, tmp_path / f"s.{name}.csv", 100, share) for name in ("easy", "adaptive"))
    assert ours["mean_bounded_slowdown"] <= slowdown
    assert ours["mean_turnaround_s"] <= 1.02 * turnaround
    assert ours["max_wait_s"] <= 1.25 * easy["max_wait_s"]
    assert ours["resizes_per_job"] <= 8
    assert ours["rigid_mean_wait_s"] < easy["rigid_mean_wait_s"]


# For each log: the options that it lacks, in the order in which it names them, and the jobs that it then has.
LOGS = {
    "swf/KTH*": ([], 28481),
    "swf/NASA*": ([], 18066),
    "swf/Theta*": ([], 3000),
    "swf/RICC*": (["--processors 8192"], 447784),
    "sacct/aalto*": (["--processors 8"], 2),
    "sacct/cirrus*": (["--processors 13248"], 11434),
    "sacct/ubccr-dump*": (["--processors 200"], 6),
    "sacct/ubccr-simple*": (["--processors 200"], 4),
    "sacct/xdmod*": (["--columns id=1,submit=11,run=15,cpus=19", "--processors 512"], 1),
    "csv/alcf*": (["--processors 281088"], 14374),
    "csv/nrel*": (["--processors 76104"], 1000),
    "batsim/example*": ([], 250),
    "batsim/medium*": ([], 801),
    "batsim/test_batsim*": ([], 800),
    "batsim/test_various*": (["--flops 1e7 --bandwidth 1e7"], 11),
    "batsim/test_walltime*": (["--flops 1e9"], 44),
    "elastisim/example-jobs*": (["--flops 1e11 --bandwidth 1e10", "--processors 128"], 500),
    "elastisim/wagomu-jobs*": (["--flops 1e12", "--processors 8"], 8),
    "elastisim/cirrus-moldable*": (
        ["--application-model elastisim/cirrus-application_model.json.gz", "--processors 13248"],
        11635,
    ),
}


@pytest.mark.parametrize("pattern", LOGS)
def test_each_log_replays_once_it_has_the_options_that_it_names(pattern):
    missing, jobs = LOGS[pattern]
    given = [public(pattern), "--policy", "easy" if jobs > 20000 else "easy,adaptive"]
    for option in missing:
        assert option.split()[0] in supple("simulate", *given, status=2, cwd=PUBLIC / "data")
        given += option.split()
    assert simulate(*given, cwd=PUBLIC / "data")["workload"]["used"] == jobs


def test_a_log_with_no_run_times_says_what_would_supply_them():
    assert "only with AllocCPUS. Say which does with --columns run=" in supple(
        "simulate", public("sacct/kabre*"), status=2
    )


@pytest.mark.parametrize(("files", "cpus"), [("cirrus*", 14880), ("ubccr*", 7968), ("unsw*", 1152)])
def test_a_sites_slurm_conf_gives_its_machine(files, cpus):
    options = [word for path in sorted(PUBLIC.glob(f"data/slurm-conf/{files}")) for word in ("--cluster", path)]
    assert simulate(public("sacct/ubccr-simple*"), *options)["processors"] == cpus


def test_a_log_saved_again_on_windows_with_semicolons_gives_the_same_result(tmp_path):
    log = public("sacct/cirrus*")
    text = gzip.decompress(log.read_bytes()).decode().replace(",", ";").replace("\n", "\r\n")
    (tmp_path / "log.csv").write_text(text, encoding="utf-8-sig")
    assert simulate(tmp_path / "log.csv", "--processors", 9000) == simulate(log, "--processors", 9000)


@pytest.mark.parametrize("export", ["22.05/sacct-all.psv", "24.11/sacct-all.psv", "24.11/sacct-duplicates.psv"])
def test_every_row_that_real_slurm_printed_is_read(export):
    assert not simulate(PUBLIC / "slurm" / "reference" / export, "--processors", 64)["workload"]["skipped_lines"]
