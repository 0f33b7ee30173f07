"""The default method. It tries a predictor first, and improves examples only where they can win."""

from collections.abc import AsyncGenerator

from pydantic import Field

from core.errors import OutOfBudgetError
from core.prompt.block import PromptBlock
from optimizer.evaluation.racing import run_race
from optimizer.methods.auto.block_improvement import BlockImprover
from optimizer.methods.auto.example_source import ExampleSource
from optimizer.methods.auto.gain_estimates import GainEstimator
from optimizer.methods.auto.initial_candidates import build_initial_candidates
from optimizer.methods.auto.predictor_search import PredictorSearch
from optimizer.methods.auto.predictor_selection import select_predictor
from optimizer.methods.base import MethodParams, SearchContext


class AutoParams(MethodParams):
    rounds: int = Field(30, ge=0, le=1000)
    """The maximum number of calibration steps, and of iterations of GEPA, PIAST or adv-ICL. With 0,
    the search only compares its first blocks."""
    patience: int = Field(4, ge=1, le=1000)
    """The number of calibration steps without improvement after which calibration stops."""


async def run_auto(context: SearchContext, params: AutoParams) -> AsyncGenerator[PromptBlock]:
    generator, rewriter = context.create_writers()
    source = ExampleSource(
        context.spec, context.constraints, generator, context.fitter.corpus_builder, context.random
    )
    await source.load_real_examples(context.dataset)
    improver = BlockImprover(context, source, rewriter, params.rounds, params.patience)
    gain_estimator = GainEstimator(context, source)
    hinted_blocks: list[PromptBlock] = []
    if selection := await select_predictor(context):
        search = PredictorSearch(context, source, improver, selection)
        try:
            is_followed = await search.find_followed_block()
        except OutOfBudgetError:
            # The pipeline has a reserve in which to score them.
            for block in search.presentations:
                yield block
            raise
        if is_followed:
            await gain_estimator.recommend_labels_for(selection)
            async for block in search.improve_with_model():
                yield block
            return
        # A model that follows only some hints may still do best with them.
        hinted_blocks = search.select_best_presentation()
    async for block in _search_examples(context, source, improver, gain_estimator, hinted_blocks):
        yield block


async def _search_examples(
    context: SearchContext,
    source: ExampleSource,
    improver: BlockImprover,
    gain_estimator: GainEstimator,
    hinted_blocks: list[PromptBlock],
) -> AsyncGenerator[PromptBlock]:
    cases = context.dataset.comparison_cases
    initial_blocks = await build_initial_candidates(context, source)
    if not (candidates := await context.constraints.filter_valid(initial_blocks)):
        # The pipeline discards these, and reports which constraint they violate.
        for block in initial_blocks:
            yield block
        return
    context.progress.step = f"Racing {len(candidates)} blocks"
    async for incumbent in run_race(context.objective, candidates, cases, context.budget):
        yield incumbent
    yield (leader := await improver.select_highest_scoring(incumbent, hinted_blocks))
    # Only a block of examples can be improved, so it continues even if it trails.
    is_leading = leader == incumbent
    await gain_estimator.run_probes(incumbent)
    for improve in (
        improver.calibrate_block,
        improver.try_variants,
        improver.revise_instruction,
        improver.run_paper_method,
    ):
        async for block in improve(incumbent):
            incumbent = block
            yield incumbent if is_leading else leader
        gain_estimator.publish_recommendations(incumbent)
    yield await improver.select_highest_scoring(incumbent, hinted_blocks)
