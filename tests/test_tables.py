"""Exports of sacct and sites' own tables, as they really come."""

import csv
import gzip
import io
import random
from datetime import datetime

import pytest
from harness import ROOT
from logs import simulate

from supple import UsageError
from supple.formats.logs.source import read_workload
from supple.formats.logs.workload import ReadOptions

HEADER = ["JobID", "User", "Submit", "Start", "End", "Elapsed", "Timelimit", "AllocCPUS", "NNodes", "State"]
ROWS = [
    "7 ann 2024-03-01T08:00:00 2024-03-01T08:01:00 2024-03-02T09:01:00 1-01:00:00 2-00:00:00 8 2 COMPLETED",
    "8_3 bob 2024-03-13T14:00:05 2024-03-13T14:00:05 2024-03-13T14:10:05 00:10:00 00:30:00 1 1 FAILED",
]
ROWS = [row.split() for row in ROWS]
JOBS = [("7", "ann", 1709280000, 60, 90000, 172800, 8), ("8_3", "bob", 1710338405, 0, 600, 1800, 1)]


@pytest.fixture
def read(tmp_path):
    def read_text(text, **options):
        (tmp_path / "log").write_bytes(text if isinstance(text, bytes) else text.encode())
        workload = read_workload(str(tmp_path / "log"), ReadOptions(**options))
        assert workload.rows == len(workload.jobs) + sum(workload.skipped.values())
        return workload

    return read_text


def facts(workload):
    return [(job.id, job.user, job.submit, job.wait, job.run, job.limit, job.size) for job in workload.jobs]


def piped(rows, separator="|"):
    return "".join(separator.join(row) + "\n" for row in rows)


