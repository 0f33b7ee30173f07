"""Adds a block to a case's request, without revealing the case's own label."""

from collections.abc import Sequence

from core.errors import RunError
from core.prompt.block import PromptBlock
from core.prompt.components.base import RenderOptions
from core.prompt.fragment import PromptFragment
from core.prompt.request_builder import BackendConnection, BuiltRequest, build_request
from core.prompt.served_version import ServedVersion
from core.protocol.steps import format_step
from core.text.normalization import normalize_text
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.cross_fitter import CrossFitter


class CaseRenderer:
    def __init__(self, backend: BackendConnection, cross_fitter: CrossFitter) -> None:
        self._backend, self._cross_fitter = backend, cross_fitter

    async def build_request(self, block: PromptBlock, case: EvaluationCase) -> BuiltRequest:
        """Build the request as the relay would, leaving out the examples of its conversation."""
        version = ServedVersion(await self._cross_fitter.fit_for_case(block, case))
        options = RenderOptions(excluded_example_ids=self._cross_fitter.get_related_ids(case))
        built = await build_request(version, case.request, self._backend, options)
        if built.component_error:
            raise RunError(f"{built.component_error} Restore it, or deactivate the version.")
        return built

    def can_score(self, block: PromptBlock, case: EvaluationCase) -> bool:
        return self._cross_fitter.can_cross_fit(block, case)

    def leaks_label(self, fragments: Sequence[PromptFragment], case: EvaluationCase) -> bool:
        """Return whether a fragment quotes the case, or depends on its conversation."""
        related_ids = self._cross_fitter.get_related_ids(case)
        # A hand-written demonstration may have the input without the application's template.
        inputs = set(map(normalize_text, {format_step(case.request), case.user_text}))
        is_quotable = case.is_self_contained or case.request.has_tool_results
        return any(
            not fragment.source_example_ids.isdisjoint(related_ids)
            or (is_quotable and not inputs.isdisjoint(fragment.normalized_inputs))
            for fragment in fragments
        )
