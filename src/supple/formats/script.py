"""Batch scripts, and the options in their #SBATCH and #SUPPLE lines."""

import codecs
import os
import re
import shlex

from supple.core.errors import UsageError
from supple.core.spec import MAX_SCRIPT_BYTES
from supple.formats.options import Options, from_arguments, overridden, update


def read_script(path: str) -> tuple[bytes, Options]:
    """The script as it is to run, and its options. A #SUPPLE line wins over an #SBATCH line."""
    hint = f"to run a program, put -- before it: supple submit -- {shlex.quote(path)}"
    try:
        with open(path, "rb") as file:
            script = file.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the script {path}: {error.strerror}; {hint}") from None
    if len(script) > MAX_SCRIPT_BYTES:
        raise UsageError(f"{path} is larger than a script may be ({MAX_SCRIPT_BYTES >> 20} MiB); {hint}")
    script = script.removeprefix(codecs.BOM_UTF8).lstrip()
    first_line = re.match(rb"#![ \t]*[^\s\0][^\r\n\0]*(\r\n|\r|\n|$)", script)
    if not first_line:
        raise UsageError(f"{path} does not begin with a line such as #!/bin/sh, in UTF-8; add one, or {hint}")
    if first_line[1].startswith(b"\r"):  # saved on another system; no shell could run it like this
        script = script.replace(first_line[1], b"\n")
    return script, _directives(path, script)


def _directives(path: str, script: bytes) -> Options:
    found: dict[bytes, Options] = {b"SBATCH": {}, b"SUPPLE": {}}
    for number, line in enumerate(script.split(b"\n"), 1):
        if line.strip() and not line.lstrip().startswith(b"#"):
            break  # as for Slurm, the first command ends the options
        if match := re.match(rb"#(SBATCH|SUPPLE)(?=[\s-])(.*)", line):
            try:
                options, rest = from_arguments(shlex.split(os.fsdecode(match[2]), comments=True))
                if rest:
                    raise UsageError(f"{rest[0]!r} is not an option")
            except (UsageError, ValueError) as error:
                raise UsageError(f"{path}, line {number}: {error}") from None
            update(found[match[1]], options)
    return overridden(found[b"SBATCH"], found[b"SUPPLE"])
