"""Jobs that change size, with real processes."""

import signal

import pytest
from harness import PuppetError, alive, kill, until


def test_workers_go_4_1_4_as_a_job_passes_through(cluster):
    id = cluster.submit("-n 1-4 --elastic=workers")
    first, *others = cluster.arrivals(4)
    assert [copy.rank for copy in (first, *others)] == [0, 1, 2, 3]
    rigid, passer = cluster.start("-n 3")
    assert passer.env["SUPPLE_JOB_ID"] == rigid
    assert [alive(copy.pid) for copy in (first, *others)] == [True, False, False, False]
    passer.exit()
    newcomers = cluster.arrivals(3)
    assert [(copy.env["SUPPLE_JOB_ID"], copy.rank, copy.size) for copy in newcomers] == [(id, n, 4) for n in (1, 2, 3)]
    changes = [(change["size"], change["cause"]) for change in cluster.show(id)["sizes"]]
    assert changes == [(4, "start"), (1, f"making room for job {rigid}"), (4, "idle resources")]
    for copy in (*newcomers, first):
        copy.exit()
    job = cluster.wait(id)
    assert (job["state"], job["exit_code"], job["restarts"]) == ("completed", 0, 0)


def test_a_restarted_job_goes_4_1_4_and_keeps_its_output_and_checkpoints(cluster):
    id, wide = cluster.start("-n 1-4 --elastic=restart")
    wide("print('first', flush=True), (me().checkpoint_dir / 'place').write_text('17')")
    wide("signal.signal(signal.SIGTERM, lambda *_: os._exit(3))")
    rigid = cluster.submit("-n 3")
    by_job = {each.env["SUPPLE_JOB_ID"]: each for each in cluster.arrivals(2)}
    assert not alive(wide.pid)
    assert (by_job[id].size, by_job[id].env["SUPPLE_RESTARTS"]) == (1, "1")
    by_job[rigid].exit()
    again = cluster.arrival()
    assert not alive(by_job[id].pid)
    assert (again.size, again.env["SUPPLE_RESTARTS"], again.env["SLURM_RESTART_COUNT"]) == (4, "2", "2")
    again("print((me().checkpoint_dir / 'place').read_text())")
    again.exit()
    job = cluster.wait(id)
    assert (job["state"], job["restarts"], cluster.sizes(id)) == ("completed", 2, [4, 1, 4])
    assert cluster.output(id) == "first\n17\n"


def start_workers(cluster, manager, ranks):
    assert all(manager(f"me().start_worker({rank}, {cluster.puppet})") for rank in ranks)
    return cluster.arrivals(len(ranks))


def test_a_managed_job_goes_4_1_4_and_keeps_its_units_until_it_agrees(cluster):
    id, manager = cluster.start("-n 1-4 --elastic=managed --grace 600")
    workers = start_workers(cluster, manager, [1, 2, 3])
    rigid = cluster.submit("-n 3")
    assert manager("(notice := me().next_notice()).size, notice.hosts") == [1, ["n1"]]
    assert manager("notice.cause") == f"making room for job {rigid}"
    assert manager("notice.deadline") >= cluster.show(rigid)["submitted"] + 600
    assert cluster.json("why", rigid)["reason"] == "shrinking"
    assert all(alive(worker.pid) for worker in workers)
    manager("notice.acknowledge()")
    passer = cluster.arrival()
    assert not any(alive(worker.pid) for worker in workers)
    assert manager(f"me().start_worker(1, {cluster.puppet})") is False
    passer.exit()
    assert manager("me().next_notice().size") == 4
    start_workers(cluster, manager, [1, 2, 3])[0].exit(7)
    assert manager("me().wait_worker(1), me().next_notice(0)") == [7, None]
    manager.exit()
    assert (cluster.wait(id)["state"], cluster.sizes(id)) == ("completed", [4, 1, 4])


def test_a_managed_job_that_misses_its_deadline_loses_only_the_departing_workers(cluster):
    id, manager = cluster.start("-n 1-4 --elastic=managed --grace 0.2")
    workers = start_workers(cluster, manager, [1, 2, 3])
    for worker in workers:
        worker.ignore()
    cluster.start("-n 2")
    assert [alive(each.pid) for each in (manager, *workers)] == [True, True, False, False]
    assert manager("me().wait_worker(3)") == 128 + signal.SIGKILL
    assert cluster.sizes(id) == [4, 2]


