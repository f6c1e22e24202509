"""Each cause of waiting has its own explanation, in text and in JSON."""

from harness import kill, until


def why(site, id, reason, helps):
    answer, text = site.json("why", id), site.out("why", id)
    assert (answer["reason"], answer["waiting_helps"]) == (reason, helps)
    assert site.show(id)["reason"] == reason
    assert f"pending: {reason}. Waiting will {'' if helps else 'not '}help." in text
    return answer, text


def test_busy_gives_the_amounts_the_jobs_the_time_and_a_size_that_starts(cluster):
    holder, _ = cluster.start("-n 3 -t 60")
    waiting = cluster.submit("-n 2")
    answer, text = why(cluster, waiting, "busy", helps=True)
    assert f"It needs 2 CPUs; free now: 1 CPU. The cluster is busy with job {holder}." in text
    assert (answer["needs"]["cpus"], answer["free"]["cpus"], answer["jobs"]) == (2, 1, [holder])
    assert answer["until"] >= cluster.show(holder)["started"] + 3600
    cluster.run("cancel", waiting)
    cluster.start(f"-n {answer['start_now_size']}")


def test_busy_gives_no_time_where_none_is_known(cluster):
    cluster.start("-n 4")
    answer, text = why(cluster, cluster.submit(), "busy", helps=True)
    assert answer["until"] is None
    assert "No start can be estimated" in text


def test_reserved_names_the_job_and_a_limit_with_which_it_does_start(cluster):
    cluster.start("-n 3 -t 60")
    wide, waiting = cluster.submit("-n 4"), cluster.submit("-t 90")
    answer, text = why(cluster, waiting, "reserved", helps=True)
    assert answer["jobs"] == [wide]
    assert 3000 <= answer["start_now_limit_s"] < 3600
    advised = text.rpartition("(")[2].partition(")")[0]
    assert cluster.start(advised)[0] != waiting


def test_drained_names_the_nodes_and_their_reason(site):
    site.up(nodes=3)
    site.run("drain", "n[2-3]", "--reason", "new disks")
    waiting = site.submit("-n 5", "true")
    answer, text = why(site, waiting, "drained", helps=False)
    assert answer["nodes"] == ["n2", "n3"]
    assert "needs size 5, and the nodes in service hold at most 4" in text
    assert "n2 (new disks)" in text
    site.run(*answer["advice"].split("`")[1].split()[1:])
    site.run("wait", waiting)


def test_down_is_not_drained(site):
    site.up(nodes=2)
    waiting = site.submit("-H -N 2")
    kill(site.agent("n2"))
    until(lambda: site.json("status")["nodes"] == 1)
    site.run("release", waiting)
    assert why(site, waiting, "down", helps=False)[0]["nodes"] == ["n2"]


def test_held(cluster):
    id = cluster.submit("--hold")
    assert f"supple release {id}" in why(cluster, id, "held", helps=False)[1]


def test_throttled_gives_the_throttle_and_the_running_tasks(cluster):
    id = cluster.submit("-a 1-10%2")
    for asked in (id, f"{id}_7"):
        answer, text = why(cluster, asked, "throttled", helps=True)
        assert answer["jobs"] == [f"{id}_1", f"{id}_2"]
        assert "2 tasks at once" in text
        assert "8 waiting" in text


def test_dependency_lists_only_those_not_yet_met(cluster):
    done, running = cluster.submit("", "true"), cluster.submit()
    cluster.run("wait", done)
    answer, text = why(cluster, cluster.submit(f"-d afterok:{done}:{running}"), "dependency", helps=True)
    assert answer["jobs"] == [running]
    assert f"1 dependency: job {running} (running) to complete" in text


def test_impossible_is_for_a_job_whose_cluster_has_shrunk(site):
    site.up(nodes=2).run("drain", "n2")
    id = site.submit("-N 2")
    site.up(nodes=1)
    assert "needs 2 nodes, and the cluster has 1" in why(site, id, "impossible", helps=False)[1]


def test_a_job_deeper_than_a_pass_looks_is_explained_too(cluster):
    cluster.start("-n 3 -t 60")
    for minutes in range(100, 700):
        cluster.api.submit(["true"], ntasks=4, time=minutes)
    assert cluster.json("why", cluster.submit("-t 90"))["reason"] == "reserved"


def test_a_job_that_does_not_wait_says_what_it_does(cluster):
    id, program = cluster.start("-n 2-8")
    assert "running at size 4 of 2-8" in cluster.out("why", id)
    program.exit(2)
    cluster.wait(id)
    assert "exit status 2" in cluster.out("why", id)


def test_no_time_is_promised_that_an_earlier_job_would_break(cluster):
    for options in ("-n 3 -t 10", "-n 4 -t 5", "-t 5"):
        cluster.submit(options, "sleep", "600")
    why = cluster.json("why", cluster.submit("", "true"))
    assert (why["reason"], why["until"]) == ("busy", None)
    assert "job 2 comes first" in why["message"]


def test_waiting_does_not_help_behind_a_held_job(cluster):
    held = cluster.submit("-H", "true")
    why = cluster.json("why", cluster.submit(f"-d afterok:{cluster.submit(f'-d afterok:{held}', 'true')}", "true"))
    assert (why["reason"], why["waiting_helps"]) == ("dependency", False)
    assert f"supple release {held}" in why["advice"]
