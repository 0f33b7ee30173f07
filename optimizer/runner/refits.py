"""Fits a version's predictor and retrieval again, without a search or a call to the backend."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlmodel import Session

from core.errors import RunError
from core.prompt.block import PromptBlock
from core.prompt.components.predictor import Predictor
from core.settings import Settings
from optimizer.dataset.case_builder import CaseBuilder
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.label_validation import LabelValidator
from optimizer.dataset.row_sampling import load_example_sample
from optimizer.dataset.snapshot import index_conversations
from optimizer.dataset.task_type import infer_task_type
from optimizer.dataset.traffic_profile import infer_traffic_profile
from optimizer.evaluation.batch import GainEstimate
from optimizer.evaluation.block_fitter import BlockFitter
from optimizer.evaluation.cross_fitter import CrossFitter
from optimizer.evaluation.predictor_scores import PredictorScorer
from optimizer.evaluation.run_progress import RunProgress
from optimizer.lifecycle import refits
from optimizer.runner.fitting import create_block_fitter
from optimizer.runner.run_sources import RunSources, load_label_hashes
from optimizer.runner.scoring import load_offline_score_function
from store.database import Database
from store.tables import Task, Version

_MAX_COMPARISON_CASES = 1000
# A new fit is measurably worse if it trails by this many standard errors: one-sided, p = 0.1.
_WORSE_Z_SCORE = 1.28
_RETRY_SECONDS = 60

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _TaskLabels:
    cases: Sequence[EvaluationCase]
    fitter: BlockFitter
    scorer: PredictorScorer


@dataclass
class Refitter:
    database: Database
    settings: Settings
    _retry_times: dict[str, float] = field(default_factory=dict)
    """By task id, for the tasks whose last refit failed."""

    def refit_due_versions(self) -> None:
        with self.database.read() as session:
            due_ids = refits.find_due_versions(session)
        now = time.monotonic()
        self._retry_times = {id_: at for id_, at in self._retry_times.items() if at > now}
        for task_id, version_ids in due_ids.items():
            if task_id not in self._retry_times:
                try:
                    asyncio.run(self._refit_task(task_id, version_ids))
                except Exception as error:
                    self._handle_failure(task_id, version_ids, error)

    def _handle_failure(self, task_id: str, version_ids: Sequence[str], error: Exception) -> None:
        self._retry_times[task_id] = time.monotonic() + _RETRY_SECONDS
        logger.warning(
            "Cannot refit task %s (%s)",
            task_id,
            error.reason.redact() if isinstance(error, RunError) else type(error).__name__,
        )
        with self.database.write() as session:
            for version_id in version_ids:
                if version := session.get(Version, version_id):
                    refits.discard_stale_weights(session, version)

    async def _refit_task(self, task_id: str, version_ids: Sequence[str]) -> None:
        with self.database.snapshot() as session:
            if (task := session.get(Task, task_id)) is None:
                return
            sources = RunSources(load_label_hashes(session, task))
            labels = _load_labels(session, self.settings, task)
        for version_id in version_ids:
            with self.database.read() as session:
                version = session.get(Version, version_id)
            if version is None:
                continue
            if version.needs_refit:
                block = await _refit_after_erasure(version, labels)
            else:
                allows_tool_results = version.to_served_version().allows_tool_results
                cases = [
                    case
                    for case in labels.cases
                    if allows_tool_results or not case.request.has_tool_results
                ]
                block = await refit_unless_worse(version.block, cases, labels.fitter, labels.scorer)
            with self.database.write() as session:
                # Any change of its block gives a version another id.
                if current := session.get(Version, version_id):
                    erased = sources.find_erased_data(session, session.get_one(Task, task_id))
                    is_unchanged = block == version.block
                    refits.save_refit(
                        session,
                        current,
                        None if is_unchanged else block,
                        erased,
                        task.label_changes,
                    )


def _load_labels(session: Session, settings: Settings, task: Task) -> _TaskLabels:
    traffic = infer_traffic_profile(session, task)
    task_type = infer_task_type(session, task, traffic)
    sample = load_example_sample(session, task.id, traffic.borrowed_byte_count)
    builder = CaseBuilder(
        task, traffic, traffic.model or "", *index_conversations(traffic, sample.rows)
    )
    validator = LabelValidator(traffic, sample.rows, task_type.is_classification)
    cases = builder.split_examples(sample, validator).all_cases
    time_limit = settings.optimizer.time_limit_seconds
    fitter = create_block_fitter(
        settings, task, traffic, task_type.is_classification, time_limit, RunProgress()
    )
    score_function = load_offline_score_function(task_type, settings)
    return _TaskLabels(cases, fitter, PredictorScorer(CrossFitter(fitter, cases), score_function))


async def _refit_after_erasure(version: Version, labels: _TaskLabels) -> PromptBlock:
    """Fit the predictor on its remaining examples. New ones could change a pinned version."""
    block = version.block
    if version.is_revoked or (predictor := block.get_component(Predictor)) is None:
        return block.without_component(Predictor)
    fit = predictor.fit
    cases = [case for case in labels.cases if not fit or case.example_id in fit.example_ids]
    return block.with_component(await labels.fitter.refit_predictor(predictor, cases))


async def refit_unless_worse(
    block: PromptBlock,
    cases: Sequence[EvaluationCase],
    fitter: BlockFitter,
    scorer: PredictorScorer,
) -> PromptBlock:
    """Return `block` fitted on `cases`, or unchanged if that fit is measurably worse."""
    refitted = await fitter.refit_block(block, cases)
    cases = sorted(cases, key=lambda case: case.conversation_key)[:_MAX_COMPARISON_CASES]
    old, new = [await scorer.score_predictions(item, cases) for item in (block, refitted)]
    predictor = block.get_component(Predictor)
    old_ids = predictor.fit.example_ids if predictor and predictor.fit else block.source_example_ids
    # New labels may all be corrections of the old fit, on which any other fit gains.
    for group in (cases, [case for case in cases if case.example_id in old_ids]):
        gain = GainEstimate.from_gains([new[case].score - old[case].score for case in group])
        if gain.mean < -_WORSE_Z_SCORE * gain.standard_error:
            return block
    return refitted
