"""Devices and the links between them, in Exprimo's format and units."""

from __future__ import annotations

import os
from collections import Counter
from typing import Annotated, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, model_validator

from perfkit.formats.files import Document, Record, read_json
from perfkit.formats.limits import MAX_DEVICES

GB = 10**9


def _not_tiny(rate: float) -> float:
    if rate < 1e-12:
        raise ValueError("it is so small that times would be infinite")
    return rate


Rate = Annotated[float, Field(gt=0), AfterValidator(_not_tiny)]


class Channel(Record):
    """A bus or cable that carries one transfer at a time, however many links share it."""

    type: str = ""
    id: int | str | None = None
    bandwidth: Rate  # 2**30 bits a second
    latency_ms: float = Field(0.0, ge=0, le=1e12)


class Link(Record):
    """A one-way connection to another device, over a channel."""

    device: NonNegativeInt
    comm_channel: NonNegativeInt


class Device(Record):
    """One device's speed, memory and outgoing links."""

    model: str = ""
    type: str = "gpu"
    id: int | str | None = None
    name: str | None = None  # what torch calls it
    clock: Rate | None = None  # MHz; nothing takes less than one tick
    peak_gflops: Rate
    memory: NonNegativeFloat  # 10**9 bytes
    mem_bandwidth: Rate  # 2**30 bytes a second
    neighbours: list[Link] = Field(default_factory=list)  # one way each; nothing is routed

    @property
    def tick_ms(self) -> float:
        return 1 / self.clock / 1000 if self.clock else 0.0


class DeviceGraph(Document):
    """The hardware that the simulator models: devices, and the channels between them."""

    format: str = "perfkit.device-graph"
    version: int = 1
    devices: list[Device] = Field(min_length=1, max_length=MAX_DEVICES)
    comm_channels: list[Channel] = Field(default_factory=list)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a file. Exprimo's own files have no `format` or `version`."""
        data = read_json(path)
        header = {"format": cls.format_name(), "version": 1}
        return cls.from_data(header | data if isinstance(data, dict) else data, str(path))

    @model_validator(mode="after")
    def _check_links(self) -> Self:
        for index, device in enumerate(self.devices):
            channels: dict[int, int] = {}
            for link in device.neighbours:
                said = f"the link from device {index} to device {link.device}"
                if link.device >= len(self.devices):
                    raise ValueError(f"{said} leads nowhere: the devices are 0 to {len(self.devices) - 1}")
                if link.comm_channel >= len(self.comm_channels):
                    raise ValueError(
                        f"{said} uses comm_channel {link.comm_channel}, "
                        f"but there are only {len(self.comm_channels)}"
                    )
                if channels.setdefault(link.device, link.comm_channel) != link.comm_channel:
                    raise ValueError(f"{said} is given twice, with different channels")
        return self

    def names(self) -> list[str]:
        """Returns each device's name. The defaults are "cpu", and "cuda:0", "cuda:1" and so on."""
        seen: Counter[str] = Counter()
        names = []
        for device in self.devices:
            kind = "cpu" if device.type.strip().lower() == "cpu" else "cuda"
            names.append(
                device.name or ("cpu" if kind == "cpu" and not seen[kind] else f"{kind}:{seen[kind]}")
            )
            seen[kind] += 1
        return names

    def missing_links(self) -> list[tuple[int, int]]:
        linked = {
            (index, link.device) for index, device in enumerate(self.devices) for link in device.neighbours
        }
        count = len(self.devices)
        return [(a, b) for a in range(count) for b in range(count) if a != b and (a, b) not in linked]
