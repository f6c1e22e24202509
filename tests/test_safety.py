"""Other users, and text that is hostile or not UTF-8."""

import json
import os
import socket
import subprocess

import pytest
from harness import as_nobody, needs_root, until

from supple.protocol.channel import HEADER, VERSION

TEXTS = [
    b"two words",
    b'it\'s "quoted" $(touch injected) `touch injected`; touch injected',
    b"line\nbreak\rand\ttab",
    b"\x1b[2J\x1b]0;title\x07\x7f\xc2\x9b",
    b"caf\xe9 \xff\xfe",
    "na\u00efve \u202edesrever \u2028".encode(),
    b"100%j {0} %s",
]


def harmless(text):
    return all(line.isprintable() for line in text.split("\n"))


@pytest.mark.parametrize("text", TEXTS)
def test_any_text_reaches_the_job_unchanged_and_is_safe_to_display(cluster, text):
    word = os.fsdecode(text)
    cluster.work /= word
    cluster.work.mkdir()
    cluster.env["ODD"] = word
    id = cluster.out("submit", "-J", text, "--", *cluster.puppet, text).strip()
    program = cluster.arrival()
    assert [program.env["ODD"], program.env["SLURM_JOB_NAME"], *program.argv] == [word] * 3
    assert program.cwd == str(cluster.work)
    failed = cluster.wait(cluster.out("submit", "--", text).strip())["id"]
    cluster.run("drain", "n1", "--reason", text)
    waiting = cluster.submit()
    for command in (["queue", "--all"], ["show", id], ["show", failed], ["why", failed], ["why", waiting], ["nodes"]):
        assert harmless(cluster.out(*command))
        assert harmless(raw := cluster.out(*command, "--json"))
        assert json.loads(raw)
    assert len(cluster.out("queue", "--all").split("\n")) == 5
    assert cluster.show(id)["name"] == text.decode(errors="backslashreplace")
    for command in (["show", text], ["submit", text], ["drain", text], ["submit", "-t", text], ["queue", text], [text]):
        assert harmless(cluster.error(*command))
    assert {path.name for path in cluster.work.iterdir()} == {f"supple-{id}.out", f"supple-{failed}.out"}


@pytest.mark.parametrize("text", [*TEXTS, b"back\\slash", b"x" * 200])
def test_the_state_directory_may_have_any_name(site, text):
    site.home = site.home.parent / os.fsdecode(text)
    site.env["SUPPLE_HOME"] = str(site.home)
    assert site.out("run", "--", "sh", "-c", 'touch "$SUPPLE_CHECKPOINT_DIR/x" && supple resize self 1') == "1\n"
    assert harmless(site.out("status"))


def test_output_passes_through_as_bytes(cluster):
    assert os.fsencode(cluster.out("run", "--", "printf", r"\377\000\033")) == b"\xff\0\x1b"


def test_a_job_has_its_submitter_s_umask(cluster):
    cluster.spawn("run", "-o", "out", "--", "touch", "made", umask=0o027).communicate()
    assert {(cluster.work / name).stat().st_mode & 0o777 for name in ("out", "made")} == {0o640}


@needs_root
def test_another_user_can_read_nothing(site):
    site.home.mkdir(0o755)
    site.up().start()
    runtime = site.api.home.address().runtime
    for command in (["ls", site.home], ["cat", site.home / "state.db"], ["ls", runtime]):
        assert b"Permission denied" in subprocess.run([*as_nobody(False), *command], capture_output=True).stderr


@needs_root
def test_another_user_cannot_submit_even_where_file_permissions_do_not_stop_them(unprivileged):
    site = unprivileged.up()
    owner, site.prefix = site.prefix, []
    for command in ("submit -- true", "queue", "up", "down"):
        assert "belongs to user 65534" in site.error(*command.split(), status=1)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(json.loads((site.home / "controller.json").read_text())["runtime"] + "/controller")
        assert b"not to user 0" in sock.makefile("rb").read()
    site.prefix = owner
    assert site.json("queue", "--all") == []


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (HEADER.pack(VERSION + 1, 0), b"speaks protocol 2"),
        (HEADER.pack(VERSION, 2**31), b"over the limit"),
        (HEADER.pack(VERSION, 3) + b"\xc1\xc1\xc1", b"could not be read"),
    ],
)
def test_a_malformed_message_is_refused_and_the_controller_goes_on(cluster, sent, answer):
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(cluster.api.home.address().socket)
        sock.sendall(sent)
        assert answer in sock.makefile("rb").read()
    cluster.run("run", "--", "true")


def test_an_environment_is_not_kept_after_its_job(cluster):
    cluster.env["TOKEN"] = secret = os.urandom(16).hex()
    cluster.run("run", "--", "true")
    cluster.run("down")
    until(lambda: not cluster.daemons())
    assert not any(secret.encode() in path.read_bytes() for path in cluster.home.rglob("*") if path.is_file())


def test_a_directory_with_other_files_keeps_its_mode_and_shows_nothing_of_the_cluster(site):
    site.home.mkdir()
    (site.home / "notes").touch()
    site.home.chmod(0o775)
    assert "other users may write there" in site.error("up", status=1)
    site.home.chmod(0o755)
    site.up().run("run", "--", "true")
    assert site.home.stat().st_mode & 0o777 == 0o755
    assert [path.name for path in site.home.iterdir() if path.stat().st_mode & 0o077] in (["notes"], [])
