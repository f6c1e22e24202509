"""Job options and batch scripts, as people type them."""

import random
from math import inf

import pytest
from world import request

from supple import UsageError
from supple.core.constraint import Constraint
from supple.formats import filenames, hostlist, values
from supple.formats.options import TABLE, from_arguments
from supple.formats.script import read_script
from supple.formats.shape import build_request
from supple.formats.text import duration


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ("", {"smallest": 1, "largest": 1, "cpus": 1, "memory": 0, "node_memory": 0, "limit": inf, "grace": 30}),
        ("-n2-16", {"smallest": 2, "largest": 16, "preferred": 16, "malleable": False}),
        ("--ntasks=8,2,4 --elastic Workers --prefer 4", {"choices": (2, 4, 8), "preferred": 4, "malleable": True}),
        ("-N 2-4 --ntasks-per-node 3 -c 2", {"largest": 4, "cpus": 6, "units_per_node": 1}),
        ("-N 2 -n 8", {"smallest": 8, "min_nodes": 2, "max_nodes": 2}),
        ("-c 2 --mem-per-cpu 1G", {"memory": 2048}),
        ("--mem 1.5gb", {"node_memory": 1536}),
        ("--mem 100K", {"node_memory": 1}),
        ("-N 2 --gpus 4", {"gpus": 2, "node_gpus": 0}),
        ("-n 3 --gpus 1", {"node_gpus": 1, "max_nodes": 1}),
        ("--gpus A100:2", {"gpus": 2, "gpu_type": "a100"}),
        ("--gres gpu:a100:2", {"node_gpus": 2, "gpu_type": "a100", "near": False}),
        ("--gres GPU:2080Ti", {"node_gpus": 1, "gpu_type": "2080ti"}),
        ("-n 2 --gpus-per-task typea:1 --gres-flags=enforce-binding", {"gpus": 1, "gpu_type": "typea", "near": True}),
        ("--gpus-per-node t4:3 --gres-flags disable-binding", {"node_gpus": 3, "gpu_type": "t4", "near": False}),
        ("--gpus a100:0 --gres-flags enforce-binding", {"gpu_type": "", "near": False, "plain": True}),
        ("-C ib", {"plain": False}),
        ("-t 10:30", {"limit": 630}),
        ("-t 2-12", {"limit": 60 * 3600}),
        ("-t 90", {"limit": 5400}),
        ("-t 1-2:3:4", {"limit": 93784}),
        ("-t 0", {"limit": inf}),
        ("-t UNLIMITED", {"limit": inf}),
        ("--signal B:SIGUSR1@120", {"grace": 120}),
        ("--cpus-per 2 -n 1 -n 3", {"cpus": 2, "smallest": 3}),
    ],
)
def test_options_make_a_request(options, fields):
    assert {name: getattr(request(options), name) for name in fields} == fields


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-t 1h", "write MINUTES"),
        ("-n 4-2", "must ascend"),
        ("-n 0-2", "between 1 and"),
        ("-c 0", "from 1"),
        ("-n 2-4 --prefer 5", "not among the sizes 2-4"),
        ("-N 3 -n 2", "3 nodes need as many tasks, not 2"),
        ("--mem 1G --mem-per-cpu 1G", "not both"),
        ("--elastic rubber", "the modes are"),
        ("--gpus a100:1,t4:1", "only one type of GPU"),
        ("--gres gpu:a100:1 --gpus-per-task t4:1", "not a100 and t4"),
        ("--gpus a100", "a type and a count"),
        ("--gres gpu:-1", "a type and a count"),
        ("--gres scratch:100", "gpu:TYPE:COUNT"),
        ("--gres-flags one-task-per-sharing", "give enforce-binding"),
        ("-C [a|b]", "matching OR"),
        ("-C a*2", "counts of nodes"),
        ("-C a&", "join features"),
        ("-C (a|b", "join features"),
        ("-C a)", "join features"),
        ("-C a&!b", "join features"),
        pytest.param(f"-C {'(' * 17}a{')' * 17}", "at most 16 deep", id="nested"),
        pytest.param(f"-C {'a|' * 512}a", "1025 characters", id="long"),
        ("--exclusive", "--exclusive is not supported"),
        ("-a 1-99999999999", "at most 10000000 tasks"),
        ("-w n[1-999999999]", "at most 100000 hosts"),
        ("-d afterok:1,afterok:2?afterok:3", "not both"),
    ],
)
def test_meaningless_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        request(options)


