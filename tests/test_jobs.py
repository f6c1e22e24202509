"""Submitting, watching and ending ordinary jobs."""

import json
import os
import signal
import time

import pytest
from harness import alive, kill, until

KEYS = "id name user state reason size hosts exit_code restarts submitted started ended sizes"


def test_run_starts_a_cluster_streams_both_outputs_and_exits_with_the_status(site):
    assert site.run("run", "--", "sh", "-c", "echo out; echo err >&2; exit 3", status=3) == ("out\n", "err\n")
    assert site.json("status")["cpus"] == len(os.sched_getaffinity(0))
    assert not list(site.work.iterdir())


def test_run_shows_output_while_the_job_runs_and_ctrl_c_cancels(cluster):
    running = cluster.spawn("run", "--", *cluster.puppet)
    program = cluster.arrival()
    program("print('so far', flush=True)")
    assert running.stdout.readline() == "so far\n"
    running.send_signal(signal.SIGINT)
    running.communicate()
    assert (running.returncode, cluster.show("1")["state"]) == (130, "cancelled")
    assert not alive(program.pid)


def test_run_cancels_its_job_when_nobody_reads_any_more(cluster):
    running = cluster.spawn("run", "--", "sh", "-c", "while echo more; do sleep 0.01; done")
    running.stdout.close()
    assert cluster.run("wait", until(lambda: cluster.json("queue", "--all"))[0]["id"], status=1)
    assert running.wait() == 1


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        (["no-such-program"], 127, "cannot run no-such-program: No such file or directory"),
        (["/etc/passwd"], 126, "cannot run /etc/passwd: Permission denied"),
        (["sh", "-c", "kill -SEGV $$"], 139, ""),
    ],
)
def test_a_program_that_cannot_run_fails_as_in_a_shell(cluster, command, status, message):
    assert message in cluster.error("run", "--", *command, status=status)


def test_a_failed_launch_names_its_node_and_frees_all_of_them(site):
    site.up(nodes=3, cpus=1)
    (site.work / "n2").touch()  # so no output directory can be made there
    job = site.wait(site.submit("-N 3 --elastic=workers -o %N/out", "sleep", "600"))
    assert job["state"] == "failed"
    assert "(on n2)" in job["reason"]
    assert site.json("status")["free_cpus"] == 3


def test_a_job_fails_if_its_directory_has_gone(cluster):
    (cluster.work / "gone").mkdir()
    id = cluster.submit("-H -D gone", "true")
    (cluster.work / "gone").rmdir()
    cluster.run("release", id)
    assert "cannot enter" in cluster.wait(id)["reason"]


def test_a_job_in_json(cluster):
    before = time.time()
    id, program = cluster.start("-J solver -n 2")
    assert [(job["id"], job["state"], job["ended"]) for job in cluster.json("queue")] == [(id, "running", None)]
    program.exit()
    job = cluster.wait(id)
    assert job.keys() >= set(KEYS.split())
    assert (job["name"], job["size"], job["hosts"], job["exit_code"]) == ("solver", 2, ["n1"], 0)
    assert before <= job["submitted"] <= job["started"] <= job["ended"] <= time.time()
    assert job["sizes"] == [{"time": job["started"], "size": 2, "cause": "start"}]
    assert cluster.json("queue") == []
    assert [{key: job[key] for key in row} for row in cluster.json("queue", "--all")] == cluster.json("queue", "--all")
    assert cluster.out("queue", "--all").splitlines()[1].split()[:4] == [id, "solver", "completed", "2"]


