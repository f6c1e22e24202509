"""Keeps a cgroup from opening devices. Cgroup v2 has no files for that: it asks a BPF program."""

import ctypes
import errno
import os
import stat
import struct
from typing import NamedTuple

SYS_BPF = {"x86_64": 321, "aarch64": 280, "ppc64le": 361}  # all little-endian, as `_instruction` assumes
BPF_PROG_LOAD, BPF_PROG_ATTACH = 5, 8
BPF_PROG_TYPE_CGROUP_DEVICE, BPF_CGROUP_DEVICE = 15, 6
BPF_DEVCG_DEV = {"b": 1, "c": 2}
LOAD_WORD, AND, MOVE, SKIP_UNLESS_EQUAL, EXIT = 0x61, 0x57, 0xB7, 0x55, 0x95
RESULT, REQUEST, KIND, MAJOR, MINOR = range(5)  # registers

_libc = ctypes.CDLL(None, use_errno=True)


class Device(NamedTuple):
    kind: str  # "b" or "c"
    major: int
    minor: int


def identify(path: str) -> Device:
    status = os.stat(path)
    kind = {stat.S_IFBLK: "b", stat.S_IFCHR: "c"}.get(stat.S_IFMT(status.st_mode))
    if not kind:
        raise OSError(errno.ENODEV, "Not a device", path)
    return Device(kind, os.major(status.st_rdev), os.minor(status.st_rdev))


def deny(cgroup: str, devices: list[Device]) -> None:
    """Replace the cgroup's filter, in one step. Those that systemd or a container has set above it still apply."""
    directory = os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY)
    try:
        program = _load(_assemble(devices))
        try:
            _bpf(BPF_PROG_ATTACH, struct.pack("=IIII", directory, program, BPF_CGROUP_DEVICE, 0))
        finally:
            os.close(program)
    finally:
        os.close(directory)


def _assemble(devices: list[Device]) -> bytes:
    """The request is three words: access << 16 | kind, major and minor. A result of 0 refuses it."""
    code = [
        _instruction(LOAD_WORD, KIND, source=REQUEST, offset=0),
        _instruction(AND, KIND, value=0xFFFF),
        _instruction(LOAD_WORD, MAJOR, source=REQUEST, offset=4),
        _instruction(LOAD_WORD, MINOR, source=REQUEST, offset=8),
        _instruction(MOVE, RESULT, value=0),
    ]
    for device in devices:
        code += [
            _instruction(SKIP_UNLESS_EQUAL, KIND, offset=3, value=BPF_DEVCG_DEV[device.kind]),
            _instruction(SKIP_UNLESS_EQUAL, MAJOR, offset=2, value=device.major),
            _instruction(SKIP_UNLESS_EQUAL, MINOR, offset=1, value=device.minor),
            _instruction(EXIT),
        ]
    return b"".join([*code, _instruction(MOVE, RESULT, value=1), _instruction(EXIT)])


def _instruction(operation: int, register: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("=BBhi", operation, source << 4 | register, offset, value)


def _load(code: bytes) -> int:
    # Only a program that calls helpers needs to name a licence.
    text, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"")
    addresses = map(ctypes.addressof, (text, licence))
    return _bpf(BPF_PROG_LOAD, struct.pack("=IIQQ", BPF_PROG_TYPE_CGROUP_DEVICE, len(code) // 8, *addresses))


def _bpf(command: int, attributes: bytes) -> int:
    if not (number := SYS_BPF.get(machine := os.uname().machine)):
        raise OSError(errno.ENOSYS, f"No device filter for {machine}")
    result: int = _libc.syscall(
        ctypes.c_long(number), ctypes.c_long(command), attributes, ctypes.c_long(len(attributes))
    )
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "bpf")
    return result