def test_a_job_goes_from_2_to_4_to_2_nodes_without_root(unprivileged):
    site = unprivileged.up(nodes=4, cpus=1)
    _, blocker = site.start("-N 2")
    id = site.submit("-N 2-4 --elastic=workers")
    first = site.arrivals(2)
    blocker.exit()
    later = site.arrivals(2)
    assert {copy.env["SLURMD_NODENAME"] for copy in first + later} == {"n1", "n2", "n3", "n4"}
    site.start("-N 2")
    assert site.sizes(id) == [2, 4, 2]
    assert site.show(id)["hosts"] == [copy.env["SLURMD_NODENAME"] for copy in first]


def test_a_job_grows_onto_a_node_that_joined_after_it_began(site):
    site.up(nodes=1, cpus=1).start("-n 1-2 --elastic=workers")
    site.up(nodes=2, cpus=1)
    assert site.arrival().env["SLURMD_NODENAME"] == "n2"


def test_one_shell_command_hands_back_half_and_a_waiting_job_starts_there(cluster):
    id, script = cluster.start("-n 4")
    waiting = cluster.submit("-n 2")
    assert script("shell('supple resize self 2')") == [0, "2\n", ""]
    assert cluster.arrival().env["SUPPLE_JOB_ID"] == waiting
    assert script("me().size") == 2
    assert [(change["size"], change["cause"]) for change in cluster.show(id)["sizes"]][1:] == [(2, "given back")]


def test_growing_from_3_to_6_is_one_notice(site):
    site.up(nodes=3, cpus=2)
    _, blocker = site.start("-n 3")
    id, manager = site.start("-n 3-6 --elastic=managed")
    blocker.exit()
    assert manager("(notice := me().next_notice()).size, sorted(notice.hosts)") == [6, ["n1", "n2", "n3"]]
    assert manager("me().next_notice(0)") is None
    assert site.sizes(id) == [3, 6]


def test_a_size_out_of_range_is_refused_and_the_job_is_unharmed(cluster):
    id, manager = cluster.start("-n 2-4 --elastic=managed")
    for size in (1, 5):
        assert f"allows the sizes 2-4, not {size}" in cluster.error("resize", id, size)
    with pytest.raises(PuppetError, match=r"UsageError: .* 2-4, not 1"):
        manager("me().resize(1)")
    assert manager("me().size, me().next_notice(0)") == [4, None]


def test_a_requested_size_holds_until_it_is_left_to_the_scheduler_again(cluster):
    id = cluster.submit("-n 1-4 --elastic=workers")
    copies = cluster.arrivals(4)
    assert cluster.out("resize", id, 2) == "2\n"
    assert [alive(copy.pid) for copy in copies] == [True, True, False, False]
    cluster.run("run", "--", "true")
    assert cluster.sizes(id) == [4, 2]
    cluster.run("resize", id, "auto")
    assert [copy.rank for copy in cluster.arrivals(2)] == [2, 3]


def test_only_a_running_elastic_job_can_be_resized_from_outside(cluster):
    moldable, _ = cluster.start("-n 1-4")
    assert "without --elastic" in cluster.error("resize", moldable, 2)
    assert "is pending" in cluster.error("resize", cluster.submit("-H -n 1-2 --elastic=workers"), 2)
    assert "runs in none" in cluster.error("resize", "self", 2)


def test_a_phase_takes_units_from_a_malleable_job_and_gives_them_back(cluster):
    id, evolving = cluster.start("-n 1-4 --prefer 1 --evolving")
    other = cluster.submit("-n 1-4 --elastic=workers")
    cluster.arrivals(3)
    assert evolving("(phase := me().phase(size=4)).__enter__(), me().size") == [3, 3]
    evolving("phase.__exit__(None, None, None)")
    cluster.arrivals(2)
    assert (cluster.sizes(id), cluster.sizes(other)) == ([1, 3, 1], [3, 1, 3])


def test_a_request_that_cannot_be_met_says_what_it_got(cluster):
    _, evolving = cluster.start("-n 1-4 --prefer 1 --evolving")
    cluster.start("-n 2")
    status, out, err = evolving("shell('supple resize self 4')")
    assert (status, out) == (0, "2\n")
    assert "asked for size 4" in err


