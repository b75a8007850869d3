"""One mesh axis as hosts: runs of neighbouring devices that share a fast link."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Hosts:
    axis: str
    devices: int  # along the axis
    size: int = 1  # of them in one host

    @property
    def count(self) -> int:
        return self.devices // self.size

    @property
    def within(self) -> list[list[int]]:
        """The groups of a collective inside each host."""
        return np.arange(self.devices).reshape(-1, self.size).tolist()

    @property
    def across(self) -> list[list[int]]:
        """The groups of one device from each host."""
        return np.transpose(self.within).tolist()
