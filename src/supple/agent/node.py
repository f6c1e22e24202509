"""What an agent knows of its own node."""

import os
from contextlib import suppress

from msgspec import Struct

from supple.protocol.hardware import Hardware
from supple.protocol.home import this_host


class Node(Struct):
    name: str
    hardware: Hardware
    directory: str  # the agent's own, on a local disk
    home: str  # where its jobs find the cluster
    sharers: int = 1  # the nodes that `supple up` has made of this machine
    controller: str = ""  # its socket, if that is on this machine


def identity(directory: str) -> str:
    """Changes whenever keepers' notes may have been lost: with their directory, or in a reboot."""
    with suppress(FileExistsError):
        os.symlink(os.urandom(8).hex(), f"{directory}/identity")
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{this_host()} {boot.read().strip()}/{os.readlink(f'{directory}/identity')}"
