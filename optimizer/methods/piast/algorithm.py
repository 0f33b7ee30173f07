"""PIAST, by Batorski and Swoboda. The numbers in comments are the lines of their Algorithm 1."""

import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from core.demonstration import Demonstration
from core.prompt.block import PromptBlock
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.task_spec import OutputCategory
from optimizer.generation.example_generator import ExampleGenerator
from optimizer.llm.budget import Cost
from optimizer.methods.base import SearchContext
from optimizer.methods.piast.params import RACE_REDUCTION_FACTOR, PiastParams
from optimizer.methods.piast.shapley import (
    Game,
    compute_leave_one_out_values,
    estimate_shapley_values,
    remove_player,
)
from optimizer.stats.sampling import copy_shuffled, sample_up_to

if TYPE_CHECKING:
    from optimizer.methods.piast.utility import Utility

Coalition = tuple[Demonstration, ...]
GainEstimator = Callable[[list[Coalition], int], Awaitable[list[float]]]
"""Estimates each coalition's gain over the present examples, from the given number of cases."""

_COST_SAMPLE_COUNT = 16
_MAX_EXTRA_COALITIONS = 2
_MAX_OVERPREDICTED_EXAMPLES = 2
# The last demonstrations have the most effect, and those before them stay in the prefix cache.
_INSERTION_WINDOW = 5


async def run_piast(context: SearchContext, params: PiastParams) -> AsyncGenerator[PromptBlock]:
    generator, _ = context.create_writers()
    context.progress.step = f"Writing {params.examples} examples"
    proposals = await generator.propose_examples(params.examples, context.budget)
    examples = await context.constraints.trim_to_fit(proposals, context.random)  # 1
    if len(examples) < params.examples:
        context.progress.add_note(
            f"Starting from {len(examples)} examples: no more were usable, or fitted."
        )
    yield (initial_block := PromptBlock.from_demonstrations(examples))
    async for block in improve_with_piast(context, params, initial_block, generator):
        # Only the last candidates are raced, and the finalist must beat the initial block.
        yield initial_block
        yield block


async def improve_with_piast(
    context: SearchContext,
    params: PiastParams,
    block: PromptBlock,
    generator: ExampleGenerator | None = None,
) -> AsyncGenerator[PromptBlock]:
    """Yield copies of `block` with better fixed demonstrations, the best last.

    `generator` is the one that wrote the demonstrations, if any did.
    """
    if not params.iterations or not (examples := block.demonstrations):
        return
    # It imports NumPy and SciPy, which the relay's process must not load at start-up.
    from optimizer.methods.piast.utility import select_utility

    utility = await select_utility(context, block)
    if not utility.cases:
        return
    scaled, iteration_cost = await _scale_to_budget(context, params, block, utility)
    search = _Search(context, scaled, block, utility, generator or context.create_writers()[0])
    meter, random = context.budget.meter, context.random
    replay_buffer: list[EvaluationCase] = []  # 2
    for iteration in range(params.iterations):  # 3
        if not iteration_cost.is_within(context.budget.remaining):
            context.progress.add_note(
                f"The budget and time limit allowed {iteration} of {params.iterations} "
                "PIAST iterations."
            )
            return
        context.progress.step = f"PIAST, iteration {iteration + 1} of {params.iterations}"
        initial_cost = meter.used
        subsample = sample_up_to(random, utility.cases, scaled.subsample)  # 4
        cases = list(dict.fromkeys(subsample + replay_buffer))  # 5
        next_examples = await search.run_iteration(examples, cases)  # 6-18
        replay_buffer += sample_up_to(random, subsample, scaled.replay)  # 19
        iteration_cost = meter.used - initial_cost
        if next_examples != examples:
            yield block.with_demonstrations(examples := next_examples)  # 21


