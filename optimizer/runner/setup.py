"""Builds a run's dataset, search context and gates from its snapshot."""

from asyncio import to_thread
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

from core.errors import OutOfBudgetError
from core.prompt.block import EMPTY_BLOCK
from core.prompt.served_version import ServedVersion
from core.protocol.chat_response import ChatResponse
from core.settings import Settings
from optimizer.dataset.case_builder import MIN_HELD_OUT_EPISODES, CaseBuilder
from optimizer.dataset.cases import DatasetSplit, EvaluationCase, filter_labelled, is_held_out
from optimizer.dataset.label_validation import LabelValidator
from optimizer.dataset.logged_cases import add_logged_cases
from optimizer.dataset.pattern_inference import COMMON_FRACTION
from optimizer.dataset.privacy_notices import list_privacy_notices
from optimizer.dataset.row_sampling import ExampleSample
from optimizer.dataset.search_dataset import SearchDataset
from optimizer.dataset.snapshot import RunSnapshot
from optimizer.dataset.task_spec import TaskSpec
from optimizer.evaluation.block_constraints import BlockConstraints
from optimizer.evaluation.block_size import BlockSizer, has_shared_prefix
from optimizer.evaluation.case_renderer import CaseRenderer
from optimizer.evaluation.cost_model import CostModel
from optimizer.evaluation.cross_fitter import CrossFitter
from optimizer.evaluation.entity_leakage import EntityLeakageDetector
from optimizer.evaluation.erased_completions import ErasedCompletions
from optimizer.evaluation.evaluator import Evaluator
from optimizer.evaluation.objective import SearchObjective
from optimizer.evaluation.predictor_scores import PredictorScorer
from optimizer.evaluation.run_progress import RunProgress
from optimizer.gate.drift_check import DRIFT_TEST, MAX_DRIFT_LABELS
from optimizer.gate.promotion_gate import PromotionGate
from optimizer.gate.sample_planner import SamplePlanner
from optimizer.gate.unlabelled_traffic import UnlabelledTraffic, find_unlabelled_traffic
from optimizer.llm.budget import Budget
from optimizer.llm.chat_model import THINKING_TOKENS, ChatModel
from optimizer.llm.roles import ModelRoles
from optimizer.methods.base import SearchContext
from optimizer.runner.fitting import create_block_fitter
from optimizer.runner.scoring import create_scorer, load_offline_score_function
from optimizer.stats.paired_test import MAX_HELD_OUT_CASES, SignificanceTest
from store.run_state import RunKind


@dataclass(frozen=True)
class RunSetup:
    split: DatasetSplit
    validator: LabelValidator
    context: SearchContext
    promotion_gate: PromotionGate
    """Tests on the held-out half."""
    drift_gate: PromotionGate
    """Tests on the labels that are newer than the active version."""
    model_drift_gate: PromotionGate
    """Tests on the older labels, on which only a changed model makes the active version lose."""


