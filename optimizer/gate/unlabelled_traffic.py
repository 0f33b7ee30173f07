"""Finds the unlabelled requests that could reveal selection bias in the labels."""

import time
from collections.abc import Sequence, Set
from dataclasses import dataclass
from random import Random

from core.protocol.chat_response import strip_thinking
from core.protocol.steps import format_step
from core.text.normalization import compute_fingerprint
from optimizer.dataset.case_builder import CaseBuilder
from optimizer.dataset.cases import EvaluationCase, is_held_out
from optimizer.dataset.snapshot import MAX_RECENT_COMPLETIONS, RunSnapshot
from optimizer.scorers.exact_match import canonicalize_output
from optimizer.stats.sampling import copy_shuffled
from optimizer.stats.selection_bias import MIN_REPLAYS
from store.tasks import DAY_SECONDS


@dataclass(frozen=True)
class UnlabelledTraffic:
    cases: Sequence[EvaluationCase] = ()
    """In random order. Empty if nothing suggests selection bias."""
    labelled_fraction: float = 1
    corrections: Set[EvaluationCase] = frozenset()
    """The labelled cases that contradict a logged output."""


def find_unlabelled_traffic(
    snapshot: RunSnapshot,
    builder: CaseBuilder,
    labelled: Sequence[EvaluationCase],
    since: float = 0,
) -> UnlabelledTraffic:
    """Compare `labelled` with the requests that were logged after `since`.

    A request whose label a run requested counts as unlabelled. Those are the requests whose outputs
    a block changed, so without them a similar block would seem to change nothing.
    """
    # Older completions would all be labelled, since the unlabelled ones have expired.
    since = max(since, time.time() - snapshot.task.retention_days * DAY_SECONDS)
    completions = {row.id: row for row in snapshot.recent_completions if row.created_at > since}
    fingerprints = {
        case: compute_fingerprint(case.request.input)
        for case in builder.build_completion_cases(list(completions.values()))
    }
    logged_outputs = {
        _get_step_fingerprint(case): completions[case.completion_id or ""].outputs[0]
        for case in fingerprints
    }
    requested_fingerprints = snapshot.requested_fingerprints
    labelled_fingerprints = snapshot.input_fingerprints - requested_fingerprints
    cases = [case for case, key in fingerprints.items() if key not in labelled_fingerprints]
    upload_outputs = {
        case: logged_outputs.get(_get_step_fingerprint(case)) for case in labelled if case.is_upload
    }
    # An upload may be a list of the log's errors.
    corrections = {case for case in labelled if case.is_correction} | {
        case
        for case, output in upload_outputs.items()
        if output is not None
        and canonicalize_output(strip_thinking(output)) != canonicalize_output(case.label)
    }
    total_count = len(fingerprints)
    if len(completions) < MAX_RECENT_COMPLETIONS and not snapshot.is_log_sampled:
        # The whole log was read, so uploads that match none of it are additional requests.
        total_count += sum(output is None for output in upload_outputs.values())
    is_suspect = len(cases) > total_count / 2 or len(corrections) > len(labelled) / 2
    if snapshot.task.assume_unbiased_labels or len(cases) < MIN_REPLAYS or not is_suspect:
        return UnlabelledTraffic()
    labelled_fraction = 1 - len(cases) / total_count
    held_out_cases = [case for case in cases if is_held_out(case.conversation_key)]
    has_requested_labels = any(fingerprints[case] in requested_fingerprints for case in cases)
    if has_requested_labels and len(held_out_cases) >= MIN_REPLAYS:
        # The search fits a block to the requested labels of the training half.
        cases = held_out_cases
    shuffled = copy_shuffled(Random(snapshot.run.seed), cases)
    return UnlabelledTraffic(shuffled, labelled_fraction, corrections)


def _get_step_fingerprint(case: EvaluationCase) -> str:
    return compute_fingerprint(format_step(case.request))