@dataclass(frozen=True)
class _Search:
    context: SearchContext
    params: PiastParams
    initial_block: PromptBlock
    utility: "Utility"
    generator: ExampleGenerator

    async def run_iteration(
        self, examples: Coalition, cases: Sequence[EvaluationCase]
    ) -> Coalition:
        """Return `examples` after the least useful of them is replaced, dropped or kept."""
        build_block = self.initial_block.with_demonstrations
        incumbent, probe_count = build_block(examples), self.utility.get_probe_count(len(cases))

        async def estimate_gains(coalitions: list[Coalition], case_count: int) -> list[float]:
            return await self.context.models.target.client.map_blocks(
                lambda block: self.utility.estimate_gain(block, incumbent, cases, case_count),
                list(map(build_block, coalitions)),
                case_count,
            )

        biases = await self.utility.estimate_bias(incumbent, cases)  # 6
        game = Game[Demonstration](partial(estimate_gains, case_count=probe_count))
        rest = remove_player(examples, await self._find_worst(game, examples, biases))  # 7, 8
        replacements = await self._generate_replacements(examples, rest, biases)  # 10
        options = [
            option
            for option in (*replacements, rest, *self._find_better_coalitions(game))
            if option and await self.context.constraints.find_violation(build_block(option)) is None
        ]
        return await select_option(estimate_gains, options, probe_count, len(cases)) or examples

    async def _find_worst(
        self, game: Game[Demonstration], examples: Coalition, biases: Mapping[OutputCategory, float]
    ) -> Demonstration:
        """Return the example of the lowest value, unless removing an overpredicted one gains more.

        With few permutations, a Shapley value depends more on the example's sampled positions than
        on the example.
        """
        random, params = self.context.random, self.params
        if params.oracle == "shapley":
            permutations = (copy_shuffled(random, examples) for _ in range(params.permutations))
            values = await estimate_shapley_values(game, permutations)
        else:
            values = await compute_leave_one_out_values(game, examples)
        ranked = sorted(examples, key=values.__getitem__)
        category = max(biases, key=biases.__getitem__)
        overpredicted = [
            row for row in ranked if biases[category] > 0 and category.contains(row.output)
        ]
        suspects = [ranked[0], *overpredicted[:_MAX_OVERPREDICTED_EXAMPLES]]
        drop_values = await game.get_values([remove_player(examples, row) for row in suspects])  # 9
        return suspects[drop_values.index(max(drop_values))]

    async def _generate_replacements(
        self, examples: Coalition, rest: Coalition, biases: Mapping[OutputCategory, float]
    ) -> list[Coalition]:
        """Return copies of `rest` with a new example, of the categories that are underpredicted."""
        context, count = self.context, self.params.candidates
        if deficits := {category: -bias for category, bias in biases.items() if bias < 0}:
            categories = context.random.choices(list(deficits), list(deficits.values()), k=count)
        else:
            categories = context.spec.select_rarest_categories([row.output for row in rest], count)
        rows = await self.generator.generate_replacements(categories, context.budget, examples)
        # Otherwise a block could only shrink.
        can_grow = len(examples) < len(self.initial_block.demonstrations)
        replacements = []
        for index, row in enumerate(rows):
            kept = examples if can_grow and index % 2 else rest
            position = max(len(kept) - context.random.randrange(_INSERTION_WINDOW), 0)
            replacements.append((*kept[:position], row, *kept[position:]))
        return replacements

    def _find_better_coalitions(self, game: Game[Demonstration]) -> list[Coalition]:
        """Return the best coalitions of the game. A new order changes more than one example."""
        min_size = len(self.initial_block.demonstrations) / 2
        better = [key for key, gain in game.values.items() if gain > 0 and len(key) >= min_size]
        return sorted(better, key=lambda key: (-game.values[key], -len(key)))[
            :_MAX_EXTRA_COALITIONS
        ]


async def select_option(
    estimate_gains: GainEstimator, options: Sequence[Coalition], probe_count: int, case_count: int
) -> Coalition | None:
    """Return the best of `options`, or None if the present examples are better (lines 11 to 18).

    The options race on growing prefixes of the cases, so most of the cases that decide on the
    winner had no part in its selection. Ties go to the earlier option, and then to the winner.
    """
    survivors, rung_size = list(dict.fromkeys(options)), probe_count
    while survivors:
        gains = dict(zip(survivors, await estimate_gains(survivors, rung_size), strict=True))
        best = max(gains, key=gains.__getitem__)
        if gains[best] < 0 and (rung_size > probe_count or rung_size == case_count):
            return None
        if rung_size == case_count:
            return best
        ranked = sorted(gains, key=gains.__getitem__, reverse=True)
        kept = ranked[: math.ceil(len(ranked) / RACE_REDUCTION_FACTOR)]
        survivors = [option for option in survivors if option in kept]
        rung_size = min(rung_size * RACE_REDUCTION_FACTOR, case_count)
    return None


async def _scale_to_budget(
    context: SearchContext, requested: PiastParams, block: PromptBlock, utility: "Utility"
) -> tuple[PiastParams, Cost]:
    """Return the largest params that the budget allows, and the cost of their first iteration."""
    cost_sample = context.dataset.comparison_cases[:_COST_SAMPLE_COUNT]
    await context.evaluator.evaluate_mean(block, cost_sample, context.budget)

    def estimate_cost(params: PiastParams) -> Cost:
        block_count, call_count = params.estimate_work(
            len(block.demonstrations), len(utility.cases), utility.get_probe_count
        )
        return context.cost_model.estimate_cost(block_count, call_count, block)

    params = requested.scale_down(
        lambda other: estimate_cost(other).is_within(context.budget.remaining)
    )
    if changes := params.describe_changes(requested):
        context.progress.add_note(f"Scaled down to fit the budget and time limit: {changes}.")
    return params, estimate_cost(params.model_copy(update={"iterations": 1}))