async def set_up_run(
    settings: Settings,
    snapshot: RunSnapshot,
    models: ModelRoles,
    budget: Budget,
    progress: RunProgress,
    erased_completions: ErasedCompletions,
) -> RunSetup:
    traffic, is_classification = snapshot.traffic, snapshot.task_type.is_classification
    backend, random = models.target.client, Random(snapshot.run.seed)
    test = SignificanceTest.from_rejection_count(snapshot.rejected_finalist_count)

    progress.step = "Reading the examples"
    # Whatever processes every request runs on a thread, since the event loop renews the lease.
    builder = snapshot.create_case_builder(models.target.name)
    validator = await to_thread(LabelValidator, traffic, snapshot.examples.rows, is_classification)
    split = await to_thread(_split_cases, snapshot, builder, validator)
    if split.has_tool_results and not _can_validate_tool_results(snapshot, split):
        builder = replace(builder, allows_tool_results=False)
        split = await to_thread(_split_cases, snapshot, builder, validator)
    builder = replace(builder, allows_tool_results=split.has_tool_results)
    has_enough_labels = split.training and test.can_detect(1, len(split.held_out))
    if has_enough_labels and await needs_room_to_think(
        models.target, snapshot, split.training[-1], budget
    ):
        split = await to_thread(_split_cases, snapshot, builder, validator, THINKING_TOKENS)
    note_unused_examples(snapshot.examples, split, progress)
    labelled_cases = filter_labelled(split.all_cases)
    if logged_count := len(split.all_cases) - len(labelled_cases):
        progress.add_note(f"With the rubric, {logged_count} logged requests count as labels.")
    random.shuffle(training := split.training)
    random.shuffle(split.held_out)
    negative_cases = await to_thread(_build_negative_cases, snapshot, builder, split.all_cases)

    is_cacheable = has_shared_prefix(training, traffic.filter_matching(traffic.sampled_requests))
    scorer = create_scorer(settings, snapshot, models, [*split.all_cases, *negative_cases])
    spec = await to_thread(
        TaskSpec.from_training_cases, snapshot.task, traffic, training, is_classification
    )
    for notice in list_privacy_notices(settings, spec, snapshot.run.method, scorer.name):
        progress.add_note(notice)
    fitter = create_block_fitter(
        settings,
        snapshot.task,
        traffic,
        is_classification,
        snapshot.run.time_limit_seconds,
        progress,
    )
    training_ids = {case.example_id for case in training}
    hidden_ids = {row.id for row in snapshot.examples.rows} - training_ids
    search_fitter = CrossFitter(fitter, filter_labelled(training), hidden_ids)
    gate_fitter = CrossFitter(fitter, labelled_cases)
    renderer, gate_renderer = (
        CaseRenderer(backend, search_fitter),
        CaseRenderer(backend, gate_fitter),
    )
    score_function = load_offline_score_function(snapshot.task_type, settings)
    cost_model = CostModel(is_cacheable)
    sizer = BlockSizer(backend, renderer, training, snapshot.task.max_block_tokens, is_cacheable)
    evaluator = Evaluator(
        backend, renderer, scorer, cost_model, erased_completions, use_response_cache=True
    )
    active = filter_matching_versions([snapshot.active_version], training)
    rolled_back = filter_matching_versions(snapshot.rolled_back_versions, training)
    context = SearchContext(
        dataset=SearchDataset.from_cases(training, negative_cases, spec.output_format, random),
        spec=spec,
        active_block=active[0].block if active else EMPTY_BLOCK,
        constraints=BlockConstraints(sizer, [version.block for version in rolled_back]),
        renderer=renderer,
        evaluator=evaluator,
        objective=SearchObjective(
            evaluator, sizer, EntityLeakageDetector(training, is_classification), {}
        ),
        cost_model=cost_model,
        fitter=fitter,
        predictor_scorer=PredictorScorer(search_fitter, score_function),
        models=models,
        real_input_fingerprints=snapshot.input_fingerprints,
        budget=budget,
        random=random,
        progress=progress,
    )

    sampled_cases = [case for case in training + split.held_out if not case.was_requested]
    sampled_cases, unlabelled = await to_thread(
        _check_sample, snapshot, builder, split, sampled_cases
    )
    held_out_cases = set(split.held_out)
    promotion_gate = PromotionGate(
        test=test,
        baseline=snapshot.active_version or ServedVersion(EMPTY_BLOCK),
        cases=[case for case in sampled_cases if case in held_out_cases][:MAX_HELD_OUT_CASES],
        unlabelled=unlabelled,
        evaluator=Evaluator(
            backend, gate_renderer, scorer, cost_model, erased_completions, use_response_cache=False
        ),
        scorer=scorer,
        predictor_scorer=PredictorScorer(gate_fitter, score_function),
        sizer=sizer,
        cost_model=cost_model,
        planner=SamplePlanner(backend, gate_renderer, cost_model),
        progress=progress,
    )
    drift_gate = await to_thread(_build_drift_gate, snapshot, builder, split, promotion_gate)
    # An output that was approved before the promotion is an earlier block's, so it favors that one.
    older_cases = [
        case
        for case in sampled_cases
        if case.labelled_at <= snapshot.task.activated_at and not case.from_positive_feedback
    ]
    model_drift_gate = _convert_to_drift_gate(promotion_gate, older_cases)
    return RunSetup(split, validator, context, promotion_gate, drift_gate, model_drift_gate)


def _build_drift_gate(
    snapshot: RunSnapshot, builder: CaseBuilder, split: DatasetSplit, promotion_gate: PromotionGate
) -> PromotionGate:
    since = snapshot.drift_window_start
    cases = [
        case for case in split.all_cases if case.labelled_at > since and not case.was_requested
    ]
    cases, unlabelled = _check_sample(snapshot, builder, split, cases, since)
    return _convert_to_drift_gate(replace(promotion_gate, unlabelled=unlabelled), cases)


