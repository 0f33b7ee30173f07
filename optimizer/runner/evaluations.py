"""Executes an evaluation: scores versions on models, and changes nothing that a search reads."""

from asyncio import to_thread
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean

from core.errors import OutOfBudgetError, RunError
from core.prompt.block import EMPTY_BLOCK
from core.prompt.served_version import ServedVersion
from core.protocol.chat_request import ChatRequest
from core.settings import Settings
from core.tokens import estimate_output_limit
from optimizer.dataset.cases import EvaluationCase, is_held_out
from optimizer.dataset.label_validation import LabelValidator
from optimizer.dataset.logged_cases import build_logged_cases
from optimizer.dataset.row_sampling import ExampleSample
from optimizer.dataset.snapshot import RunSnapshot
from optimizer.evaluation.batch import CaseResult, EvaluationBatch
from optimizer.evaluation.breakdown import build_breakdown
from optimizer.evaluation.case_renderer import CaseRenderer
from optimizer.evaluation.cost_model import CostModel
from optimizer.evaluation.cross_fitter import CrossFitter
from optimizer.evaluation.evaluator import Evaluator
from optimizer.evaluation.run_progress import RunProgress
from optimizer.llm.budget import Budget
from optimizer.llm.chat_model import THINKING_TOKENS
from optimizer.llm.roles import PRIVATE_DATA, ModelRoles
from optimizer.runner.fitting import create_block_fitter
from optimizer.runner.run_sources import RunSources
from optimizer.runner.scoring import create_scorer
from optimizer.runner.setup import needs_room_to_think, note_unused_examples
from optimizer.runner.source_conversations import find_source_conversations
from optimizer.scorers.base import Scorer
from optimizer.stats.paired_test import compute_score_interval
from store.evaluations import Difference, Evaluation, EvaluationResult
from store.tables import Example

_PROGRESS_CASE_COUNT = 500
# With the judge's calls, these take about two thirds of the default `budget_tokens`.
_MAX_LOGGED_BYTES = 3_000_000

Subject = tuple[str, int | None]
"""A model, and a version's number or None for no block."""


@dataclass(frozen=True)
class EvaluationRunner:
    settings: Settings
    snapshot: RunSnapshot
    models: ModelRoles
    budget: Budget
    progress: RunProgress
    sources: RunSources

    async def evaluate_versions(self, evaluation: Evaluation) -> Evaluation:
        snapshot, task_type = self.snapshot, self.snapshot.task_type
        if not task_type.is_scorer_trusted:
            raise RunError(task_type.scorer_reason)
        self.progress.step = "Reading the examples"
        task_cases = await self._build_cases(snapshot.examples, 0)
        fitter = create_block_fitter(
            self.settings,
            snapshot.task,
            snapshot.traffic,
            task_type.is_classification,
            snapshot.run.time_limit_seconds,
            self.progress,
        )
        cross_fitter = CrossFitter(fitter, task_cases)
        scorer = create_scorer(self.settings, snapshot, self.models, [PRIVATE_DATA])
        sample = self._convert_file_rows() if snapshot.file_rows else snapshot.examples
        extra_tokens = _count_missing_output_tokens(sample) if snapshot.file_rows else 0
        cases = await self._build_cases(sample, extra_tokens, notes_exclusions=True)
        logged_cases = await to_thread(self._select_logged_cases, cases)
        if not (cases := [*cases, *logged_cases]):
            noun = "label or logged request" if snapshot.task.rubric else "label"
            raise RunError(f"There is no {noun} to evaluate on. Upload some, or give a file.")
        batches: dict[Subject, EvaluationBatch] = {}
        for name in evaluation.models or [self.models.target.name]:
            model = self.models.get_backend_model(name)
            probe = replace(cases[0], request=cases[0].request.with_fields(model=name))
            replayed = cases
            if await needs_room_to_think(model, snapshot, probe, self.budget):
                replayed = await self._build_cases(sample, extra_tokens + THINKING_TOKENS)
                replayed += logged_cases
            evaluator = Evaluator(
                model.client,
                CaseRenderer(model.client, cross_fitter),
                scorer,
                CostModel(has_shared_prefix=False),
                self.sources.erased_completions,
                use_response_cache=False,
            )
            pairs = {
                replace(case, request=case.request.with_fields(model=name)): original
                for case, original in zip(replayed, cases, strict=True)
            }
            for number in evaluation.versions_by_model.get(name, evaluation.versions):
                batches[name, number] = await self._score_subject(
                    evaluator, (name, number), pairs, task_cases
                )
        results = [
            _summarize_subject(subject, batches, len(cases), scorer, task_type.is_classification)
            for subject in batches
        ]
        return evaluation.model_copy(update={"scorer": scorer.name, "results": results})

    async def _build_cases(
        self, sample: ExampleSample, extra_tokens: int, *, notes_exclusions: bool = False
    ) -> list[EvaluationCase]:
        snapshot = self.snapshot
        builder = snapshot.create_case_builder(self.models.target.name)
        is_classification = snapshot.task_type.is_classification
        validator = await to_thread(
            LabelValidator, snapshot.traffic, sample.rows, is_classification
        )
        split = await to_thread(builder.split_examples, sample, validator, extra_tokens)
        if notes_exclusions:
            note_unused_examples(sample, split, self.progress)
        return split.all_cases

    def _select_logged_cases(self, labelled: Sequence[EvaluationCase]) -> list[EvaluationCase]:
        """Return the newest unlabelled requests, if a rubric scores them and no file was given."""
        if not self.snapshot.task.rubric or self.snapshot.file_rows:
            return []
        labelled_digests = {case.request.messages_digest for case in labelled}
        builder = self.snapshot.create_case_builder(self.models.target.name)
        cases = [
            case
            for case in reversed(build_logged_cases(self.snapshot, builder))
            if case.request.messages_digest not in labelled_digests
        ]
        offsets = accumulate((len(case.request.encode()) for case in cases), initial=0)
        return [
            case for case, offset in zip(cases, offsets, strict=False) if offset < _MAX_LOGGED_BYTES
        ]

    def _convert_file_rows(self) -> ExampleSample:
        """Give each row the key of its conversation, so that it is left out like an example."""
        snapshot = self.snapshot
        return ExampleSample(
            [
                Example(
                    id=-number,
                    task_id=snapshot.task.id,
                    messages_digest="",
                    input_fingerprint="",
                    request=row.request,
                    output=row.output,
                    references=list(row.references),
                    conversation_key=snapshot.conversations.get_key(ChatRequest.parse(row.request)),
                )
                for number, row in enumerate(snapshot.file_rows, start=1)
            ]
        )

    async def _score_subject(
        self,
        evaluator: Evaluator,
        subject: Subject,
        originals: dict[EvaluationCase, EvaluationCase],
        task_cases: Sequence[EvaluationCase],
    ) -> EvaluationBatch:
        """Return the results by original case, so that those of different models can be paired."""
        model, number = subject
        stored = self.snapshot.requested_versions.get(number or 0, ServedVersion(EMPTY_BLOCK))
        version = replace(stored, model=None, template=None)
        source_keys = await to_thread(
            find_source_conversations, version.block, list(originals), self.snapshot, task_cases
        )
        cases = [case for case in originals if case.conversation_key not in source_keys]
        title = f"{'no block' if number is None else f'version {number}'} on {model}"
        for start in range(0, len(cases), _PROGRESS_CASE_COUNT):
            self.progress.step = f"Scoring {title}: {start:,} of {len(cases):,}"
            try:
                await evaluator.evaluate(
                    version, cases[start : start + _PROGRESS_CASE_COUNT], self.budget
                )
            except OutOfBudgetError:
                raise RunError(
                    f"The budget or the time limit ended while scoring {title}. Raise the "
                    "evaluation's budget_tokens or time_limit_seconds."
                ) from None
        batch = evaluator.get_cached(version, cases)
        batch.raise_if_all_rejected()
        if not batch.scores:
            raise RunError(
                f"No example could be scored with {title}: it quotes all of them, or was fitted on "
                "them. Give a file of other examples."
            )
        if stored.template and not any(
            stored.template.matches_request(case.request) for case in cases
        ):
            self.progress.add_note(
                f"Version {number} is for another request template, so the relay would not add it "
                "to these requests."
            )
        return EvaluationBatch(
            {originals[case]: result for case, result in self._fail_rejected(batch, title).items()}
        )

    def _fail_rejected(
        self, batch: EvaluationBatch, title: str
    ) -> dict[EvaluationCase, CaseResult]:
        """Give rejected requests a score of 0, since the application would get an error."""
        results = dict(batch.results)
        errors = {case: row.request_error for case, row in results.items() if row.request_error}
        if errors:
            self.progress.add_note(
                f"With {title}, {len(errors):,} requests were rejected, and scored 0. ",
                next(iter(errors.values())),
            )
        return results | {case: replace(results[case], score=0) for case in errors}


