"""Builds a submission from a command, its options and the submitter's surroundings."""

import os
from collections.abc import Mapping, Sequence

from supple.core.errors import UsageError
from supple.formats.options import Options
from supple.formats.shape import build_request
from supple.protocol.bounds import check_submission
from supple.protocol.calls import Program, Submit
from supple.protocol.home import this_host

Word = str | bytes | os.PathLike[str]

# These describe the job that the submitter runs in, if any. The new job gets its own.
_INHERITED = (b"SLURM_", b"SLURMD_", b"SUPPLE_KEEPER=", b"SUPPLE_JOB_SECRET=")
_VARIABLES = {
    "cpus-per-task": "SLURM_CPUS_PER_TASK",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "mem": "SLURM_MEM_PER_NODE",
    "mem-per-cpu": "SLURM_MEM_PER_CPU",
    "gpus": "SLURM_GPUS",
    "gpus-per-node": "SLURM_GPUS_PER_NODE",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
}


def build_submission(
    command: Sequence[Word], options: Options, script: bytes = b"", env: Mapping[str, str] | None = None
) -> Submit:
    words = encode_command(["/bin/sh", "-c", options["wrap"]] if "wrap" in options and not command else command)
    if "wrap" in options and command:
        raise UsageError("give --wrap or a command, not both")
    request, tasks = build_request(options)
    here = _current_directory()
    name = os.fsencode(options.get("job-name", "wrap" if "wrap" in options else "")) or os.path.basename(words[0])
    program = Program(
        name=name,
        command=words,
        workdir=_working_directory(here, options),
        output=_file(options.get("output", "")),
        error=_file(options.get("error", "")),
        append=options.get("open-mode", False),
        signal=options.get("signal", (15,))[0],
        signal_alone="signal" in options and options["signal"][2],
        umask=_umask(),
        tasks=tasks,
        each="each" in options,
        label="label" in options,
        bind=options.get("cpu-bind", True),
        mail_types=() if "NONE" in (types := options.get("mail-type", ())) else tuple(sorted(set(types))),
        mail_user=options.get("mail-user", ""),
    )
    environment = _environment(options, env, here, program.workdir)
    submit = Submit(os.urandom(12), request, program, environment, script, held="hold" in options)
    check_submission(submit)
    if "array" in options:
        indices, submit.throttle = options["array"]
        submit.indices = [(part.start, part[-1] + 1, min(part.step, 2**32)) for part in indices]
    if "dependency" in options:
        pairs, submit.any_dependency = options["dependency"]
        own = os.environ.get("SUPPLE_JOB_ID", "self")
        submit.dependencies = [(kind, own if id == "self" else id) for kind, id in pairs]
    return submit


def encode_command(command: Sequence[Word]) -> list[bytes]:
    if isinstance(command, str | bytes):
        raise UsageError('give the command as a list of words, such as ["python", "a.py"] or ["sh", "-c", LINE]')
    words = [_encoded(word) for word in command]
    if not words or not words[0]:
        raise UsageError("there is no command to run")
    if any(b"\0" in word for word in words):
        raise UsageError("a command cannot hold a NUL character")
    return words


def _encoded(word: object) -> bytes:
    if not isinstance(word, str | bytes | os.PathLike | int | float):
        raise UsageError(f"{word!r} cannot be part of a command or its environment; give a string, a path or a number")
    return os.fsencode(str(word) if isinstance(word, int | float) else word)


def _file(pattern: str) -> bytes:
    """A job's own streams are its default ones. Opened by name, they would be its keeper's."""
    return b"" if pattern in ("/dev/stdout", "/dev/stderr") else os.fsencode(pattern)


def _current_directory() -> bytes:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        raise UsageError("the current directory has been removed; change to one that exists") from None


def _working_directory(here: bytes, options: Options) -> bytes:
    if "chdir" not in options:
        return here
    directory = os.path.join(here, os.fsencode(options["chdir"]))
    if not os.path.isdir(directory):
        raise UsageError(f"--chdir {options['chdir']!r} is not a directory")
    return directory


def _umask() -> int:
    """Read, not set and restored: another thread may be creating a file."""
    descriptor = os.open("/proc/self/status", os.O_RDONLY)
    try:
        return int(os.read(descriptor, 512).partition(b"\nUmask:")[2][:5], 8)
    finally:
        os.close(descriptor)


def _environment(options: Options, env: Mapping[str, str] | None, here: bytes, workdir: bytes) -> bytes:
    source: Mapping[bytes, bytes] = os.environb
    if env is not None:
        source = {_encoded(name): _encoded(value) for name, value in env.items()}
        if any(not name or b"=" in name or b"\0" in name + value for name, value in source.items()):
            raise UsageError("an environment variable's name cannot be empty or hold =, and none can hold NUL")
    if "export" in options:
        source = _exported(source, os.fsencode(options["export"]))
    entries = [b"%b=%b" % pair for pair in source.items() if pair[0]]
    entries = [entry for entry in entries if not entry.startswith(_INHERITED) or entry.startswith(b"SLURM_CONF=")]
    entries += [f"{variable}={options[name]}".encode() for name, variable in _VARIABLES.items() if name in options]
    entries += [b"PWD=" + workdir, b"SLURM_SUBMIT_DIR=" + here, b"SLURM_SUBMIT_HOST=" + this_host().encode()]
    return b"\0".join(entries)


def _exported(source: Mapping[bytes, bytes], listing: bytes) -> dict[bytes, bytes]:
    """Without ALL, Slurm gives a job a fresh login environment. These few variables stand for that."""
    items = listing.split(b",")
    everything = any(item.upper() == b"ALL" for item in items)
    basics = (b"HOME", b"USER", b"LOGNAME", b"SHELL", b"PATH")
    exported = {name: value for name, value in source.items() if everything or name in basics or name in items}
    for name, equals, value in (item.partition(b"=") for item in items):
        if equals and name:
            exported[name] = value
    return exported
