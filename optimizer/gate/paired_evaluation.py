"""The baseline's and a candidate's results on the same cases."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.batch import EvaluationBatch
from optimizer.evaluation.entity_leakage import EntityLeakageDetector
from optimizer.gate.regression_checks import PairedResult
from optimizer.gate.result import OutputPair
from optimizer.scorers.exact_match import canonicalize_output
from optimizer.stats.selection_bias import ChangeRate


@dataclass(frozen=True)
class PairedEvaluation:
    baseline: EvaluationBatch
    candidate: EvaluationBatch

    @property
    def gains(self) -> dict[EvaluationCase, float]:
        return self.candidate.get_gains(self.baseline)

    @property
    def output_pairs(self) -> list[OutputPair]:
        baseline_outputs = self.baseline.outputs
        return [
            OutputPair(case, baseline_outputs[case], output)
            for case, output in self.candidate.outputs.items()
            if case in baseline_outputs
        ]

    @property
    def changed_outputs(self) -> list[OutputPair]:
        return [
            pair
            for pair in self.output_pairs
            if canonicalize_output(pair.baseline_output)
            != canonicalize_output(pair.candidate_output)
        ]

    @property
    def change_rate(self) -> ChangeRate:
        return ChangeRate(len(self.output_pairs), len(self.changed_outputs))

    def to_paired_results(
        self, training: Sequence[EvaluationCase], is_classification: bool
    ) -> list[PairedResult]:
        """Return one result for each conversation. `training` informs the leakage detector."""
        gains = self.gains
        pairs = [pair for pair in self.output_pairs if pair.case in gains]
        known_cases = list(dict.fromkeys([*(pair.case for pair in pairs), *training]))
        detector = EntityLeakageDetector(known_cases, is_classification)
        # Any step of an episode can leak, but the episode is one observation.
        leak_changes = Counter[str]()
        for pair in pairs:
            demonstrations = self.candidate.results[pair.case].demonstrations
            leak_changes[pair.case.conversation_key] += detector.compare_outputs(
                pair.baseline_output, pair.candidate_output, pair.case, demonstrations
            )
        return [
            PairedResult(
                label=pair.case.label if pair.case.references else None,
                baseline_output=pair.baseline_output,
                candidate_output=pair.candidate_output,
                gain=gains[pair.case],
                leak_change=max(min(leak_changes[key], 1), -1),
                labelled_at=pair.case.labelled_at,
            )
            for key, pair in {pair.case.conversation_key: pair for pair in pairs}.items()
        ]