def _count_missing_output_tokens(sample: ExampleSample) -> int:
    """Return the tokens by which the longest label exceeds the longest of the training half.

    Without traffic, `max_tokens` comes from that half, which in a small file may even be empty.
    """
    limits = [
        (estimate_output_limit(row.output), is_held_out(str(row.conversation_key)))
        for row in sample.rows
    ]
    training_limit = max((limit for limit, is_hidden in limits if not is_hidden), default=0)
    return max(limit for limit, _ in limits) - training_limit


def _summarize_subject(
    subject: Subject,
    batches: dict[Subject, EvaluationBatch],
    case_count: int,
    scorer: Scorer,
    has_classes: bool,
) -> EvaluationResult:
    (model, number), batch = subject, batches[subject]
    scores_by_conversation: defaultdict[str, list[float]] = defaultdict(list)
    for case, score in batch.scores.items():
        scores_by_conversation[case.conversation_key].append(score)
    scores = list(map(fmean, scores_by_conversation.values()))
    reference = _select_reference(subject, list(batches))
    comparison = reference and batch.compare_by_conversation(batches[reference])
    return EvaluationResult(
        version=number,
        model=model,
        score=fmean(scores),
        score_interval=compute_score_interval(scores),
        count=len(batch.scores),
        skipped=case_count - len(batch.scores),
        without_block=sum(result.block_error is not None for result in batch.results.values()),
        fully_correct=fmean(score == 1 for score in batch.scores.values()),
        difference=Difference(
            model=reference[0],
            version=reference[1],
            gain=comparison.mean_gain,
            gain_interval=comparison.confidence_interval,
        )
        if reference and comparison
        else None,
        calls=batch.call_stats,
        breakdown=build_breakdown(
            batch, batches[reference] if reference else None, scorer, has_classes
        ),
    )


def _select_reference(subject: Subject, subjects: Sequence[Subject]) -> Subject | None:
    """Return the model's own baseline or, for that baseline, the one of the first model."""

    def get_baseline(model: str) -> Subject:
        model_subjects = [other for other in subjects if other[0] == model]
        return (model, None) if (model, None) in model_subjects else model_subjects[0]

    baselines = get_baseline(subject[0]), get_baseline(subjects[0][0])
    return next((baseline for baseline in baselines if baseline != subject), None)
