"""The state of a GEPA search: its cases, its instructions, and their source examples."""

import math
from collections.abc import Sequence
from statistics import fmean

from core.prompt.block import PromptBlock
from core.prompt.components.instruction import Instruction
from core.prompt.components.predictor import Predictor
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.search_dataset import SearchDataset
from optimizer.generation.instruction_reviser import Failure, InstructionReviser
from optimizer.generation.writer import Writer
from optimizer.methods.base import SearchContext
from optimizer.methods.gepa.params import GepaParams

_MAX_REFLECTION_CASES = 100
# The search ends after this many passes over the reflection cases without a failure to read.
_MAX_IDLE_EPOCHS = 2


def select_reflection_cases(dataset: SearchDataset) -> list[EvaluationCase]:
    """Return the shareable cases that the writer may read, from at most half of the conversations.

    Those with a comment come first, and then those that are scored last in a race.
    """
    cases = sorted(dataset.shareable_cases, key=lambda case: bool(case.comment))[::-1]
    conversation_count = len({case.conversation_key for case in dataset.comparison_cases})
    keys = set(list(dict.fromkeys(c.conversation_key for c in cases))[: conversation_count // 2])
    return [case for case in cases if case.conversation_key in keys][:_MAX_REFLECTION_CASES]


class InstructionSearch:
    """Scores and revises the instruction of `initial_block`, whose other components stay."""

    def __init__(
        self, context: SearchContext, params: GepaParams, initial_block: PromptBlock, writer: Writer
    ) -> None:
        self._context, self._max_revisions = context, params.iterations
        self.initial_block = initial_block
        self.reflection_cases = select_reflection_cases(context.dataset)
        reflection_keys = {case.conversation_key for case in self.reflection_cases}
        self.validation_cases = [
            case
            for case in context.dataset.comparison_cases
            if case.conversation_key not in reflection_keys
        ][: params.validation]
        self.minibatch_size = min(params.minibatch, len(self.reflection_cases))
        self.revision_count = self._idle_iteration_count = 0
        self.reviser = InstructionReviser(
            context.models, writer, context.spec, context.dataset.shareable_cases, context.random
        )
        instruction = initial_block.get_component(Instruction)
        self._example_ids = {
            initial_block.instruction: instruction.example_ids if instruction else frozenset[int]()
        }
        """By instruction, the examples that its writer and the writers of its ancestors read."""
        self._validation_scores: dict[PromptBlock, float] = {}

    @property
    def accepted_blocks(self) -> list[PromptBlock]:
        """The blocks with a revision that improved its minibatch, the best in validation last."""
        scores = self._validation_scores
        return sorted((b for b in scores if b != self.initial_block), key=scores.__getitem__)

    def start_iteration(self) -> bool:
        """Count an iteration, and return whether it is worth executing."""
        self._idle_iteration_count += 1
        epoch_length = math.ceil(len(self.reflection_cases) / self.minibatch_size)
        return (
            self.revision_count < self._max_revisions
            and self._idle_iteration_count <= _MAX_IDLE_EPOCHS * epoch_length
            and max(self._validation_scores.values(), default=0) < 1
        )

    async def score_instruction(self, text: str, cases: Sequence[EvaluationCase]) -> list[float]:
        """Return a score for each of `cases`: the validation cases, or a minibatch."""
        context, is_validation = self._context, cases == self.validation_cases
        block = self._build_candidate(text) if is_validation else self._build_probe(text)
        await context.evaluator.evaluate(block, list(dict.fromkeys(cases)), context.budget)
        scores_by_case = context.objective.get_cached(block, cases)
        scores = [scores_by_case.get(case, 0) for case in cases]
        if is_validation:
            self._validation_scores[block] = fmean(scores)
        return scores

    async def propose_instruction(self, text: str, cases: Sequence[EvaluationCase]) -> str | None:
        """Return a new revision of `text` from its failures on `cases`, or else None."""
        context = self._context
        results = context.evaluator.get_cached(self._build_probe(text), cases).results
        failures = [
            Failure(
                case,
                result.scorer_input.output,
                await context.evaluator.explain_score(result.scorer_input, context.budget),
                result.demonstrations,
            )
            for case, result in results.items()
            if result.scorer_input and result.score is not None and result.score < 1
        ]
        if not failures:
            return None
        self.revision_count, self._idle_iteration_count = self.revision_count + 1, 0
        context.progress.step = f"GEPA, revision {self.revision_count} of {self._max_revisions}"
        revision = await self.reviser.revise_instruction(
            text,
            failures,
            context.constraints.max_block_tokens,
            context.budget,
            has_hints=self.initial_block.get_component(Predictor) is not None,
        )
        if revision is None or revision.text in self._example_ids:
            return None
        self._example_ids[revision.text] = self._example_ids[text] | revision.example_ids
        if await context.constraints.find_violation(self._build_candidate(revision.text)):
            return None
        return revision.text

    def _build_candidate(self, text: str) -> PromptBlock:
        return self.initial_block.with_instruction(text, self._example_ids[text])

    def _build_probe(self, text: str) -> PromptBlock:
        """Return a block without the instruction's sources, which must never be a candidate.

        The evaluator skips a candidate's sources, but a revision is accepted on exactly those.
        """
        return self.initial_block.with_instruction(text)
