"""Decides a proposal from the labels that it requested, without a search or a replay."""

from collections.abc import Iterator
from itertools import cycle, islice

from core.protocol.chat_request import ChatRequest
from core.protocol.chat_response import strip_thinking
from core.redactable_text import RedactableText
from optimizer.dataset.snapshot import RunSnapshot
from optimizer.gate.regression_checks import PairedResult, find_regression
from optimizer.gate.result import AcceptProposal, Reject, Retain, RunResult
from optimizer.llm.budget import Budget
from optimizer.scorers.base import Scorer, ScorerInput
from optimizer.stats.paired_test import SignificanceTest, compute_confidence_interval
from optimizer.stats.selection_bias import ChangeRate, TrafficGainEstimate
from store.evidence import GateEvidence, PendingEstimate

# A rollback is proposed rarely, and only after a much stricter test on the labels.
_ROLLBACK_TEST = SignificanceTest.from_rejection_count(0)


def load_gain_estimate(pending: PendingEstimate) -> TrafficGainEstimate:
    unlabelled = ChangeRate(pending.unlabelled.replayed, pending.unlabelled.changed)
    return TrafficGainEstimate(
        pending.labelled_fraction, pending.labelled_gain, pending.standard_error, unlabelled
    )


async def resolve_label_requests(
    snapshot: RunSnapshot, scorer: Scorer, budget: Budget
) -> RunResult:
    run, evidence = snapshot.run, snapshot.run.evidence
    assert isinstance(evidence, GateEvidence)
    assert evidence.pending_estimate is not None
    if snapshot.task.assume_unbiased_labels:
        reason, pending = (
            RedactableText("The labels were declared fair."),
            evidence.pending_estimate,
        )
        result = RunResult(AcceptProposal(), reason, run.baseline_score, run.score, evidence)
        return result.with_evidence_fields(
            gain=pending.labelled_gain,
            gain_interval=compute_confidence_interval(
                pending.labelled_gain, pending.standard_error
            ),
        )
    results = await _score_label_requests(snapshot, scorer, budget.without_time_limit())
    # A team that labels only errors lets the other requests expire, so those count as losses.
    gains = [row.gain for row in results] + [-1] * (evidence.requested_label_count - len(results))
    estimate = load_gain_estimate(evidence.pending_estimate)
    gain, standard_error = estimate.estimate_gain(gains)
    interval = compute_confidence_interval(gain, standard_error)
    reason = RedactableText(
        f"On the {len(results)} requested labels, the change fixed "
        f"{sum(row.gain > 0 for row in results)} answers and broke "
        f"{sum(row.gain < 0 for row in results)}: {gain * 100:+.0f} points on all traffic"
    )
    traffic_evidence = evidence.model_copy(update={"gain": gain, "gain_interval": interval})
    result = RunResult(Reject(), reason, run.baseline_score, run.score, traffic_evidence)
    is_rollback = run.rollback_of_version is not None
    test = _ROLLBACK_TEST if is_rollback else SignificanceTest(evidence.alpha)
    if not estimate.is_significant(test, gains):
        return result.with_decision(Retain() if is_rollback else Reject(), ", which shows no gain.")
    changed = [*results, *_resample_labelled_changes(snapshot, evidence, evidence.pending_estimate)]
    if not is_rollback and (
        regression := find_regression(changed, scorer, has_only_changed_outputs=True)
    ):
        return result.with_decision(Reject(), ", but ", regression, ".")
    return result.with_decision(AcceptProposal(), ".")


async def _score_label_requests(
    snapshot: RunSnapshot, scorer: Scorer, budget: Budget
) -> list[PairedResult]:
    results = []
    for request, completion, raw_label in snapshot.label_requests:
        if raw_label is None or completion.request is None:
            continue
        input_text = ChatRequest.parse(completion.request).input
        user_text = snapshot.traffic.user_template.extract_input(input_text)
        label = strip_thinking(raw_label)
        baseline_score, score = [
            await scorer.score_output(ScorerInput(user_text, output, (label,)), budget)
            for output in (request.before, request.after)
        ]
        if baseline_score is not None and score is not None:
            results.append(
                PairedResult(label, request.before, request.after, score - baseline_score)
            )
    return results


def _resample_labelled_changes(
    snapshot: RunSnapshot, evidence: GateEvidence, pending: PendingEstimate
) -> Iterator[PairedResult]:
    """Yield the changes on labelled cases, scaled to the traffic that the requests represent."""
    counts, fraction = pending.unlabelled, pending.labelled_fraction
    unlabelled_count = counts.replayed * evidence.requested_label_count / counts.changed
    scale = unlabelled_count * fraction / (1 - fraction) / evidence.held_out_count
    for example_ids, gain in (
        (evidence.improved_example_ids, 1),
        (evidence.regressed_example_ids, -1),
    ):
        results = [
            PairedResult(example.output, diff.before, diff.after, gain)
            for diff, example in snapshot.output_diffs
            if diff.is_improved == (gain > 0)
        ]
        yield from islice(cycle(results), round(len(example_ids) * scale))