def saved(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def dated(form):
    return [[*row[:2], *(f"{datetime.fromisoformat(cell):{form}}" for cell in row[2:5]), *row[5:]] for row in ROWS]


def aligned(rows):
    return piped([[cell.rjust(20) for cell in row] for row in [rows[0], ["-" * 20] * len(HEADER), *rows[1:]]], " ")


CLEAN = piped([HEADER, *ROWS])
FORMS = {
    "parsable2": CLEAN,
    "parsable": CLEAN.replace("\n", "|\n"),
    "aligned": aligned([HEADER, *ROWS]),
    "gzipped": gzip.compress(CLEAN.encode(), mtime=0),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "commas": saved([HEADER, *ROWS]),
    "quoted semicolons": saved([HEADER, *ROWS], delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs and empty rows": saved([HEADER, [""] * 10, ROWS[0], [], ROWS[1]], delimiter="\t"),
    "one quoted cell": saved([[line] for line in CLEAN.split()], quoting=csv.QUOTE_ALL),
    "title": f"Jobs in March\n$ sacct -P --format={','.join(HEADER)}\n\n{CLEAN}",
    "lower case": piped([[name.lower() for name in HEADER], *ROWS]),
    "reversed, with extra columns": piped([["Cluster", *HEADER[::-1]], *(["x", *row[::-1]] for row in ROWS)]),
    "joined exports": piped([HEADER, ROWS[0], HEADER, ROWS[1]]),
    "day first": saved([HEADER, *dated("%d/%m/%Y %H:%M:%S")]),
    "month first": saved([HEADER, *dated("%m/%d/%y %I:%M:%S %p")]),
    "dots": saved([HEADER, *dated("%d.%m.%Y %H:%M:%S")], delimiter=";"),
    "zones": piped([HEADER, *dated("%Y-%m-%d %H:%M:%S+00:00")]),
    "no elapsed": piped([row[:5] + row[6:] for row in [HEADER, *ROWS]]),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_jobs(read, form):
    workload = read(FORMS[form])
    assert (facts(workload), workload.rows) == (JOBS, 2)


@pytest.mark.parametrize("seed", range(150))
def test_free_text_with_pipes_and_newlines_loses_no_job_and_invents_none(read, seed):
    rng = random.Random(seed)
    header, rows = list(HEADER), [[f"{number}", *ROWS[number % 2][1:]] for number in range(6)]
    for name in rng.sample(["JobName", "Comment", "SubmitLine"], rng.randint(1, 2)):
        at = rng.choice([at for at in range(1, len(header) + 1) if header[at - 1] not in ("JobID", "User")])
        header.insert(at, name)
        for row in rows:
            row.insert(at, "".join(rng.choices(["echo a", "|", "\n", " wc", '"', "x"], k=rng.randint(0, 4))))
    clean = [dict(zip(HEADER, ROWS[0], strict=True)).get(name, "") for name in header]  # lest most be unreadable
    workload = read(piped([header, *rows, *([str(id), *clean[1:]] for id in range(100, 130))]))
    del workload.jobs[-30:]
    expected = [(f"{number}", *JOBS[number % 2][1:]) for number in range(6)]
    assert set(facts(workload)) <= set(expected)
    assert facts(workload) == expected or (len(header) > len(HEADER) + 1 and workload.skipped_lines)


@pytest.mark.parametrize("text", ["a|b||c", "first\nsecond\n\nthird", "a | b\nc | d", '"open'])
@pytest.mark.parametrize("at", [1, 6, 10])
def test_a_name_with_pipes_or_newlines_is_read(read, at, text):
    rows = [[*row[:at], cell, *row[at:]] for row, cell in zip([HEADER, *ROWS], ["JobName", text, text], strict=True)]
    workload = read(piped(rows))
    assert (facts(workload), workload.rows) == (JOBS, 2)


def test_a_damaged_row_is_reported_by_its_line(read):
    workload = read(piped([HEADER, ROWS[0], ROWS[0][:4], ROWS[1], [*ROWS[1][:7], "many", "1", "FAILED"]]))
    assert (facts(workload), workload.skipped_lines) == (JOBS, {"unreadable": [3], "unreadable AllocCPUS": [5]})


def test_steps_are_no_jobs_and_each_run_of_a_job_counts_once(read):
    first = ROWS[0]
    step = [first[0], "", *first[2:6], "", *first[7:]]
    requeued = [*first[:2], "2024-03-02T09:01:00", "2024-03-02T10:00:00", "Unknown", "00:00:30", *first[6:9], "RUNNING"]
    pending = ["9_[1-50%2]", "ann", first[2], "Unknown", "Unknown", "00:00:00", *first[6:9], "PENDING"]
    steps = [[f"7{suffix}", *step[1:]] for suffix in (".batch", ".extern", ".0", "")]
    workload = read(piped([HEADER, first, *steps, first, requeued, pending]))
    assert [(job.id, job.run) for job in workload.jobs] == [("7", 90000), ("7", 30)]
    assert workload.skipped == {"a step of a job": 4, "repeats another row": 1, "never started": 1}


@pytest.mark.parametrize(
    ("column", "cell", "memory", "gpus"),
    [
        ("ReqMem", "1000Mc", 8000, 0),
        ("ReqMem", "4000Mn", 8000, 0),
        ("ReqMem", "8000M", 8000, 0),
        ("ReqMem", "7.8125G", 8000, 0),
        ("ReqMem", "8192000K", 8000, 0),
        ("ReqMem", "0?", 0, 0),
        ("AllocTRES", "billing=8,cpu=8,gres/gpu:a100=4,gres/gpu=4,mem=8000M,node=2", 8000, 4),
        ("ReqGRES", "gpu:v100:2", 0, 4),
    ],
)
@pytest.mark.parametrize("separator", "|,")
def test_memory_and_gpus_in_each_dialect(read, separator, column, cell, memory, gpus):
    (job,) = read(piped([[column, *HEADER], [cell, *ROWS[0]]], separator)).jobs
    assert (job.size, job.needs.nodes, job.needs.memory, job.needs.gpus) == (8, 2, memory, gpus)


@pytest.mark.parametrize(
    ("column", "cell", "seconds"),
    [
        ("Timelimit", "1-02:03:04", 93784),
        ("Timelimit", "26:03:04", 93784),
        ("Timelimit", "03:04", 184),
        ("Timelimit", "1 day, 2:03:04", 93784),
        ("Timelimit", "P1DT2H3M4S", 93784),
        ("Timelimit", "Partition_Limit", 0),
        ("Timelimit", "UNLIMITED", 0),
        ("TimelimitRaw", "90", 5400),
        ("Time limit (hours)", "1.5", 5400),
        ("wall_time", "1,234.5", 1234.5),
    ],
)
def test_each_spelling_of_a_time_limit(read, column, cell, seconds):
    assert read(f"Submit|Elapsed|NCPUS|{column}\n0|5|2K|{cell}\n").jobs[0].limit == seconds


def test_a_job_arrives_when_it_became_eligible(read):
    (job,) = read("Submit|Eligible|Start|Elapsed|NCPUS\n100|400|450|5|1\n").jobs
    assert (job.submit, job.wait) == (400, 50)


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Eingang;Dauer;Kerne\n100;1,5;4\n", "submit=Eingang,run=Dauer:minutes,cpus=kerne"),
        ("100|x|90|4\n", "Submit,JobName,Elapsed,NCPUS"),
        ("100,x,90,4\n", "submit=1,run=3,cpus=4"),
        ("submit,run,cpus,mine\n100,90,1,4\n", "cpus=mine"),
    ],
)
def test_columns_can_be_named(read, text, columns):
    assert [(job.submit, job.run, job.size) for job in read(text, columns=columns).jobs] == [(100, 90, 4)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        (CLEAN.encode("utf-16"), "not text in UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cannot read"),
        (CLEAN + "x" * (5 << 20), "a line of over 4 MiB"),
        (piped(ROWS), "no line names its columns"),
        ("Eingang,Dauer,Kerne\n100,90,4\n", "--columns submit=NAME,run=NAME,cpus=NAME.*Eingang, Dauer"),
        (saved([HEADER, dated("%d/%m/%Y %H:%M:%S")[0]]), "day or the month first; give --date-format"),
        ("submit,run,cpus\n1.70369E+09,5,1\n", "has lost digits"),
        ("submit,run,cpus\n45352.33333,5,1\n", "--date-format seconds or days"),
        ("submit;run;cpus\n1;1.234;1\n", "a decimal point or a thousands mark"),
        ("submit,run,cpus\nsoon,5,1\n", "line 2 has 'soon' as submit"),
        ("submit,run,cpus\n45352,5,1\n45352.5,5,1\n", "--date-format seconds or days"),
        ("submit,start,end,run,cpus\n" + "0,0,600,10,1\n" * 5, "run=NAME:minutes"),
        ("submit,run,limit,cpus\n" + "0,3000,60,1\n" * 10, "limit=NAME:minutes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_read_without_guessing_is_refused(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


@pytest.mark.parametrize(("cell", "form"), [("01/03/2024 08:00", "%d/%m/%Y %H:%M"), ("45352.3333333", "days")])
def test_a_date_format_settles_the_doubt(read, cell, form):
    assert read(f"submit,run,cpus\n{cell},5,1\n", date_format=form).jobs[0].submit == 1709280000


def test_the_documented_export_replays_unedited():
    names = (ROOT / "docs" / "logs.md").read_text().split("--format=")[1].split()[0].split(",")
    extra = {"Eligible": ROWS[0][2], "ElapsedRaw": "90000", "AllocTRES": "cpu=8,mem=4G,node=2", "Partition": "main"}
    cells = dict(zip(HEADER, ROWS[0], strict=True)) | extra
    result = simulate("-", "--processors", 8, input=piped([names, [cells[name] for name in names]]))
    assert (result["workload"]["repaired"], result["runs"][0]["makespan_s"]) == ({}, 90000)


@pytest.mark.parametrize(
    ("text", "columns", "runs"),
    [
        (
            "time_submit,time_start,time_end,cpus\n1700000000,0,1700000900,1\n1700000000,1700000000,1700000007,1",
            "",
            [7],
        ),
        ("1|0|7|1\n1.batch|0|7|1\n1.0|0|6|1\n2|0|8|1", "id=1,submit=2,run=3,cpus=4", [7, 8]),
        ("User|Submit|Elapsed|NCPUS\nann|0|7|1\n|0|7|1\nann|0|8|1", "", [7, 8]),
        ("JobID,User,Submit,Elapsed,NCPUS\n1.0,ann,0,7,1\n1.0,,0,6,1\n2.0,ann,0,8,1", "", [7, 8]),
        ('JobID,JobName,Submit,Elapsed,NCPUS\n1,"a,0,7,1\n2,"b" c,0,8,1\n3,d",0,9,1', "", [7, 8, 9]),
        ('submit,run,cpus,notes\n0,7,1,"one,\ntwo"\n0,8,1,', "", [7, 8]),
        ("JobID|Submit|Elapsed|NCPUS\n1|0|7|1\n1|0|9|1\n2_1+|0|5|1\n2_1+|0|6|1", "", [9, 5, 6]),
        ("submit,run,cpus\n0,2:30,1\n0,01:00:00 AM,1", "run=run:hours", [9000, 3600]),
        ("submit,start,end,cpus\n20240101120000,20240101120000,20240101130000,1", "", [3600]),
        ("Submit|CPUTimeRAW|ReqCPUS\n0|14|2", "cputime=CPUTimeRAW", [7]),
        ("job,submit,run,cpus\n5.1,0,7,1\n5.2,0,8,1", "", [7, 8]),
    ],
    ids=[
        "0 for never started",
        "steps without a header",
        "steps without ids",
        "ids as floats",
        "stray quotes",
        "a quoted newline",
        "overlapping exports and cut ids",
        "hours and times of day",
        "compact dates",
        "CPU time by choice",
        "another system's tasks",
    ],
)
def test_only_real_jobs_come_out_with_their_real_run_times(read, text, columns, runs):
    assert [job.run for job in read(text, columns=columns).jobs] == runs


@pytest.mark.parametrize(
    "text",
    [
        "JobID|Submit|Elapsed|NCPUS|JobName|User|\n1|0|7|1|a|b|ann|",
        "JobID|Submit|Elapsed|NCPUS|SubmitLine|User|WorkDir\n1|0|7|1|a || b | wc|ann|/home/ann",
        "JobID|Submit|Elapsed|NCPUS|SubmitLine|User|WorkDir\n1|0|7|1|a|wc|ann|/home/ann",
    ],
)
def test_a_word_of_free_text_is_not_taken_for_the_user(read, text):
    assert [job.user for job in read(text).jobs] == ["ann"]


def test_a_row_that_was_cut_short_is_not_taken_for_the_rest_of_a_command(read):
    workload = read(piped([[*HEADER, "SubmitLine"], [*ROWS[0], "a\nb | c"], ROWS[1][:3]]))
    assert (workload.rows, workload.skipped_lines) == (2, {"unreadable": [4]})


def test_a_date_format_with_day_and_month_swapped_is_refused(read):
    with pytest.raises(UsageError, match="line 3 has its day and month the other way round"):
        read(saved([HEADER, *dated("%m/%d/%Y %H:%M")]), date_format="%d/%m/%Y %H:%M")
