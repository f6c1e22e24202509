"""The cluster's keys, and the join file that lets a machine in."""

import os
import re
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from supple.core.errors import UsageError

DEFAULT_PORT = 7477
MAX_JOIN_BYTES = 4096

Z85 = Annotated[str, Meta(pattern=r"\A[0-9A-Za-z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}\Z")]


class KeyPair(Struct):
    public: Z85
    secret: Z85


class Keys(Struct):
    """The controller's. It is stored, so a field's name and meaning must not change."""

    controller: KeyPair
    agents: KeyPair
    older: list[Z85] = []  # the public keys of earlier join files that are still valid
    port: int = 0  # where it last listened


class JoinFile(Struct):
    """It is stored too."""

    host: Annotated[str, Meta(pattern=r"\A[\w.:%-]{1,253}\Z")]
    port: Annotated[int, Meta(ge=1, le=65535)]
    controller: Z85
    agents: KeyPair


def read_join_file(path: str) -> JoinFile:
    try:
        with open(path, "rb") as file:
            mode, text = os.fstat(file.fileno()).st_mode, file.read(MAX_JOIN_BYTES).decode("utf-8-sig")
        join = msgspec.json.decode(text, type=JoinFile)
    except OSError as error:
        raise UsageError(f"cannot read the join file {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a join file ({error}); `supple join-file` names the right one") from None
    if mode & 0o077:
        raise UsageError(f"the join file is a secret, and other users have access to it; run `chmod 600 {path}`")
    return join


def split_address(text: str, port: int = DEFAULT_PORT) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([\w.:%]+)\]|([\w.-]{1,253}))(?::([0-9]{1,5}))?", text.strip(), re.ASCII)
    if not match or int(match[3] or 0) > 65535 or (match[2] or "").isdecimal():
        raise UsageError(f"{text[:80]!r} is not an address; write HOST or HOST:PORT, as in 0.0.0.0:7477 or [::1]")
    return match[1] or match[2], int(match[3] or port)
