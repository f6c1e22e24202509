"""A piece of what a task has printed. It is apart from the orders, which `supple run` need not import."""

from typing import Annotated

from msgspec import Meta, Struct

Key = tuple[int, int]  # a job's number, and the serial of one launch of it


class Output(Struct, tag=True, gc=False):
    key: Key
    number: int  # from 1, for each launch
    stream: Annotated[int, Meta(ge=1, le=2)]
    data: bytes


class Chunks(Struct):
    """With none, the job has ended."""

    chunks: list[Output]
    last: tuple[tuple[Key, int], ...] = ()  # of the launches that ended before all their output was taken
