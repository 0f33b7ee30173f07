"""Racing by successive halving: finds the best block, and stops evaluating those that trail."""

from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from functools import partial
from statistics import NormalDist, fmean
from typing import Protocol, TypeVar

from core.prompt.block import PromptBlock
from optimizer.llm.budget import Budget
from optimizer.llm.task_pool import map_with_limit
from optimizer.stats.paired_test import compute_standard_error

Case = TypeVar("Case")

FIRST_RUNG_SIZE = 16
# A block survives while its expected improvement is this fraction of the leader's errors.
_MIN_IMPROVEMENT_FRACTION = 0.03
_MIN_ERRORS_FOR_HALVING = 3


class Objective(Protocol[Case]):
    async def evaluate(
        self, block: PromptBlock, cases: Sequence[Case], budget: Budget
    ) -> dict[Case, float]: ...

    def get_cached(self, block: PromptBlock, cases: Sequence[Case]) -> dict[Case, float]: ...

    def get_block_limit(self, case_count: int) -> int: ...

    def get_cost_penalty(self, block: PromptBlock) -> float: ...


def iter_rungs(cases: Sequence[Case], first_size: int) -> Iterator[Sequence[Case]]:
    """Yield prefixes of `cases` that double in size, ending with all of them."""
    size = first_size
    while size < len(cases):
        yield cases[:size]
        size *= 2
    yield cases


async def run_race(
    objective: Objective[Case],
    candidates: Sequence[PromptBlock],
    cases: Sequence[Case],
    budget: Budget,
) -> AsyncGenerator[PromptBlock]:
    """Yield the leader whenever it may have changed, since `budget` can end at any call."""
    survivors = list(dict.fromkeys(candidates))
    leader = survivors[0]
    yield leader
    for rung in iter_rungs(cases, FIRST_RUNG_SIZE):
        if len(survivors) == 1:
            break
        # A block with scores beyond this rung costs nothing here, and is not eliminated here.
        exempt = [
            block for block in survivors if len(objective.get_cached(block, cases)) > len(rung)
        ]
        scores: dict[PromptBlock, dict[Case, float]] = {}
        while blocks := survivors[len(scores) :][: objective.get_block_limit(len(rung))]:
            evaluate = partial(objective.evaluate, cases=rung, budget=budget)
            scores.update(
                zip(blocks, await map_with_limit(evaluate, blocks, len(blocks)), strict=True)
            )
            if len(rung) <= FIRST_RUNG_SIZE and leader not in exempt:
                yield next(iter(_rank_blocks(objective, scores)))
        ranked = _rank_blocks(objective, scores)
        top_ranked = _select_survivors(ranked)
        survivors = top_ranked + [block for block in exempt if block not in top_ranked]
        if leader not in exempt:
            yield (leader := top_ranked[0])
    yield survivors[0]


def _rank_blocks(
    objective: Objective[Case], scores: Mapping[PromptBlock, Mapping[Case, float]]
) -> dict[PromptBlock, list[float]]:
    """Return each block's scores on the cases that all have, with the best block first."""
    first_scores, *_ = scores.values()
    shared_cases = [case for case in first_scores if all(case in row for row in scores.values())]
    rows = {block: [row[case] for case in shared_cases] or [0] for block, row in scores.items()}

    def get_utility(block: PromptBlock) -> float:
        return fmean(rows[block]) - objective.get_cost_penalty(block)

    return {block: rows[block] for block in sorted(rows, key=get_utility, reverse=True)}


def _select_survivors(ranked: Mapping[PromptBlock, Sequence[float]]) -> list[PromptBlock]:
    leader, *others = ranked
    leader_scores = ranked[leader]
    error_count = len(leader_scores) - sum(leader_scores)
    threshold = _MIN_IMPROVEMENT_FRACTION * max(error_count, 1) / len(leader_scores)
    contenders = [
        block
        for block in others
        if _compute_expected_improvement(ranked[block], leader_scores) >= threshold
    ]
    # Until the leader has made a few errors, the order of the others is mostly noise.
    if error_count >= _MIN_ERRORS_FOR_HALVING:
        contenders = contenders[: max(len(others) // 2, 1)]
    return [leader, *contenders]


def _compute_expected_improvement(scores: Sequence[float], leader_scores: Sequence[float]) -> float:
    """Return the expectation of max(gain, 0) under a normal posterior of the gain."""
    gains = [score - leader for score, leader in zip(scores, leader_scores, strict=True)]
    mean, standard_error, normal = fmean(gains), compute_standard_error(gains), NormalDist()
    z_score = mean / standard_error
    return mean * normal.cdf(z_score) + standard_error * normal.pdf(z_score)
