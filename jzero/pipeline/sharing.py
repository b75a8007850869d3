"""Lets arrays that no stage needs together share a buffer.

Every device runs the same program and so allocates the same buffers. Without sharing, each stage
would pay for all stages' arrays.
"""

from collections.abc import Hashable, Mapping, Set
from typing import TypeVar

Name = TypeVar("Name")


def share_buffers(arrays: Mapping[Name, tuple[Hashable, Set[int]]]) -> dict[Name, Name]:
    """Takes each array's type and its users. Gives the array whose buffer each one takes."""
    buffers: dict[Hashable, dict[Name, set[int]]] = {}
    homes = {}
    for name, (kind, users) in arrays.items():
        alike = buffers.setdefault(kind, {})
        homes[name] = next((home for home, taken in alike.items() if not taken & users), name)
        alike.setdefault(homes[name], set()).update(users)
    return homes
