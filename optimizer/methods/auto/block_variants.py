"""Variants of a block: with more examples, other retrieval settings, or another format."""

from dataclasses import replace

from msgspec import structs

from core.prompt.block import PromptBlock
from core.prompt.components.retrieval import Retrieval
from core.prompt.fragment import Layout
from optimizer.dataset.search_dataset import SearchDataset
from optimizer.generation.prompt_rewriter import PromptRewriter
from optimizer.methods.auto.example_source import (
    DEFAULT_OUTPUT_WEIGHT,
    DEFAULT_RETRIEVAL_COUNT,
    ExampleSource,
)
from optimizer.methods.auto.initial_candidates import build_length_instructions
from optimizer.methods.base import SearchContext

_MAX_RETRIEVAL_COUNT = 16
_ERROR_EXAMPLE_COUNT = 4
_MAX_MANY_SHOT_EXAMPLES = 128
# It does not list the labels, since the application may have some that no example has yet.
_LABEL_ONLY_INSTRUCTION = "Reply with the label alone, spelled as in the examples."


def list_layouts(dataset: SearchDataset) -> tuple[Layout, Layout]:
    """Return the preferred layout, and the one to try if the model ignores that."""
    return ("inline", "dialogue") if dataset.has_tool_results else ("turns", "inline")


async def build_variants(
    context: SearchContext, source: ExampleSource, rewriter: PromptRewriter, block: PromptBlock
) -> list[PromptBlock]:
    if retrieval := block.get_component(Retrieval):
        options = [
            structs.replace(retrieval, count=min(retrieval.count * 2, _MAX_RETRIEVAL_COUNT)),
            structs.replace(
                retrieval, output_weight=0 if retrieval.output_weight else DEFAULT_OUTPUT_WEIGHT
            ),
        ]
        variants = list(map(block.with_component, options))
    else:
        variants = await _add_examples(context, source, block)
    variants += await _change_format(context, rewriter, block)
    return [variant for variant in dict.fromkeys(variants) if variant and variant != block]


async def _add_examples(
    context: SearchContext, source: ExampleSource, block: PromptBlock
) -> list[PromptBlock]:
    """Add examples at the end, which keeps the rest of the block in the prefix cache."""
    spec, current = context.spec, block.demonstrations
    scores = context.evaluator.get_cached(block, context.dataset.comparison_cases).scores
    missed = [
        category
        for case, score in scores.items()
        if score < 1 and case.has_label and (category := spec.find_category(case.label))
    ]
    categories = context.random.choices(missed or spec.categories, k=_ERROR_EXAMPLE_COUNT)
    for_errors = await source.get_unused_examples(categories, current, context.budget)
    variants = [block.with_demonstrations([*current, *for_errors])]
    if context.constraints.has_shared_prefix:
        # The backend computes a many-shot block once, so each request pays little for it.
        rows = spec.select_balanced(source.preferred, _MAX_MANY_SHOT_EXAMPLES)
        many_shot = await context.constraints.trim_to_fit(rows, context.random)
        if len(many_shot) >= 2 * len(current):
            variants.append(block.with_demonstrations(many_shot))
    if source.corpus:
        variants.append(block.with_component(Retrieval(source.corpus, DEFAULT_RETRIEVAL_COUNT, 0)))
    return variants


async def _change_format(
    context: SearchContext, rewriter: PromptRewriter, block: PromptBlock
) -> list[PromptBlock]:
    spec, cases = context.spec, context.dataset.comparison_cases
    if block.instruction:
        instructions = [""]
    elif spec.public_classes:
        instructions = [_LABEL_ONLY_INSTRUCTION]
    else:
        instructions = build_length_instructions(spec, cases)
        instructions += await rewriter.rewrite_instruction(spec.instruction, 1, context.budget)
    variants = list(map(block.with_instruction, instructions))
    preferred, alternative = list_layouts(context.dataset)
    # Before a history, `turns` and `inline` add the same text.
    if alternative == "dialogue" or any(not case.request.has_history for case in cases):
        layout = preferred if block.layout == alternative else alternative
        variants.insert(0, replace(block, layout=layout))
    if block.demonstrations and not context.constraints.has_shared_prefix:
        variants.insert(0, replace(block, layout="leading"))
    return variants
