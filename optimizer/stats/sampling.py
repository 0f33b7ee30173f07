"""Random sampling."""

from collections.abc import Sequence
from random import Random
from typing import TypeVar

Item = TypeVar("Item")


def sample_up_to(random: Random, items: Sequence[Item], count: int) -> list[Item]:
    return random.sample(items, min(count, len(items)))


def copy_shuffled(random: Random, items: Sequence[Item]) -> list[Item]:
    return random.sample(items, len(items))