def _convert_to_drift_gate(gate: PromotionGate, cases: Sequence[EvaluationCase]) -> PromotionGate:
    newest_first = sorted(cases, key=lambda case: -case.labelled_at)
    return replace(gate, test=DRIFT_TEST, cases=newest_first[:MAX_DRIFT_LABELS])


def _split_cases(
    snapshot: RunSnapshot, builder: CaseBuilder, validator: LabelValidator, thinking_tokens: int = 0
) -> DatasetSplit:
    split = builder.split_examples(snapshot.examples, validator, thinking_tokens)
    return add_logged_cases(split, snapshot, builder) if snapshot.task.rubric else split


def _check_sample(
    snapshot: RunSnapshot,
    builder: CaseBuilder,
    split: DatasetSplit,
    cases: list[EvaluationCase],
    since: float = 0,
) -> tuple[list[EvaluationCase], UnlabelledTraffic]:
    """Return those of `cases` that a test may use, and the requests to replay for selection bias.

    If the labels may be biased, a rubric scores the recent traffic itself, which needs no check.
    """
    unlabelled = find_unlabelled_traffic(snapshot, builder, filter_labelled(cases), since)
    if snapshot.task.rubric and unlabelled.cases:
        logged = [case for case in cases if case.request.messages_digest in split.logged_digests]
        return logged, UnlabelledTraffic()
    return cases, unlabelled


def _can_validate_tool_results(snapshot: RunSnapshot, split: DatasetSplit) -> bool:
    """A version that serves such steps must be compared on them, however few there are."""
    keys = {case.conversation_key for case in split.held_out if case.request.has_tool_results}
    active = snapshot.active_version
    return len(keys) >= MIN_HELD_OUT_EPISODES or bool(active and active.allows_tool_results)


def filter_matching_versions(
    versions: Sequence[ServedVersion | None], cases: Sequence[EvaluationCase]
) -> list[ServedVersion]:
    """Return those of `versions` for which nearly all of `cases` are eligible."""
    return [
        version
        for version in versions
        if version
        and sum(
            not replace(version, allows_tool_results=True).get_skip_reason(case.request)
            for case in cases
        )
        >= COMMON_FRACTION * len(cases)
    ]


def note_unused_examples(sample: ExampleSample, split: DatasetSplit, progress: RunProgress) -> None:
    if unread_count := sample.unread_count:
        progress.add_note(
            f"The requests are long, so the run used a random sample, without {unread_count} of "
            "the examples."
        )
    for reason, example_ids in split.excluded_ids_by_reason.items():
        progress.add_note(f"{len(example_ids)} examples are unused. For each: {reason}")


async def needs_room_to_think(
    model: ChatModel, snapshot: RunSnapshot, case: EvaluationCase, budget: Budget
) -> bool:
    """Without traffic, the output limit comes from the labels, and leaves no room for thinking."""
    if snapshot.traffic.reference_request:
        return False
    request, use_cache = case.request, snapshot.run.kind is not RunKind.EVALUATION
    with suppress(OutOfBudgetError):
        response = await model.client.complete_chat(
            request, request.encode(), budget, use_cache=use_cache
        )
        if isinstance(response, ChatResponse) and response.is_truncated:
            return response.is_still_thinking or await model.detect_thinking(budget)
    return False


def _build_negative_cases(
    snapshot: RunSnapshot, builder: CaseBuilder, labelled: Sequence[EvaluationCase]
) -> list[EvaluationCase]:
    """Return the outputs with a low score, if the task's feedback is mostly scores."""
    if snapshot.task.rubric:
        # The judge scores those requests like any other.
        return []
    positive_count = sum(case.from_positive_feedback for case in labelled)
    correction_count = sum(case.is_correction for case in labelled)
    if (
        positive_count <= len(labelled) / 2
        or len(snapshot.negative_completions) <= correction_count
    ):
        return []
    labelled_digests = {case.request.messages_digest for case in labelled}
    return [
        case
        for case in builder.build_completion_cases(snapshot.negative_completions, is_negative=True)
        # The search must not see the held-out half, which may get labels later.
        if case.request.messages_digest not in labelled_digests
        and not is_held_out(case.conversation_key)
    ]
