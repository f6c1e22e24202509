"""What a node has to offer."""

import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import Any

from supple.core.errors import UsageError
from supple.protocol.hardware import Domain, Gpu, Hardware

log = logging.getLogger(__name__)

SYSFS = "/sys"
CPUINFO = "/proc/cpuinfo"
NVML = "libnvidia-ml.so.1"

FLAGS = ("avx", "avx2", "avx512f", "avx512_bf16", "avx512_vnni", "amx_tile", "fma", "sve", "sve2")
VENDORS = {  # ARM processors give a number for their implementer
    "GenuineIntel": "intel",
    "AuthenticAMD": "amd",
    "0x41": "arm",
    "0x46": "fujitsu",
    "0x4e": "nvidia",
    "0xc0": "ampere",
}
BRANDS = ("nvidia", "tesla", "geforce", "quadro")
VARIANTS = ("ti", "super", "ada")


def discover(cpus: int | None, gpus: int | None, position: int = 0, sharers: int = 1) -> Hardware:
    """For agent number `position`, from 0, of the `sharers` on this machine. None takes what is there."""
    allowed = sorted(os.sched_getaffinity(0))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    return Hardware(
        len(allowed) if cpus is None else cpus,
        memory,
        _share_of_gpus(gpus, position, sharers),
        _domains(allowed, memory) if sharers == 1 and cpus in (None, len(allowed)) else [],
        _features(),
    )


def _read(path: str) -> str:
    """Empty where the kernel, or a container, does not show it."""
    try:
        with open(f"{SYSFS}/{path}") as file:
            return file.read().strip()
    except OSError:
        return ""


def _numbers(path: str) -> list[int]:
    """From a list such as 0-3,8."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", _read(path))
    return [number for first, last in spans for number in range(int(first), int(last or first) + 1)]


def _domains(allowed: list[int], memory: int) -> list[Domain]:
    numas = _numbers("devices/system/node/online")
    numa_of = {cpu: numa for numa in numas for cpu in _numbers(f"devices/system/node/node{numa}/cpulist")}
    places: dict[tuple[int, int], dict[str, list[int]]] = {}  # the cores, by socket and NUMA domain
    for cpu in allowed:
        topology = f"devices/system/cpu/cpu{cpu}/topology"
        place = max(int(_read(f"{topology}/physical_package_id") or 0), 0), numa_of.get(cpu, 0)
        places.setdefault(place, {}).setdefault(_read(f"{topology}/thread_siblings_list") or str(cpu), []).append(cpu)
    domains = []
    for (socket, numa), cores in sorted(places.items()):
        total = re.search(r"MemTotal:\s*(\d+) kB", _read(f"devices/system/node/node{numa}/meminfo"))
        parts = sum(other == numa for _, other in places) if total else len(places)
        domains.append(Domain(socket, numa, list(cores.values()), (int(total[1]) >> 10 if total else memory) // parts))
    return domains


def _features() -> list[str]:
    fields = {}
    with suppress(OSError), open(CPUINFO, errors="replace") as file:
        for line in takewhile(str.strip, file):  # the first CPU stands for all
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    vendor = VENDORS.get(fields.get("vendor_id") or fields.get("CPU implementer", ""))
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    return [os.uname().machine, *([vendor] if vendor else []), *(flag for flag in FLAGS if flag in flags)]


def _share_of_gpus(count: int | None, position: int, sharers: int) -> list[Gpu]:
    if count == 0:
        return []
    found = _visible_gpus()
    if count is None:
        return found[position::sharers]
    needed = count * sharers
    if not found:
        found = [Gpu(str(number)) for number in range(needed)]
    elif len(found) < needed:
        raise UsageError(f"--gpus {count} needs {needed} GPUs in all, and only {len(found)} are visible here")
    return found[position * count : (position + 1) * count]


def _visible_gpus() -> list[Gpu]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [gpu for gpu in _nvml_gpus() if gpu.name]
    # CUDA numbers devices in an order of its own, so these names are passed on unchanged.
    names: list[str] = []
    for name in map(str.strip, visible.split(",")):
        if not (name.isdecimal() or name.startswith(("GPU-", "MIG-"))) or name in names:
            break  # as CUDA does at the first invalid entry
        names.append(name)
    known = _nvml_gpus() if names else []
    return [_described(name, known) for name in names]


def _described(name: str, known: list[Gpu]) -> Gpu:
    """With what is true of every GPU that the name could mean. A UUID may be cut short, and an index could mean any."""
    if name.isdecimal():
        meant = known if int(name) < len(known) else []
    else:
        meant = [gpu for gpu in known if gpu.name.startswith(name)]
    shared = [field for field in ("type", "numa", "device") if len({getattr(gpu, field) for gpu in meant}) == 1]
    return Gpu(name, **{field: getattr(meant[0], field) for field in shared})


def _nvml_gpus() -> list[Gpu]:
    """One that does not answer has no name."""
    import ctypes

    try:
        ctypes.CDLL(NVML)
    except OSError as error:  # spares every agent without GPUs a large import
        log.info("no GPUs: %s", error)
        return []
    import pynvml

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        log.info("no GPUs: %s", error)
        return []
    gpus = [_nvml_gpu(pynvml, index) for index in range(count)]
    pynvml.nvmlShutdown()
    return gpus


def _nvml_gpu(nvml: Any, index: int) -> Gpu:
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        gpu = Gpu(nvml.nvmlDeviceGetUUID(handle))
    except nvml.NVMLError as error:
        log.warning("leaving out GPU %d: %s", index, error)
        return Gpu("")
    details: dict[str, Callable[[], object]] = {
        "type": lambda: short_type(nvml.nvmlDeviceGetName(handle)),
        "numa": lambda: _numa_of(nvml.nvmlDeviceGetPciInfo(handle).busId),
        "device": lambda: f"/dev/nvidia{nvml.nvmlDeviceGetMinorNumber(handle)}",
    }
    for field, ask in details.items():
        try:
            setattr(gpu, field, ask())
        except (nvml.NVMLError, ValueError) as error:
            log.info("the %s of GPU %d is not known: %s", field, index, error)
    return gpu


def _numa_of(bus_id: str | bytes) -> int:
    """NVML writes 00000000:3B:00.0 where sysfs has 0000:3b:00.0."""
    segment, _, rest = os.fsdecode(bus_id).lower().partition(":")
    return int(_read(f"bus/pci/devices/{int(segment, 16):04x}:{rest}/numa_node") or -1)


def short_type(model: str) -> str:
    """As sites name them: a100 for NVIDIA A100-SXM4-80GB, and rtx4090 for NVIDIA GeForce RTX 4090."""
    words = [word for word in re.findall("[a-z0-9]+", model.lower()) if word not in BRANDS]
    for position, word in enumerate(words):
        if not word.isalpha():
            variants = takewhile(VARIANTS.__contains__, words[position + 1 :])
            return word if word[0].isalpha() else "".join([*words[: position + 1], *variants])
    return "".join(words)
