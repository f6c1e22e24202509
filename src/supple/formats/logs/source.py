"""Tells the kinds of log apart by their content. Each reader is imported only when it is needed."""

import re
from itertools import chain

import msgspec

from supple.core.errors import UsageError
from supple.formats.files import batches_of_lines, open_text, read_rest, read_start
from supple.formats.logs import swf
from supple.formats.logs.workload import ReadOptions, Workload

FIRST_LINES = 500  # in which a header or a first row must lie


def read_workload(path: str, options: ReadOptions) -> Workload:
    with open_text(path) as file:
        try:
            start = read_start(file)
            if not start.strip():
                raise UsageError("it is empty")
            if re.match(r'\s*(\{|\[\s*[\]{"])', start):
                return read_json(read_rest(file, start), path, options)
            first = start.split("\n", FIRST_LINES)[:FIRST_LINES]
            lines = chain.from_iterable(batches_of_lines(file, start))
            if not options.columns and swf.recognises(first):
                return swf.read_swf(lines)
            from supple.formats.logs.accounting import read_table

            return read_table(first, lines, options)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None


def read_json(text: str | bytes, path: str, options: ReadOptions) -> Workload:
    from supple.formats.logs import batsim, elastisim, history

    try:
        document = msgspec.json.decode(text)
        if isinstance(document, list):
            return history.read_history(document)
        jobs = document.get("jobs")
        keys = {key for job in jobs if isinstance(job, dict) for key in job} if isinstance(jobs, list) else set()
        if "subtime" in keys:
            return batsim.read_batsim(document, options)
        if "application_model" in keys:
            return elastisim.read_elastisim(document["jobs"], path, options)
    except (msgspec.DecodeError, RecursionError, TypeError) as error:
        raise UsageError(f"its JSON cannot be used: {error}") from None
    if "phases" in document:
        raise UsageError(
            "this is an ElastiSim application model; name the jobs file, and this with --application-model"
        )
    raise UsageError(
        "its JSON is not a Batsim or ElastiSim workload, nor from `supple queue --all --json`; "
        "from Slurm, export with `sacct --parsable2`"
    )
