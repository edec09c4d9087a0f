"""Devices by name. A driver is imported only when one of its devices is opened."""

import importlib
import logging
from collections.abc import Sequence

from tensorhold._common.errors import FailedPreconditionError
from tensorhold._common.tensor.devices import canonical_name
from tensorhold_server.devices.base import Device

log = logging.getLogger(__name__)

_EXTRAS = {"cuda": "cuda12 or cuda13", "opencl": "opencl"}


def open_device(name: str) -> Device:
    """Each driver module has an `open_device(ordinal)`, which raises FailedPreconditionError with a cause."""
    kind, _, ordinal = canonical_name(name).partition(":")
    try:
        device: Device = importlib.import_module(f"{__name__}.{kind}").open_device(int(ordinal or 0))
    except ModuleNotFoundError as error:
        remedy = f". Install tensorhold with the {_EXTRAS[kind]} extra" if kind in _EXTRAS else ""
        raise FailedPreconditionError(f"cannot open {name}: {error}{remedy}") from error
    except FailedPreconditionError as error:
        raise FailedPreconditionError(f"cannot open {name}: {error}") from error
    return device


def open_devices(names: Sequence[str]) -> list[Device]:
    """The devices named, then `cpu`. The first is the default for new tensors."""
    devices: dict[str, Device] = {}
    for name in (*names, "cpu"):
        if name.strip().lower() == "auto":
            devices.update((device.name, device) for device in _usable_gpus() if device.name not in devices)
        elif canonical_name(name) not in devices:
            devices[canonical_name(name)] = open_device(name)
    return list(devices.values())


def _usable_gpus() -> list[Device]:
    try:
        from tensorhold._common.system.cuda import device_count

        count = device_count()
    except FailedPreconditionError as error:
        log.info("device auto: using the CPU, since %s", error)
        return []
    gpus = []
    for ordinal in range(count):
        try:
            gpus.append(open_device(f"cuda:{ordinal}"))
            log.info("device auto: using cuda:%d, %s", ordinal, gpus[-1].description)
        except FailedPreconditionError as error:
            log.warning("device auto: %s", error)
    return gpus
