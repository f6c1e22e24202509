"""A cluster that root runs for many users."""

import os
import stat
import subprocess
import sys

import pytest
from harness import PATIENCE, ROOT, until
from hosts import GROUPS, USERS

pytestmark = pytest.mark.hosts

CALL = """
import sys, supple
from supple.protocol import calls
print(supple.connect().call(eval(sys.argv[1]), object))
"""


@pytest.fixture(params=["here", "joined"])
def users(request, network):
    """Ann, Bob and an administrator, with their commands and jobs on the controller's machine or on another."""
    here = request.param == "here"
    network.up(nodes=int(here), multi_user=True, administrators=["@operators"])
    host = None if here else network.join(1)[0]
    return [network.user(name, host) for name in USERS]


def shell(user, line):
    done = subprocess.run([*user.prefix, "sh", "-c", line], env=user.env, capture_output=True, text=True)
    return done.stdout + done.stderr


def call(user, text):
    (script := user.work.with_name("call.py")).write_text(CALL)
    return shell(user, f"""{sys.executable} {script} "{text}" """)


def test_a_job_runs_as_its_submitter_with_their_groups_and_no_privilege(users):
    ann = users[0]
    id, program = ann.start()
    assert program("os.getresuid(), os.getresgid()") == [[USERS["ann"]] * 3] * 2
    assert set(program("os.getgroups()")) == {USERS["ann"], GROUPS["lab"][0]}
    assert program("shell('grep -E \"Cap(Eff|Prm|Amb)\" /proc/self/status')[1]").count("0000000000000000") == 3
    assert ann.out("run", "--", "sh", "-c", "ls /proc/$$/fd; echo x > /dev/stderr").split() == [*"012"]
    assert "PermissionError" in program("shell(sys.executable + f' -c \"import os; os.kill({os.getppid()}, 0)\"')[2]")
    checkpoints = program.env["SUPPLE_CHECKPOINT_DIR"]
    assert checkpoints.startswith(str(ann.work))
    assert {os.stat(path).st_uid for path in (checkpoints, ann.work / f"supple-{id}.out")} == {USERS["ann"]}
    assert (ann.show(id)["user"], program.env["SLURM_JOB_USER"]) == ("ann", "ann")
    assert ann.out("queue").split("\n")[1].split()[:2] == [id, "ann"]
    program.exit()
    until(lambda: not os.path.exists(checkpoints))


def test_a_user_can_neither_control_nor_read_another_s_job(users):
    ann, bob, _ = users
    ann.env["TOKEN"] = "ann-s-secret"
    (ann.work / "job.sh").write_text('#!/bin/sh\necho "$0" > path; exec "$@" ann-s-secret\n')
    id = ann.out("submit", "-n", "1-2", "--elastic=managed", "job.sh", *ann.puppet).strip()
    program, held = ann.arrival(), ann.submit("-H -a 1-3", "true", "ann-s-secret")
    for command in (f"cancel {id}", f"resize {id} 1", f"logs {id}", f"hold {held}", f"release {held}_2"):
        assert "is user ann's" in bob.error(*command.split(), status=1)
    for command in ("queue --json", f"show {id} --json", f"show {held}", f"why {held} --json", "nodes --json"):
        assert "secret" not in bob.out(*command.split())
    script, home = (ann.work / "path").read_text().strip(), bob.home
    for path in (script, f"/proc/{program.pid}/environ", home / "state.db", home / "join.json", home / "keys.json"):
        assert "Permission denied" in shell(bob, f"cat {path}")
    assert "is user ann's" in call(bob, f"calls.Read('{id}', b'', [])")
    assert (ann.sizes(id), ann.show(held)["tasks"], "secret" in str(ann.show(held))) == ([2], {"pending": 3}, True)


def test_only_administrators_run_the_cluster(users):
    ann, bob, boss = users
    for command in ("drain n1", "resume n1", "remove n1"):
        assert "only an administrator" in bob.error(*command.split(), status=1)
    for user in (bob, boss):
        for text in ("calls.Down(True)", "calls.Adopt(b'')", "calls.Rekey(True, True)"):
            assert "only user root may do that" in call(user, text)
        assert "only root may start, stop" in user.error("down", status=1)
    boss.run("drain", "n1")
    id = ann.submit("-a 1-2", "true")
    boss.run("hold", id)
    assert "only one can release it" in ann.error("release", f"{id}_1", status=1)
    assert "by an administrator" in ann.json("why", id)["advice"]
    assert (bob.json("queue", "-u", "ann")[0]["id"], bob.json("queue", "-u", "bob")) == (id, [])
    assert boss.show(id)["command"] == ["true"]
    boss.run("cancel", f"{id}_2")
    assert ann.show(f"{id}_2")["reason"] == "cancelled by boss"


def test_a_user_cannot_pass_for_another_or_for_an_agent(users):
    ann, bob, _ = users
    bob.env |= {"USER": "ann", "LOGNAME": "ann", "SLURM_JOB_USER": "ann"}
    assert bob.out("run", "--", "sh", "-c", "id -un; echo $SLURM_JOB_USER").split() == ["bob", "bob"]
    id, program = ann.start()
    orders = "__import__('supple.protocol.orders').protocol.orders"
    for text in (
        f"{orders}.Report(({id}, 1), ended=1.0, exit_code=0)",
        f"{orders}.Request(1, 'ann', calls.Cancel('{id}'))",
    ):
        assert any(refusal in call(bob, text) for refusal in ("spoke as an agent", "could not be read"))
    assert (program("1"), ann.show(id)["state"]) == (1, "running")


