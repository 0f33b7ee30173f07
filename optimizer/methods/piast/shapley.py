"""Monte Carlo Shapley values (PIAST's Algorithm 2), and the leave-one-out ablation."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Generic, TypeVar

Player = TypeVar("Player")


class Game(Generic[Player]):
    """A cooperative game that memoizes the value of each coalition.

    Coalitions are ordered, because the order of demonstrations affects a model's output.
    """

    def __init__(
        self, evaluate: Callable[[list[tuple[Player, ...]]], Awaitable[list[float]]]
    ) -> None:
        """`evaluate` returns the value of each of several coalitions."""
        self._evaluate = evaluate
        self.values: dict[tuple[Player, ...], float] = {}

    async def get_values(self, coalitions: Sequence[tuple[Player, ...]]) -> list[float]:
        pending = [key for key in dict.fromkeys(coalitions) if key not in self.values]
        self.values.update(zip(pending, await self._evaluate(pending), strict=True))
        return [self.values[coalition] for coalition in coalitions]


async def estimate_shapley_values(
    game: Game[Player], permutations: Iterable[Sequence[Player]]
) -> dict[Player, float]:
    """Return each player's mean marginal contribution. It is exact given all permutations."""
    contributions: dict[Player, list[float]] = {}
    # Each coalition extends the previous one, so its prompt hits the backend's prefix cache.
    chains = [[tuple(order[:size]) for size in range(len(order) + 1)] for order in permutations]
    await game.get_values([coalition for chain in chains for coalition in chain])
    for chain in chains:
        for smaller, larger in pairwise(chain):
            gain = game.values[larger] - game.values[smaller]
            contributions.setdefault(larger[-1], []).append(gain)
    return {player: fmean(values) for player, values in contributions.items()}


async def compute_leave_one_out_values(
    game: Game[Player], players: tuple[Player, ...]
) -> dict[Player, float]:
    """Return how much the value of the full coalition drops when each player is removed."""
    reduced = [remove_player(players, player) for player in players]
    full_value, *values = await game.get_values([players, *reduced])
    return {player: full_value - value for player, value in zip(players, values, strict=True)}


def remove_player(players: tuple[Player, ...], removed_player: Player) -> tuple[Player, ...]:
    return tuple(player for player in players if player != removed_player)
