"""Rendezvous hashing, which keeps a task on one backend while backends come and go."""

from collections.abc import Iterable
from functools import lru_cache

from core.text.normalization import compute_digest


def rank_by_affinity(task_id: str, names: Iterable[str]) -> tuple[str, ...]:
    """Return `names` in the task's order of preference. Relays and workers agree on it."""
    return _rank_names(task_id, tuple(names))


@lru_cache(10_000)
def _rank_names(task_id: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted(names, key=lambda name: compute_digest(f"{task_id} {name}".encode())))
