"""GEPA, on the gepa library, which selects the instruction to revise and accepts revisions."""

from collections.abc import AsyncGenerator

from core.errors import OutOfBudgetError
from core.prompt.block import PromptBlock
from optimizer.generation.writer import Writer
from optimizer.methods.auto.example_source import ExampleSource
from optimizer.methods.auto.initial_candidates import refresh_active_block
from optimizer.methods.base import NoCandidateError, SearchContext
from optimizer.methods.gepa.instruction_search import InstructionSearch, select_reflection_cases
from optimizer.methods.gepa.params import GepaParams
from optimizer.methods.gepa.thread_bridge import ThreadBridge

NOTHING_TO_READ = (
    "GEPA has nothing to read: its writer reads only shareable labelled examples, and the "
    "training half has too few. Upload some with shareable=true, or set share_examples."
)
_WRITER_FALLBACK = (
    "The writer is on another endpoint, which gets no text inferred from traffic, so the task's "
    "own model revised the instruction. Setting `may_see_private` under [writer] allows such text."
)


async def check_reflection_cases(context: SearchContext) -> None:
    if not select_reflection_cases(context.dataset):
        raise NoCandidateError(NOTHING_TO_READ)


async def run_gepa(context: SearchContext, params: GepaParams) -> AsyncGenerator[PromptBlock]:
    generator, rewriter = context.create_writers()
    source = ExampleSource(
        context.spec, context.constraints, generator, context.fitter.corpus_builder, context.random
    )
    if context.active_block.dynamic_components:
        await source.load_real_examples(context.dataset)
    initial_block = await refresh_active_block(context, source)
    search = InstructionSearch(context, params, initial_block, rewriter.writer)
    is_complete = await _run_search(context, search)
    for block in search.accepted_blocks:
        yield block
    if not is_complete:
        raise OutOfBudgetError
    if not search.accepted_blocks:
        raise NoCandidateError(
            f"None of the writer's {search.revision_count} revisions improved the examples that it "
            "had read. Name a stronger model under [writer]."
            if search.revision_count
            else "GEPA found no failure to read among the shareable training examples."
        )


async def improve_with_gepa(
    context: SearchContext, params: GepaParams, block: PromptBlock, writer: Writer
) -> list[PromptBlock]:
    """Return copies of `block` with a revised instruction, the best last, within the budget."""
    search = InstructionSearch(context, params, block, writer)
    await _run_search(context, search)
    return search.accepted_blocks


async def _run_search(context: SearchContext, search: InstructionSearch) -> bool:
    """Return False if the budget ended `search`."""
    bridge, seed = ThreadBridge(), context.random.getrandbits(31)

    def run_library() -> None:
        # The relay's process must not load the library, nor may its import block the event loop.
        from optimizer.methods.gepa.adapter import run_optimization

        run_optimization(search, bridge, seed)

    context.progress.step = "GEPA, scoring the initial instruction"
    try:
        await bridge.run_thread(run_library, "gepa")
    except OutOfBudgetError:
        return False
    finally:
        if search.reviser.has_used_target_model:
            context.progress.add_note(_WRITER_FALLBACK)
    return True
