"""Cross-fitting: a case is scored with a predictor that was not fitted on its conversation."""

from collections.abc import Sequence, Set
from statistics import fmean

from core.prediction.fit import PredictorFit
from core.prompt.block import PromptBlock
from core.prompt.components.predictor import Predictor
from core.prompt.components.retrieval import Retrieval
from core.prompt.erased_data import ErasedData
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.block_fitter import BlockFitter

# More folds bring each fit closer to the served one. With many labels, fewer come as close.
_FOLD_COUNT, _LARGE_FOLD_COUNT = 10, 3
_MAX_SMALL_CASE_COUNT = 1000
# With fewer of its labels on this server, a refit of an imported predictor would understate it.
_MIN_LOCAL_FRACTION = 0.8


class CrossFitter:
    def __init__(
        self,
        fitter: BlockFitter,
        cases: Sequence[EvaluationCase],
        hidden_example_ids: Set[int] = frozenset(),
    ) -> None:
        """`hidden_example_ids` are the held-out examples, which no block of a search may use."""
        self._fitter, self._cases, self._hidden_example_ids = fitter, cases, hidden_example_ids
        self._fold_count = _FOLD_COUNT if len(cases) <= _MAX_SMALL_CASE_COUNT else _LARGE_FOLD_COUNT
        self._example_ids_by_conversation: dict[str, set[int]] = {}
        for case in cases:
            if case.example_id is not None:
                ids = self._example_ids_by_conversation.setdefault(case.conversation_key, set())
                ids.add(case.example_id)
        self._predictors: dict[tuple[Predictor, int], Predictor] = {}
        self._local_fractions: dict[PredictorFit, float] = {}
        self._retrievals: dict[Retrieval, Retrieval | None] = {}

    def get_related_ids(self, case: EvaluationCase) -> Set[int]:
        """Return the ids of the examples in the conversation of `case`."""
        return self._example_ids_by_conversation.get(case.conversation_key, frozenset())

    def can_cross_fit(self, block: PromptBlock, case: EvaluationCase) -> bool:
        """Return False for an example of an imported predictor whose others are mostly absent."""
        predictor = block.get_component(Predictor)
        if (
            not predictor
            or not (fit := predictor.fit)
            or not fit.has_foreign_input(case.request.input)
        ):
            return True
        if fit not in self._local_fractions:
            overlap = fmean(
                fit.has_foreign_input(other.request.input) for other in self._cases or [case]
            )
            local_count = overlap * (len(self._cases) + len(self._hidden_example_ids))
            self._local_fractions[fit] = local_count / fit.label_count
        return self._local_fractions[fit] >= _MIN_LOCAL_FRACTION

    async def fit_for_case(self, block: PromptBlock, case: EvaluationCase) -> PromptBlock:
        """Return `block` as it may be scored on `case`. Retrieval leaves the case out itself."""
        if self._hidden_example_ids and (retrieval := block.get_component(Retrieval)):
            if retrieval not in self._retrievals:
                self._retrievals[retrieval] = retrieval.erase(ErasedData(self._hidden_example_ids))
            visible = self._retrievals[retrieval]
            block = block.with_component(visible) if visible else block.without_component(Retrieval)
        if predictor := block.get_component(Predictor):
            block = block.with_component(await self.fit_predictor_for_case(predictor, case))
        return block

    async def fit_predictor_for_case(self, predictor: Predictor, case: EvaluationCase) -> Predictor:
        if (fit := predictor.fit) is None or (
            fit.example_ids.isdisjoint(self.get_related_ids(case))
            and fit.example_ids.isdisjoint(self._hidden_example_ids)
            and not fit.has_foreign_input(case.request.input)
        ):
            return predictor
        fold = self._get_fold(case)
        if (predictor, fold) not in self._predictors:
            others = [other for other in self._cases if self._get_fold(other) != fold]
            self._predictors[predictor, fold] = await self._fitter.restrict_predictor(
                predictor, others
            )
        return self._predictors[predictor, fold]

    def _get_fold(self, case: EvaluationCase) -> int:
        # The lowest bit of the key decides the held-out half.
        return (int(case.conversation_key, 16) >> 1) % self._fold_count