def test_a_worker_that_finishes_frees_its_unit_and_stops_growth(cluster):
    _, blocker = cluster.start("-n 2")
    id = cluster.submit("-n 1-4 --elastic=workers")
    first, second = cluster.arrivals(2)
    first.exit()
    until(lambda: cluster.show(id)["size"] == 1)
    blocker.exit()
    cluster.run("run", "-n", 3, "--", "true")
    second.exit()
    assert (cluster.wait(id)["state"], cluster.sizes(id)) == ("completed", [2, 1])


def test_a_failed_worker_is_restarted_and_the_fourth_failure_fails_the_job(cluster):
    id = cluster.submit("-n 2 --elastic=workers")
    steady, failing = cluster.arrivals(2)
    for _ in range(3):
        failing.exit(5)
        failing = cluster.arrival()
        assert failing.rank == 1
    failing.exit(5)
    job = cluster.wait(id)
    assert (job["state"], job["exit_code"], job["restarts"]) == ("failed", 5, 3)
    assert not alive(steady.pid)


def test_shrinking_uses_none_of_the_workers_retries(cluster):
    id = cluster.submit("-n 1-4 --elastic=workers")
    cluster.arrivals(4)
    for _ in range(3):
        cluster.run("run", "-n", 3, "--", "true")
        cluster.arrivals(3)
    assert (cluster.show(id)["state"], cluster.show(id)["restarts"]) == ("running", 0)


def test_work_handed_back_by_a_departing_worker_is_not_lost(cluster):
    """The last copy may see an empty queue while a departing one still holds an item."""
    id = cluster.submit("-n 1-2 --elastic=workers --grace 600")
    staying, departing = cluster.arrivals(2)
    departing.ignore()
    cluster.submit("-n 3", "true")
    staying.exit()
    departing.exit()
    cluster.arrival().exit()
    assert cluster.wait(id)["state"] == "completed"


@pytest.mark.parametrize("mode", ["workers", "restart"])
def test_the_chosen_signal_announces_a_shrink(cluster, mode):
    cluster.submit(f"-n 1-2 --elastic={mode} --signal USR1 --grace 600")
    last = cluster.arrivals(2 if mode == "workers" else 1)[-1]
    last("signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])")
    waiting = cluster.submit("-n 3", "true")
    assert last("signal.sigwait([signal.SIGUSR1])") == signal.SIGUSR1
    assert cluster.show(waiting)["state"] == "pending"
    last.exit(1)
    cluster.run("wait", waiting)


def test_a_restarted_job_that_fails_by_itself_is_not_run_again(cluster):
    id, program = cluster.start("-n 1-4 --elastic=restart")
    program.exit(9)
    job = cluster.wait(id)
    assert (job["state"], job["exit_code"], job["restarts"]) == ("failed", 9, 0)


def test_progress_is_shown(cluster):
    id, program = cluster.start()
    program("me().report(progress=0.4)")
    assert cluster.show(id)["progress"] == 0.4
    with pytest.raises(PuppetError, match="between 0 and 1"):
        program("me().report(progress=40)")


def test_a_worker_whose_unit_is_given_up_before_its_agent_returns_is_not_started(site):
    id, manager = site.up(nodes=2, cpus=1).start("-N 1-2 --elastic=managed --grace 600")
    kill(site.agent("n2"))
    until(lambda: site.json("status")["nodes_down"])
    assert manager("me().start_worker(1, ['touch', 'ran'])")
    resizing = site.spawn("resize", id, 1)
    assert manager("(notice := me().next_notice()).size") == 1
    site.run("up")
    manager("notice.acknowledge()")
    assert resizing.communicate()[0] == "1\n"
    assert not (site.work / "ran").exists()


def test_a_job_that_owes_an_acknowledgement_does_not_wait_for_itself(cluster):
    _, manager = cluster.start("-n 1-4 --elastic=managed --grace 600")
    cluster.submit("-n 2")
    assert manager("me().next_notice().size, me().resize(4), me().resize(2)") == [2, 2, 2]
    cluster.arrival()


def test_a_long_history_of_sizes_outlasts_the_controller(cluster):
    id, program = cluster.start("-n 1-2 --prefer 1 --evolving")
    for _ in range(2):
        program("[me().resize(size) for size in [2, 1] * 50]")
        kill(cluster.controller())
        cluster.run("up")
    assert cluster.sizes(id) == [1] + [2, 1] * 100
    program.exit()
    assert len(cluster.wait(id)["sizes"]) == 201