def test_no_value_of_any_option_gives_anything_but_a_request_or_a_usage_error():
    rng = random.Random(0)
    pieces = [*"0129-,:%?[]@_. ", "", "G", "gpu", "afterok", "workers", "9" * 30, "\u00b2", "\u0663", "\udcff", "n"]
    accepted = 0
    for _ in range(20_000):
        chosen = rng.sample([option for option in TABLE if option.value], rng.randint(1, 2))
        words = [f"--{each.name}={''.join(rng.choices(pieces, k=rng.randint(1, 4)))}" for each in chosen]
        try:
            build_request(from_arguments(words)[0])
        except UsageError:
            continue
        accepted += 1
    assert accepted > 1000


@pytest.mark.parametrize(
    ("text", "meeting"),
    [
        ("a&b|c", "c ab ac bc abc"),
        ("a|b&c", "ac bc abc"),
        ("a|(b,c)", "a ab ac bc abc"),
        ("a & ((b) | c)", "ab ac abc"),
    ],
)
def test_a_constraint_is_read_from_left_to_right_as_in_slurm(text, meeting):
    sets = ["", "a", "b", "c", "ab", "ac", "bc", "abc"]
    assert [each for each in sets if Constraint(text).met_by(frozenset(each))] == meeting.split()


def test_gpus_read_back_as_slurm_writes_them():
    assert [f"{values.gpus(text)}" for text in ("2", "a100:2")] == ["2", "a100:2"]


def test_an_array_has_each_index_once_however_they_are_listed():
    rng = random.Random(0)
    for _ in range(500):
        spans = [(first := rng.randrange(30), first + rng.randrange(8)) for _ in range(rng.randint(1, 5))]
        parts, _ = values.array(",".join(f"{first}-{last}" for first, last in spans))
        expected = sorted({index for first, last in spans for index in range(first, last + 1)})
        assert [index for part in parts for index in part] == expected


def test_host_lists_and_durations_read_back_as_they_were():
    rng = random.Random(0)
    names = ["login", "n", *(f"{prefix}{n:0{width}}" for prefix in "ng" for n in range(7, 12) for width in (1, 3))]
    for _ in range(1000):
        hosts = rng.sample(names, rng.randint(1, 12))
        hosts = sorted(hosts) if rng.random() < 0.5 else hosts
        assert hostlist.expand(hostlist.compress(hosts)) == hosts
        seconds = rng.randint(1, 10 ** rng.randint(1, 7))
        assert values.time_limit(duration(seconds)) == seconds


@pytest.mark.parametrize(
    ("pattern", "name"), [(b"%x-%4j.out", b"a%j-0012.out"), (b"100%%-%q", b"100%-%q"), (b"\\%j", b"%j")]
)
def test_file_name_patterns(pattern, name):
    assert filenames.expand(pattern, {b"j": 12, b"x": b"a%j"}) == name


SCRIPT = '#!/bin/sh\n\n#SBATCH -J "two words"  # a comment\n##SBATCH -c 9\n#SBATCH --time=5\necho\n#SBATCH -c 8\n'


@pytest.mark.parametrize(
    "saved",
    [SCRIPT, SCRIPT.replace("\n", "\r\n"), SCRIPT.replace("\n", "\r"), f"\ufeff{SCRIPT}", f"\n\n{SCRIPT}"],
)
def test_a_script_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "job").write_bytes(saved.encode())
    assert read_script(str(tmp_path / "job")) == (SCRIPT.encode(), {"job-name": "two words", "time": 300})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not begin with"),
        (b"echo hello\n", "does not begin with"),
        (SCRIPT.encode("utf-16"), "in UTF-8"),
        (b"#!/bin/sh\n#SBATCH -t soon\n", "line 2: --time 'soon'"),
        (b"#!/bin/sh\n\n#SBATCH -J 'open\n", "line 3: No closing quotation"),
        (b"#!/bin/sh\n#SBATCH -n = 4\n", "line 2"),
        (b"#!/bin/sh\n" + bytes(5 << 20), "larger than a script may be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_script_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "job").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_script(str(tmp_path / "job"))
