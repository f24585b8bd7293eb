"""Lets the ranks of a scheduler act on the same findings in the same step."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as distributed

_T = TypeVar("_T")


class Ranks:
    def __init__(self, cpu_group: Any) -> None:
        self._group = cpu_group
        self.size: int = distributed.get_world_size(cpu_group)
        self.rank: int = distributed.get_rank(cpu_group)

    def gather(self, found: Iterable[_T]) -> list[_T]:
        """What all ranks found, in one order. All must call it together; most times it is empty."""
        mine = list(found)
        if self.size == 1:
            return mine
        total = torch.tensor(len(mine), device="cpu")
        distributed.all_reduce(total, group=self._group)
        if not total:
            return []
        everyone: list[list[_T]] = [[] for _ in range(self.size)]
        distributed.all_gather_object(everyone, mine, group=self._group)
        return [each for theirs in everyone for each in theirs]
