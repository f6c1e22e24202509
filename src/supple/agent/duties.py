"""What an agent tells its keepers, beside the controller's Stop, Taken and Leave."""

import msgspec

from supple.agent.cgroups import Confinement
from supple.protocol.orders import Key, Launch, Leave, Order, Stop, Taken, Task


class Start(Order):
    key: Key
    launch: Launch
    task: Task
    script: bytes
    environment: bytes
    variables: bytes  # of the task and its node
    cpus: list[int]  # empty if it is not bound
    confinement: Confinement | None
    patience: float  # it outlives its agent for this long


class Check(Order):
    """Run one of the site's hooks."""

    key: Key
    name: str
    line: str
    seconds: float
    variables: bytes


class Bind(Order):
    key: Key
    cpus: list[int]


class Tidy(Order):
    """Remove the last launch's checkpoint directory, if it is empty."""


DUTIES = msgspec.msgpack.Decoder(Start | Check | Bind | Tidy | Stop | Taken | Leave)