def test_a_job_cannot_speak_for_another_job(users):
    ann, bob, _ = users
    id, victim = ann.start("-n 1-2 --elastic=managed")
    for user, refusal in ((ann, "only job 1 itself"), (bob, "is user ann's")):
        _, program = user.start()
        program(f"os.environ.update(SUPPLE_JOB_ID='{id}')")
        for action in ("report(0.5)", "resize(1)", "start_worker(1, ['true'])", "_job.acknowledge(1)"):
            with pytest.raises(Exception, match=refusal):
                program(f"me().{action}")
    assert (ann.show(id)["progress"], ann.sizes(id)) == (None, [2])
    victim("me().report(0.5)")
    assert ann.show(id)["progress"] == 0.5


@pytest.mark.parametrize("options", ["-o", "-e", "--label -o"])
def test_neither_a_path_nor_a_link_lets_a_user_write_where_they_may_not(users, options):
    ann, bob, _ = users
    targets = [ann.work / "thesis", ann.work.with_name("root-s")]
    for target in targets:
        target.write_text("whole")
    os.chown(targets[0], USERS["ann"], USERS["ann"])
    paths = [*targets, ann.work / "new" / "file", targets[1].with_name("new"), "/proc/self/mem"]
    for number, path in enumerate(list(paths)):
        paths.append(bob.work / f"link{number}")
        paths[-1].symlink_to(path)
    paths += [f"/proc/self/fd/{descriptor}" for descriptor in range(1, 10) if "-o" in options]
    ids = [bob.submit(f"{options} {path}", "echo", "x") for path in paths]
    for id in ids:
        assert bob.api.job(id).wait(PATIENCE).reason.startswith("cannot write to")
    assert [target.read_text() for target in targets] == ["whole"] * 2
    assert not any(path.exists() for path in paths[2:4])
    assert "cannot write to" in bob.error("run", "-o", targets[0], "--", "true", status=1)
    assert "cannot enter" in bob.error("run", "-D", ann.work, "--", "true", status=1)


def test_a_script_s_copy_is_never_the_next_user_s(users):
    ann, bob, _ = users
    for user in (bob, ann, bob):
        (user.work / "job.sh").write_text('#!/bin/sh\nstat -c "%U %a" "$0"; chmod 666 "$0"\n')
        user.run("wait", id := user.out("submit", "job.sh").strip())
        assert user.output(id) == f"{user.work.name} 600\n"


def test_one_user_s_singleton_does_not_wait_for_another_s(users):
    ann, bob, _ = users
    ann.start("-J build")
    bob.run("run", "-J", "build", "-d", "singleton", "--", "true")


def test_a_cluster_of_one_user_refuses_others_on_every_host(network):
    site = network.up(nodes=1)
    ann = network.user("ann")
    for user in (ann, network.user("ann", network.host("far").join())):
        assert "set SUPPLE_HOME" in user.error("submit", "--", "true", status=1)
    assert site.json("queue", "--all") == []


def test_a_refused_agent_leaves_nothing_in_the_way_of_a_host_s_users(network):
    site = network.up(multi_user=True)
    first, second = network.join(2)
    refused = site.start_agent("n1", prefix=second.prefix, env={"SUPPLE_HOME": str(second.agent.home)})
    assert refused.wait(PATIENCE) == 1
    assert [path.name for path in second.agent.home.glob("agents/*/*")] == ["n2.json"]
    assert network.user("ann", second).out("run", "-w", first.name, "--", "id", "-un") == "ann\n"


def test_a_user_who_names_no_cluster_gets_the_machine_s_shared_one(network):
    network.head.sh('mount -t tmpfs -o mode=755 tmpfs /var/lib; ln -s "$1" /var/lib/supple', network.site.home)
    site, ann = network.up(nodes=1, multi_user=True), network.user("ann")
    del ann.env["SUPPLE_HOME"]
    ann.env.pop("XDG_STATE_HOME", None)
    ann.run("run", "--", "true")
    assert site.show(1)["user"] == "ann"


def test_only_root_runs_the_daemons_of_a_cluster_of_many(network):
    site, ann = network.up(multi_user=True), network.user("ann")
    ann.env["SUPPLE_HOME"] = str(ann.work / "own")
    assert "must be started by root" in ann.error("up", "--multi-user")
    (ann.work / "join.json").write_bytes((site.home / "join.json").read_bytes())
    (ann.work / "join.json").chmod(stat.S_IRUSR)
    os.chown(ann.work / "join.json", USERS["ann"], -1)
    assert "must run as root" in ann.error("agent", "--join", "join.json", status=1)
    site.note_runtimes(ann.work / "own")


def test_a_user_s_waiting_job_is_never_run_as_root(network):
    site, ann = network.up(multi_user=True), network.user("ann")
    id = ann.submit("", "id", "-un")
    network.up(nodes=1, multi_user=False).run("wait", id)
    assert (ann.output(id), site.json("status")["multi_user"]) == ("ann\n", False)


@pytest.mark.parametrize("abuse", ["long_names", "many_sizes", "deep_call", "unread_answers", "endless_calls"])
def test_one_user_cannot_bring_the_daemons_down(users, abuse):
    ann, bob, _ = users
    _, program = ann.start()
    before = ann.controller(), ann.agent()
    assert shell(bob, f"{sys.executable} {ROOT}/tests/abuses.py {abuse}") == "refused\n"
    assert (ann.out("run", "--", "echo", "x"), (ann.controller(), ann.agent()), program("1")) == ("x\n", before, 1)
    assert "down:" not in ann.log()
    ann.run("queue", "--all")
