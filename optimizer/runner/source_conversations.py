"""Finds the conversations that a block was built from, where no example id can exclude them."""

from collections.abc import Sequence

from core.prompt.block import PromptBlock
from core.prompt.components.predictor import Predictor
from core.prompt.erased_data import ErasedData
from core.protocol.steps import format_step
from core.text.normalization import normalize_text
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.snapshot import RunSnapshot


def find_source_conversations(
    block: PromptBlock,
    cases: Sequence[EvaluationCase],
    snapshot: RunSnapshot,
    task_cases: Sequence[EvaluationCase],
) -> set[str]:
    """Return the keys of the conversations on which an evaluation must not score `block`.

    Cross-fitting covers only `task_cases`. It misses imported and hand-written content, and
    examples that the block was made from but that runs now exclude.
    """
    predictor = block.get_component(Predictor)
    fit = predictor.fit if predictor else None
    used_ids = block.source_example_ids | (fit.example_ids if fit else frozenset())
    excluded_ids = used_ids - {case.example_id for case in task_cases}
    keys = {
        row.conversation_key or snapshot.new_conversation_keys[row.id]
        for row in snapshot.examples.rows
        if row.id in excluded_ids
    }
    quoted_inputs = {
        normalize_text(row.input) for row in block.stored_demonstrations if row.example_id is None
    }
    for case in cases:
        first_text = snapshot.conversations.prefixes.get_first_user_text(case.request)
        # Demonstrations never quote a later turn, such as "yes", on its own.
        is_quotable = case.is_self_contained or case.request.has_tool_results
        texts = {format_step(case.request), case.user_text} if is_quotable else set()
        inputs = set(map(normalize_text, {first_text, *texts}))
        if (
            not inputs.isdisjoint(quoted_inputs)
            or ErasedData(normalized_inputs=inputs).is_quoted_in(block.instruction)
            or (fit and any(map(fit.has_foreign_input, {first_text, case.request.input})))
        ):
            keys.add(case.conversation_key)
    return keys
