"""What a node has to offer."""

import logging
import os

from supple.core.errors import UsageError
from supple.protocol.settings import Settings

log = logging.getLogger(__name__)


def cpus(settings: Settings) -> int:
    return settings.cpus or len(os.sched_getaffinity(0))


def memory() -> int:
    """In MiB."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


def gpus(settings: Settings, name: str) -> list[str]:
    """This node's share of the machine's GPUs, by the names that CUDA_VISIBLE_DEVICES takes."""
    if settings.gpus == 0:
        return []
    names = settings.node_names
    position, found = names.index(name), _visible_gpus()
    if settings.gpus is None:
        return found[position :: len(names)]
    needed = settings.gpus * len(names)
    if not found:
        found = [str(number) for number in range(needed)]
    elif len(found) < needed:
        raise UsageError(f"--gpus {settings.gpus} needs {needed} GPUs in all, and only {len(found)} are visible here")
    return found[position * settings.gpus : (position + 1) * settings.gpus]


def _visible_gpus() -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return _nvml_gpus()
    # CUDA numbers devices in an order of its own, so these names are passed on unchanged.
    names: list[str] = []
    for name in map(str.strip, visible.split(",")):
        if not (name.isdecimal() or name.startswith(("GPU-", "MIG-"))) or name in names:
            break  # as CUDA does at the first invalid entry
        names.append(name)
    return names


def _nvml_gpus() -> list[str]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        log.info("no GPUs: %s", error)
        return []
    uuids = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            uuids.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
        except pynvml.NVMLError as error:
            log.warning("leaving out GPU %d: %s", index, error)
    pynvml.nvmlShutdown()
    return uuids
