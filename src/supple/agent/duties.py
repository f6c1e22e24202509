"""What an agent tells its keepers, beside the controller's Stop, Taken and Leave."""

import msgspec

from supple.agent.cgroups import Confinement
from supple.protocol.orders import Key, Launch, Leave, Order, Stop, Taken, Task
from supple.protocol.settings import Hooks


class Start(Order):
    key: Key
    launch: Launch
    task: Task
    script: bytes
    environment: bytes
    variables: bytes  # of the task and its node
    cpus: list[int]  # empty if it is not bound
    confinement: Confinement | None
    hooks: Hooks
    patience: float  # it outlives its agent for this long


class Check(Order):
    """Run the health check."""

    key: Key
    hooks: Hooks
    variables: bytes


class Bind(Order):
    key: Key
    cpus: list[int]


class Tidy(Order):
    """Remove the last launch's checkpoint directory, if it is empty."""


DUTIES = msgspec.msgpack.Decoder(Start | Check | Bind | Tidy | Stop | Taken | Leave)