def test_a_job_sees_its_own_variables_and_none_of_the_submitter_s_job(site):
    site.up(nodes=2)
    site.env |= {"SLURM_NTASKS": "77", "SLURM_ARRAY_TASK_ID": "5", "SUPPLE_RANK": "9", "MINE": "kept"}
    id, program = site.start("-N 2 --ntasks-per-node 2 -c 2 -J x")
    expected = {
        "SUPPLE_JOB_ID": id,
        "SUPPLE_SIZE": "2",
        "SUPPLE_RANK": "0",
        "SUPPLE_RESTARTS": "0",
        "SLURM_JOB_ID": id,
        "SLURM_JOB_NAME": "x",
        "SLURM_NTASKS": "4",
        "SLURM_CPUS_PER_TASK": "2",
        "SLURM_JOB_NODELIST": "n[1-2]",
        "SLURM_JOB_CPUS_PER_NODE": "4(x2)",
        "SLURM_TASKS_PER_NODE": "2(x2)",
        "SLURM_SUBMIT_DIR": str(site.work),
        "SLURM_ARRAY_TASK_ID": None,
        "MINE": "kept",
    }
    assert {name: program.env.get(name) for name in expected} == expected
    assert os.path.isdir(program.env["SUPPLE_CHECKPOINT_DIR"])
    assert program.cwd == str(site.work)


def test_export_chooses_the_environment(cluster):
    cluster.env |= {"WANTED": "1", "SECRET": "2"}
    env = cluster.start("--export WANTED,NEW=3")[1].env
    assert [env.get(name) for name in ("WANTED", "SECRET", "NEW")] == ["1", None, "3"]


def test_a_script_runs_as_it_was_submitted_with_its_options_and_arguments(cluster):
    script = cluster.work / "job.sh"
    script.write_text('#!/bin/sh\n#SBATCH -n 2 -J a -o %x-%3j.log\n#SUPPLE -n 1-3\necho "$1" $SUPPLE_SIZE\n')
    id = cluster.out("submit", "-H", "-J", "b", "job.sh", "two words").strip()
    script.write_text("#!/bin/sh\nexit 1\n")
    cluster.run("release", id)
    cluster.run("wait", id)
    assert (cluster.work / "b-001.log").read_text() == cluster.out("logs", id) == "two words 3\n"


def test_output_is_replaced_unless_appended_to(cluster):
    for options, word in [("", "a"), ("", "b"), ("--open-mode append", "c")]:
        cluster.run("wait", cluster.submit(f"-o deep/er/out {options}", "echo", word))
    assert (cluster.work / "deep/er/out").read_text() == "b\nc\n"


def test_workers_do_not_overwrite_each_other_s_output(cluster):
    id = cluster.submit("-n 4 --elastic=workers", "sh", "-c", "echo $SUPPLE_RANK")
    cluster.run("wait", id)
    assert sorted(cluster.output(id).split()) == ["0", "1", "2", "3"]


def test_logs_follows_a_job_from_before_its_start_to_its_end(cluster):
    id = cluster.submit("-H -e errors")
    following = cluster.spawn("logs", "--follow", id)
    cluster.run("release", id)
    program = cluster.arrival()
    program("print('one', flush=True), print('oops', file=sys.stderr)")
    assert following.stdout.readline() == "one\n"
    program.exit()
    assert following.communicate() == ("", "oops\n")


def test_memory_is_reserved_only_when_asked_for(cluster):
    memory = cluster.json("nodes")[0]["memory_mib"]
    _, holder = cluster.start(f"--mem {memory}")
    waiting = cluster.submit("--mem 1", "true")
    cluster.run("run", "--", "true")
    assert "1 MiB of memory" in cluster.json("why", waiting)["message"]
    holder.exit()
    cluster.run("wait", waiting)


def test_an_array_runs_each_index_once_and_fails_if_any_task_does(cluster):
    id = cluster.submit("-a 1-9:2,20", "sh", "-c", "echo $SLURM_ARRAY_TASK_ID; test $SLURM_ARRAY_TASK_ID != 7")
    assert "1 failed" in cluster.error("wait", id, status=1)
    indices = [1, 3, 5, 7, 9, 20]
    assert [cluster.output(f"{id}_{index}") for index in indices] == [f"{index}\n" for index in indices]
    assert [job["id"] for job in cluster.json("queue", "--all")] == [f"{id}_{index}" for index in indices]
    cluster.run("wait", f"{id}_9")
    assert "no job" in cluster.error("show", f"{id}_2")


