"""The first blocks that `auto` races, one or more of each kind."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median

from msgspec import structs

from core.demonstration import Demonstration
from core.prompt.block import EMPTY_BLOCK, PromptBlock
from core.prompt.components.fixed_examples import FixedExamples
from core.prompt.components.predictor import Predictor
from core.prompt.components.retrieval import Retrieval
from core.retrieval.corpus import RetrievalCorpus
from core.text.tokenization import count_words
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.task_spec import TaskSpec
from optimizer.methods.auto.example_source import (
    DEFAULT_OUTPUT_WEIGHT,
    DEFAULT_RETRIEVAL_COUNT,
    ExampleSource,
)
from optimizer.methods.auto.retrieval_quality import estimate_retrieval_gain
from optimizer.methods.base import SearchContext


async def build_initial_candidates(
    context: SearchContext, source: ExampleSource, sample_count: int = 3
) -> list[PromptBlock]:
    """Return distinct blocks, the most promising first, in case the budget ends early.

    `sample_count` random blocks are drawn from the real examples, and from the generated ones.
    """
    spec = context.spec
    blocks = [await refresh_active_block(context, source)]
    count = source.initial_example_count // (1 if spec.public_classes else 2)
    await source.ensure_examples(count, context.progress, context.budget)
    if source.has_enough_real_examples and source.corpus:
        options = await _build_retrieval_options(context, source, source.corpus)
        blocks += map(EMPTY_BLOCK.with_component, options)
    blocks.append(EMPTY_BLOCK.with_instruction(spec.rubric))
    length_instructions = build_length_instructions(spec, context.dataset.comparison_cases)
    blocks += map(EMPTY_BLOCK.with_instruction, length_instructions)
    pools = sorted(filter(None, (source.generated, source.real)), key=len, reverse=True)
    samples = [await source.sample_block(rows) for rows in pools * sample_count]
    if spec.has_context and length_instructions:
        samples[:0] = [block.with_instruction(length_instructions[0]) for block in samples[:1]]
    if not context.constraints.has_shared_prefix:
        samples[1:1] = [replace(block, layout="leading") for block in samples[:1]]
    blocks += samples
    return list(filter(None, dict.fromkeys(blocks)))


def build_length_instructions(spec: TaskSpec, cases: Sequence[EvaluationCase]) -> list[str]:
    """For free text, state the labels' length, which generated demonstrations cannot show."""
    word_counts = [count_words(case.label) for case in cases if case.has_label]
    if not word_counts or not all(category.is_free_text for category in spec.categories):
        return []
    word_count = math.ceil(median(word_counts))
    return [
        f"Keep your answer to about {word_count} words."
        if word_count > 1
        else "Answer in one word."
    ]


async def _build_retrieval_options(
    context: SearchContext, source: ExampleSource, corpus: RetrievalCorpus
) -> list[Retrieval]:
    # With open-ended outputs, a model copies less from each demonstration if there are more.
    retrieval = Retrieval(corpus, 2 * DEFAULT_RETRIEVAL_COUNT, DEFAULT_OUTPUT_WEIGHT)
    mean_bytes = retrieval.count * fmean(row.byte_count for row in corpus.demonstrations)
    if (
        context.spec.public_classes
        or mean_bytes > source.get_target_bytes(corpus.demonstrations)
        or not await context.constraints.fits(EMPTY_BLOCK.with_component(retrieval))
    ):
        retrieval = structs.replace(retrieval, count=DEFAULT_RETRIEVAL_COUNT)
    if not corpus.embedding_model:
        return [retrieval]
    # Word features alone are better if the embedding model does not know the language.
    lexical = structs.replace(retrieval, corpus=corpus.without_embeddings)
    gain = await estimate_retrieval_gain(
        lexical, retrieval, context.dataset.comparison_cases, context.spec, context.renderer
    )
    return [lexical, retrieval] if gain.mean > gain.standard_error else [retrieval]


async def refresh_active_block(context: SearchContext, source: ExampleSource) -> PromptBlock:
    """Return the active block fitted on the training half, without what it may no longer use."""
    block = context.active_block
    labels = {case.example_id: case.label for case in context.dataset.shareable_cases}

    def is_current(row: Demonstration) -> bool:
        if row.example_id is None:
            return row.source != "example" and not context.spec.contains_withheld_name(row)
        if row.source == "example" or context.spec.public_classes:
            return labels.get(row.example_id) == row.output
        return row.example_id in labels

    for component in context.active_block.components:
        if isinstance(component, FixedExamples):
            block = block.with_demonstrations(filter(is_current, component.demonstrations))
        elif isinstance(component, Retrieval):
            block = block.without_component(Retrieval)
            if corpus := await source.get_corpus_for_count(component.count):
                corpus = corpus if component.corpus.embedding_model else corpus.without_embeddings
                block = block.with_component(structs.replace(component, corpus=corpus))
        elif isinstance(component, Predictor):
            rows = tuple(filter(is_current, component.demonstrations))
            predictor = structs.replace(component, demonstrations=rows)
            block = block.with_component(
                await context.fitter.refit_predictor(predictor, context.dataset.training)
            )
        elif not component.source_example_ids <= labels.keys():
            block = block.without_component(type(component))
    return block
