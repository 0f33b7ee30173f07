"""Compares two retrieval configurations without a call to the backend."""

from collections.abc import Sequence

from msgspec import structs

from core.prompt.block import EMPTY_BLOCK
from core.prompt.components.retrieval import Retrieval
from core.text.tokenization import split_words
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.task_spec import TaskSpec
from optimizer.evaluation.batch import GainEstimate
from optimizer.evaluation.case_renderer import CaseRenderer


async def estimate_retrieval_gain(
    candidate: Retrieval,
    baseline: Retrieval,
    cases: Sequence[EvaluationCase],
    spec: TaskSpec,
    renderer: CaseRenderer,
) -> GainEstimate:
    """Return the gain in similarity between the top demonstration's output and the label."""

    async def measure_similarity(retrieval: Retrieval, case: EvaluationCase) -> float:
        block = EMPTY_BLOCK.with_component(structs.replace(retrieval, count=1))
        fragments = (await renderer.build_request(block, case)).fragments
        if not fragments:
            return 0
        output = fragments[0].demonstrations[0].output
        if spec.public_classes:
            return spec.find_category(output) == spec.find_category(case.label)
        output_words, label_words = set(split_words(output)), set(split_words(case.label))
        return len(output_words & label_words) / (len(output_words | label_words) or 1)

    gains = [
        await measure_similarity(candidate, case) - await measure_similarity(baseline, case)
        for case in cases
        if case.references
    ]
    return GainEstimate.from_gains(gains)