def test_run_streams_all_tasks_of_an_array(cluster):
    out = cluster.out("run", "-a", "1-5%1", "-e", "errors", "--", "sh", "-c", "echo $SLURM_ARRAY_TASK_ID")
    assert out.split() == list("12345")


def test_a_throttle_bounds_an_array_and_single_tasks_can_be_held_or_cancelled(cluster):
    id = cluster.submit("-a 0-4%2")
    first, _ = cluster.arrivals(2)
    assert cluster.show(id)["tasks"] == {"running": 2, "pending": 3}
    cluster.run("hold", f"{id}_2")
    cluster.run("cancel", f"{id}_3")
    first.exit()
    assert cluster.arrival().env["SLURM_ARRAY_TASK_ID"] == "4"
    cluster.run("cancel", id)
    assert cluster.wait(id)["tasks"] == {"completed": 1, "cancelled": 4}


def test_an_array_of_a_million_is_one_record(cluster):
    id = cluster.submit("-H -a 1-1000000", "true")
    assert cluster.json("status")["pending"] == 1_000_000
    assert len(cluster.json("queue")) == 1
    cluster.run("cancel", id)
    assert cluster.show(f"{id}_777777")["state"] == "cancelled"


@pytest.mark.parametrize(("code", "runs"), [(0, {"afterok", "afterany"}), (1, {"afternotok", "afterany"})])
def test_dependencies_run_or_are_cancelled_with_the_reason(cluster, code, runs):
    first, program = cluster.start()
    later = {kind: cluster.submit(f"-d {kind}:{first}", "true") for kind in ("afterok", "afternotok", "afterany")}
    cluster.run("run", "-d", f"after:{first}", "--", "true")
    assert {cluster.show(id)["reason"] for id in later.values()} == {"dependency"}
    program.exit(code)
    for kind, id in later.items():
        job = cluster.wait(id)
        assert job["state"] == ("completed" if kind in runs else "cancelled")
        assert kind in runs or f"{kind}:{first}" in job["reason"]
    never = ({*later} - runs).pop()
    assert "can never run" in cluster.error("submit", "-d", f"{never}:{first}", "--", "true")


def test_a_dependency_on_an_array_means_all_its_tasks_and_with_a_question_mark_any_job(cluster):
    array = cluster.submit("-a 1-2")
    tasks = cluster.arrivals(2)
    on_all = cluster.submit(f"-d afterok:{array}", "true")
    on_any = cluster.submit(f"-d afterok:{array}_1?afterok:{array}_2", "true")
    tasks[0].exit()
    cluster.run("wait", on_any)
    assert cluster.show(on_all)["state"] == "pending"
    tasks[1].exit()
    cluster.run("wait", on_all)


def test_a_singleton_waits_for_its_namesakes(cluster):
    _, first = cluster.start("-J same")
    second = cluster.submit("-J same -d singleton", "true")
    cluster.run("run", "-J", "other", "-d", "singleton", "--", "true")
    assert cluster.show(second)["reason"] == "dependency"
    first.exit(1)
    cluster.run("wait", second)


def test_run_reports_a_time_out(cluster):
    assert "timed out" in cluster.error("run", "-t", "0:01", "--", "sleep", "600", status=124)


def test_a_delayed_launch_does_not_count_against_the_limit(cluster):
    agent = cluster.agent()
    os.kill(agent, signal.SIGSTOP)
    id = cluster.submit("-t 0:01", "true")
    assert "has not ended" in cluster.error("wait", "--timeout", 1.5, id, status=1)
    os.kill(agent, signal.SIGCONT)
    assert cluster.wait(id)["state"] == "completed"


