"""Finds the command and imports only that: Python's start is most of what a command costs."""

import gc
import os
import sys
from importlib import import_module

from supple import SuppleError, UsageError, __version__, compiled

COMMANDS = {
    "run": ("submit", "submit a command, stream its output and exit with its status"),
    "submit": ("submit", "submit a script or a command, and print the job's id"),
    "queue": ("jobs", "list jobs"),
    "show": ("jobs", "describe one job"),
    "wait": ("jobs", "wait for jobs to end"),
    "why": ("jobs", "say what keeps a job waiting, and what would start it"),
    "resize": ("jobs", "ask for another size for a running job"),
    "logs": ("jobs", "print a job's output"),
    "cancel": ("jobs", "end jobs"),
    "hold": ("jobs", "keep pending jobs from starting"),
    "release": ("jobs", "let held jobs start"),
    "up": ("cluster", "start the cluster, or whatever part of it has died"),
    "down": ("cluster", "stop the cluster"),
    "agent": ("machines", "join this machine to a cluster"),
    "join-file": ("machines", "print the path of the file that lets machines join, or replace its key"),
    "status": ("cluster", "summarise the cluster"),
    "nodes": ("cluster", "list nodes"),
    "usage": ("cluster", "show the bill and the share of each account and user"),
    "drain": ("cluster", "start nothing more on some nodes, or on all that depend on a rack or switch"),
    "resume": ("cluster", "put drained nodes back in service"),
    "remove": ("cluster", "forget nodes that are down for good"),
    "repair": ("cluster", "rebuild a damaged store from what can be read"),
    "simulate": ("simulate", "replay a log under one or more policies"),
    "workload": ("workload", "describe the jobs in a log"),
}


def main() -> int:
    gc.set_threshold(100_000)
    try:
        status = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would complain again as it exits
        return 1
    except (SuppleError, OSError) as error:
        from supple.cli.output import say

        say(str(error))
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    gc.freeze()  # spares the collections that Python makes as it exits
    return status


def _dispatch(arguments: list[str]) -> int:
    name = arguments[0] if arguments else ""
    if name == "help" and len(arguments) > 1:
        return _dispatch([arguments[1], "--help"])
    if name in COMMANDS:
        module = import_module(f"supple.cli.{COMMANDS[name][0]}")
        status: int | None = getattr(module, name.replace("-", "_"))(arguments[1:])
        return status or 0
    if name == "--version":
        print(f"supple {__version__}, {'compiled' if compiled.FINDER.fresh else 'not compiled'}")
    elif name in ("-h", "--help", "help"):
        print(_usage())
    elif not name:
        print(_usage(), file=sys.stderr)
        return 2
    else:
        from difflib import get_close_matches

        guess = "".join(f"did you mean `supple {match}`? " for match in get_close_matches(name, COMMANDS, 1))
        raise UsageError(f"there is no command {name!r}; {guess}`supple --help` lists them")
    return 0


def _usage() -> str:
    rows = "\n".join(f"  {name:<11}{summary}" for name, (_, summary) in COMMANDS.items())
    return f"usage: supple COMMAND ...\n\n{rows}\n\n`supple COMMAND --help` tells more. SUPPLE_HOME names the cluster."
