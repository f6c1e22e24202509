"""The commands by which other machines join."""

import os
import sys

import msgspec

from supple.cli.output import parser, say
from supple.core.errors import SuppleError, UsageError
from supple.protocol.home import Home, short_host


def agent(arguments: list[str]) -> None:
    command = parser("agent")
    command.add_argument("--join", required=True, metavar="FILE", help="a copy of the cluster's join file")
    command.add_argument("--name", default=short_host(), help="of this node (default: the host's)")
    command.add_argument("--cpus", type=int, metavar="C", help="whatever the machine has; 0 makes it a login host")
    command.add_argument("--gpus", type=int, metavar="G", help="(default: those found)")
    command.add_argument("--port", type=int, default=0, help="on which it relays for other agents (default: any)")
    command.add_argument("--no-relay", action="store_true", help="listen on no port")
    given = command.parse_args(arguments)
    if not sys.platform.startswith("linux"):
        raise SuppleError("running jobs needs Linux")
    from supple.agent import joining
    from supple.protocol.orders import NodeName

    try:
        msgspec.convert(os.fsencode(given.name).decode("ascii", "replace"), NodeName)
    except msgspec.ValidationError:
        raise UsageError(f"--name {given.name[:80]!r}: give up to 64 letters, digits, and . _ -") from None
    for name, most in (("cpus", 1_000_000), ("gpus", 1024), ("port", 65535)):
        if not 0 <= (getattr(given, name) or 0) <= most:
            raise UsageError(f"--{name} {getattr(given, name)}: give a whole number from 0 to {most}")
    joining.run(Home(), given.join, given.name, given.cpus, given.gpus, None if given.no_relay else given.port)


def join_file(arguments: list[str]) -> None:
    from supple.client.cluster import connect
    from supple.protocol.calls import Rekey

    command = parser("join-file")
    command.add_argument("--rotate", action="store_true", help="write a new key into it, and revoke all earlier ones")
    command.add_argument("--keep-old", action="store_true", help="with --rotate: revoke nothing yet")
    command.add_argument("--revoke-old", action="store_true", help="revoke all keys but the latest")
    given = command.parse_args(arguments)
    if given.keep_old and (given.revoke_old or not given.rotate):
        raise UsageError("--keep-old goes with --rotate alone")
    revoke = given.revoke_old or (given.rotate and not given.keep_old)
    sys.stdout.buffer.write(connect().call(Rekey(given.rotate, revoke), bytes) + b"\n")
    if given.keep_old:
        say("copy it over the join file on each machine, and then run `supple join-file --revoke-old`")
    elif given.revoke_old and not given.rotate:
        say("a machine that still has an earlier one is now out; `supple nodes` shows it as down")
    elif given.rotate:
        say("the machines are out until it is copied over their join files; their jobs go on until the lease ends")