def test_one_wrong_id_does_not_spare_the_other_jobs(cluster):
    id = cluster.submit("-H", "true")
    assert "no job 99" in cluster.error("cancel", 99, id)
    assert cluster.show(id)["state"] == "cancelled"
    assert "already ended" in cluster.run("cancel", id)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("submit", "give a script"),
        ("submit missing.sh", "cannot read the script missing.sh"),
        ("submit -n 0 -- true", "--ntasks '0'"),
        ("submit -N 0 -- true", "--nodes '0'"),
        ("submit -n 5 -- true", "can never run: it needs 5 CPUs"),
        ("submit -w n9 -- true", "no node 'n9'"),
        ("submit -d afterok:12 -- true", "no job 12"),
        ("submit -D nowhere -- true", "not a directory"),
        ("submit --frobnicate -- true", "--frobnicate is not supported"),
        ("run", "no command"),
        ("show abc", "not a job id"),
        ("wait 3", "no job 3"),
        ("resize 1 many", "whole number"),
        ("drain n2", "no node 'n2'"),
        ("qeue", "did you mean `supple queue`?"),
    ],
)
def test_a_wrong_call_names_its_cause_and_changes_nothing(cluster, arguments, message):
    assert message in cluster.error(*arguments.split())
    assert cluster.json("queue", "--all") == []


def test_a_listing_of_several_pages_has_each_job_once(cluster):
    jobs = [cluster.api.submit(["true"], hold=True) for _ in range(2600)]
    for job in jobs[::50]:
        job.cancel()
    assert [job["id"] for job in json.loads(cluster.out("queue", "--all", "--json"))] == [job.id for job in jobs]
    assert len(cluster.json("queue")) == 2600 - 52


def test_each_job_gets_an_empty_checkpoint_directory_which_stays_only_if_it_is_used(cluster):
    script = """
        cd "$SUPPLE_CHECKPOINT_DIR" && test -z "$(ls -A)" && test ! -L "$SUPPLE_CHECKPOINT_DIR" || exit 1
        case $SLURM_ARRAY_TASK_ID in
            *0) touch .state ;;
            5) cd .. && rmdir "$SUPPLE_CHECKPOINT_DIR" && ln -s "$0" "$SUPPLE_CHECKPOINT_DIR" ;;
        esac
    """
    (cluster.work / "elsewhere").mkdir(0o700)
    cluster.run("wait", cluster.submit("-a 1-30 -o /dev/null", "sh", "-c", script, cluster.work / "elsewhere"))
    assert set(os.listdir(cluster.home / "checkpoints")) == {"1_5", "1_10", "1_20", "1_30"}


def test_a_chain_of_singletons_stays_whole_when_its_middle_is_cancelled(cluster):
    first, program = cluster.start("-J chain")
    second, third, fourth = (cluster.submit("-J chain -d singleton", "true") for _ in range(3))
    assert cluster.json("why", fourth)["jobs"] == [third]
    cluster.run("cancel", third, second)
    assert cluster.json("why", fourth)["jobs"] == [first]
    program.exit()
    cluster.run("wait", fourth)


def test_run_passes_on_what_is_written_to_its_streams_by_name(cluster):
    script = "echo one; echo two >/dev/stdout; echo a warning >&2; echo bad >/dev/stderr"
    assert cluster.run("run", "--", "sh", "-c", script) == ("one\ntwo\n", "a warning\nbad\n")
    assert cluster.out("run", "-o", "/dev/stdout", "--", "echo", "x") == "x\n"


def test_run_keeps_none_of_its_output_on_disk(cluster):
    out, err = cluster.run("run", "--", "sh", "-c", 'head -c 20M /dev/zero; du -sk "$SUPPLE_HOME" >&2')
    assert (len(out), int(err.split()[0]) < 1000) == (20 << 20, True)


@pytest.mark.parametrize("interrupted", [False, True])
def test_run_ends_even_if_the_controller_has_died(cluster, interrupted):
    run = cluster.spawn("run", "--", *cluster.puppet)
    program = cluster.arrival()
    kill(cluster.controller())
    if interrupted:
        run.send_signal(signal.SIGINT)
    else:
        program.exit(3)
    run.communicate()
    assert (run.returncode, cluster.show(1)["state"]) == ((130, "cancelled") if interrupted else (3, "failed"))
