"""Full disks, torn writes and damage."""

import os
import random
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing, suppress

import pytest
from harness import ROOT, kill, needs_root

from supple.controller.damage import opening
from supple.controller.records import JobRecord, Work
from supple.controller.store import MIGRATIONS, Changes, Damaged, Store
from supple.core.spec import Spec
from supple.protocol.calls import Program


@pytest.fixture
def small_disk(site):
    site.home.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", site.home], check=True)
    yield site.up()
    site.close()
    subprocess.run(["umount", "--lazy", site.home], check=True)


def fill(site):
    with suppress(OSError), open(site.home / "filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@needs_root
def test_a_full_disk_refuses_new_jobs_and_corrupts_nothing(small_disk):
    site = small_disk
    (ending, leaver), (cancelled, hog), (_, bystander) = (site.start() for _ in range(3))
    held = site.submit("-H", "true")
    fill(site)
    message = site.error("submit", "--", "touch", "refused", status=1)
    assert "the job was not accepted" in message
    assert "disk is full" in message
    assert "nothing was changed" in site.error("release", held, status=1)
    assert "disk is full" in site.json("status")["problem"]
    leaver.exit(5)
    assert "being stopped" in site.error("cancel", cancelled, status=1)
    hog.wait()
    bystander("me().report(0.5)")
    bystander.begin("me().resize(1)")
    (site.home / "filler").unlink()
    assert bystander.result() == 1
    assert (site.wait(ending)["exit_code"], site.wait(cancelled)["state"]) == (5, "cancelled")
    assert site.submit("", "true") == "5"
    assert bystander("2") == 2
    site.run("down", "--cancel")
    assert not (site.work / "refused").exists()
    with closing(sqlite3.connect(site.home / "state.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@needs_root
def test_a_controller_that_dies_on_a_full_disk_loses_nothing(small_disk):
    site = small_disk
    id, program = site.start()
    fill(site)
    kill(site.controller())
    program.exit(5)
    assert "disk is full" in site.error("submit", "--", "true", status=1)
    (site.home / "filler").unlink()
    site.run("up")
    assert site.wait(id)["exit_code"] == 5


def add_job(store, number):
    job = JobRecord(number, Spec(), Work(Program(b"job", [b"true"], b"/"), b""), 0.0)
    store.commit(Changes(number + 1, number, [job]))


def copy_cut(source, target, log_bytes):
    for suffix in ("", "-wal", "-mark"):
        shutil.copy(f"{source}{suffix}", f"{target}{suffix}")
    os.truncate(f"{target}-wal", log_bytes)


def test_truncation_anywhere_in_the_last_record_recovers_unaided(tmp_path):
    path, copy = str(tmp_path / "state.db"), str(tmp_path / "copy.db")
    with closing(Store(path)) as store:
        add_job(store, 1)
        start = os.path.getsize(f"{path}-wal")
        add_job(store, 2)
        end = os.path.getsize(f"{path}-wal")
        edges = [edge + step for edge in range(start, end, 4096 + 24) for step in range(-1, 26)]
        for length in {*edges[1:], *random.Random(1).sample(range(start, end), 200), end - 1}:
            copy_cut(path, copy, length)
            with opening(copy) as recovered, closing(recovered):
                assert [job.number for job in recovered.active()] == [1]
                assert recovered.next_number() == 3


def test_a_log_that_has_lost_more_than_its_last_record_is_not_taken_for_whole(tmp_path):
    path, copy = str(tmp_path / "state.db"), str(tmp_path / "copy.db")
    with closing(Store(path)) as store:
        add_job(store, 1)
        length = os.path.getsize(f"{path}-wal")
        for number in range(2, 6):
            add_job(store, number)
        copy_cut(path, copy, length + 100)
    for _ in range(2):
        with pytest.raises(Damaged, match="4 commits are lost"), opening(copy):
            pass


def zero(path, offset, length):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(bytes(length))


@pytest.mark.parametrize("where", ["page", "record", "log"])
def test_damage_in_the_middle_gives_an_offset_and_a_repair_that_keeps_the_rest(site, where):
    site.up(nodes=0)
    for number in range(1, 301):
        site.api.submit(["true"], name=f"name-{number}-")
    path = site.home / "state.db"
    if where == "log":
        kill(site.controller())
        path = site.home / "state.db-wal"
        offset = path.read_bytes().index(b"name-290-")
    else:
        site.run("down")
        offset = path.read_bytes().rindex(b"name-150-")
    zero(path, *((offset // 4096 * 4096, 4096) if where == "page" else (offset, 8)))
    message = site.error("up", status=1)
    assert "`supple repair`" in message
    assert 0 <= offset - int(re.search(r"offset (\d+)", message)[1]) < 4 * 4096
    recovered = int(re.search(r"Recovered (\d+) of 300 jobs", site.run("repair")[1])[1])
    site.run("up", "--nodes", 1)
    jobs = site.json("queue")
    assert 250 < len(jobs) == recovered < 300
    assert all(job["name"] == f"name-{job['id']}-" and job["reason"] == "held" for job in jobs)
    assert site.submit("-H", "true") == "301"
    site.run("release", 1)
    site.run("wait", 1)


def test_repair_keeps_off_a_store_that_is_in_use_or_whole(site):
    id = site.up(nodes=0).submit("", "true")
    assert "supple down" in site.error("repair", status=1)
    site.run("down")
    assert "not damaged" in site.run("repair")[1]
    site.up().run("wait", id)


def test_a_restart_reads_no_history(cluster):
    cluster.run("wait", cluster.submit("-a 1-20 -o /dev/null", "true"))
    cluster.run("down")
    with closing(sqlite3.connect(cluster.home / "state.db")) as db, db:
        assert db.execute("UPDATE history SET record = x'00'").rowcount == 21
    cluster.up().run("run", "--", "true")
    assert "checksum" in cluster.error("show", 1, status=1)


def test_a_store_from_a_later_release_is_left_alone(cluster):
    cluster.run("down")
    with closing(sqlite3.connect(cluster.home / "state.db")) as db:
        db.execute("PRAGMA user_version = 99")
    before = (cluster.home / "state.db").read_bytes()
    assert "has format 99" in cluster.error("up", status=1)
    assert "has format 99" in cluster.error("repair", status=1)
    assert (cluster.home / "state.db").read_bytes() == before


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
def test_a_store_of_each_format_opens_whole(site, version):
    site.home.mkdir()
    shutil.copy(ROOT / "tests" / "stores" / f"format-{version}.db", site.home / "state.db")
    site.run("up", "--nodes", 2, "--cpus", 4, "--gpus", 1)
    assert [node["reason"] for node in site.json("nodes")] == ["", "new fan"]
    assert (site.sizes(5), site.wait(5)["state"]) == ([8, 5, 8], "failed")  # it was running when the store was saved
    site.run("release", 7)
    assert site.wait(8)["tasks"] == {"completed": 4}
    assert [site.wait(id)["exit_code"] for id in (1, "2_2", 6, 7, "8_9", 9)] == [3, 0, 0, 0, 0, 7]
