"""Labels a sample of a task's requests with its teacher, and reports how the student compares."""

from dataclasses import dataclass, field
from random import Random
from statistics import fmean

from core.errors import BackendError, OutOfBudgetError, RunError
from core.prompt.block import EMPTY_BLOCK
from core.protocol.chat_request import ChatRequest
from core.protocol.chat_response import ChatResponse, Usage, strip_thinking
from core.redactable_text import RedactableText
from core.text.normalization import compute_fingerprint
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.snapshot import RunSnapshot
from optimizer.evaluation.batch import EvaluationBatch
from optimizer.evaluation.call_stats import summarize_calls
from optimizer.evaluation.erased_completions import ErasedCompletions
from optimizer.evaluation.evaluator import BlockOrVersion
from optimizer.evaluation.run_progress import RunProgress
from optimizer.gate.promotion_gate import PromotionGate
from optimizer.gate.result import AwaitABTest, AwaitLabels, Promote, Reject, RunResult
from optimizer.lifecycle.teacher_labels import TARGET_LABEL_COUNT, get_disapproved_output
from optimizer.llm.budget import Budget
from optimizer.llm.client import LLMClient
from optimizer.llm.roles import ModelRoles
from optimizer.scorers.base import ScorerInput
from optimizer.stats.sampling import copy_shuffled
from store.evaluations import ModelReport, TeacherReport
from store.tables import Completion

_LABELLING_BUDGET_FRACTION = 0.4
_MAX_REPORT_CASES = 100


@dataclass
class Teacher:
    name: str
    erased_completions: ErasedCompletions
    outputs: dict[str, str] = field(default_factory=dict)
    """The new labels, by completion id."""
    _calls: list[tuple[Usage | None, float | None]] = field(default_factory=list)
    _last_error: RedactableText | None = None

    async def label_requests(
        self, snapshot: RunSnapshot, models: ModelRoles, budget: Budget, progress: RunProgress
    ) -> None:
        """Fill `outputs`. An output that the teacher has already given needs no call."""
        if models.target.name == self.name:
            raise RunError(
                f"The run's model is its teacher, {self.name!r}. Set `model` to the student."
            )
        completions = _sample_unlabelled(snapshot, self.name)
        builder = snapshot.create_case_builder(self.name)
        known_count = sum(
            row.teacher == self.name and not row.exclusion_reason for row in snapshot.examples.rows
        )
        cases = builder.build_completion_cases(completions)
        cases = cases[: max(TARGET_LABEL_COUNT - known_count, 0)]
        logged = {row.id: _get_logged_output(row, self.name) for row in completions}
        outputs = {case: output for case in cases if (output := logged[str(case.completion_id)])}
        budget = budget.allocate(_LABELLING_BUDGET_FRACTION)

        async def label_case(client: LLMClient, case: EvaluationCase) -> None:
            if case.completion_id not in self.erased_completions.ids:
                async with self.erased_completions.cancel_if_erased(case.completion_id):
                    if output := await self._generate_output(client, case, budget):
                        outputs[case] = output
            progress.step = f"Labelling with {self.name}: {len(outputs)} of {len(cases)}"

        # After a failure the labels so far are still usable, so a logged teacher can be offline.
        try:
            if pending := [case for case in cases if case not in outputs]:
                client = models.get_backend_model(self.name).client
                await client.map_concurrently(lambda case: label_case(client, case), pending)
        except OutOfBudgetError:
            self._last_error = RedactableText("The budget or the time limit allowed no more.")
        except BackendError as error:
            self._last_error = error.reason
        if len(outputs) < len(cases):
            summary = f"The teacher {self.name!r} gave {len(outputs)} of {len(cases)} labels. "
            cause = self._last_error or "The other outputs were empty, or reached `max_tokens`."
            if not outputs and not known_count:
                raise RunError(summary, cause)
            progress.add_note(summary, cause)
        disapproved = _find_disapproved_outputs(snapshot)
        self.outputs = {
            str(case.completion_id): output
            for case, output in outputs.items()
            if (case.request.messages_digest, output) not in disapproved
        }

    async def build_report(
        self, gate: PromotionGate, result: RunResult, models: ModelRoles, budget: Budget
    ) -> TeacherReport | None:
        """Compare the teacher with the proposed block or, after a rejection, the served one."""
        decision = result.decision
        subject: BlockOrVersion
        match decision.proposal if isinstance(decision, AwaitLabels) else decision:
            case Promote(block) | AwaitABTest(block):
                subject = block
            case Reject():
                subject = gate.baseline
            case _:
                return None
        evaluator, budget = gate.evaluator, budget.without_time_limit()
        # The gate has already scored its own sample, unless the search found no finalist.
        cases = list(evaluator.get_cached(subject, gate.cases).scores) if result.evidence else []
        try:
            with_block = await evaluator.evaluate_partially(
                subject, cases or gate.cases[:_MAX_REPORT_CASES], budget
            )
            without_block = await evaluator.evaluate_partially(
                EMPTY_BLOCK, list(with_block.scores), budget
            )
        except BackendError as error:
            gate.progress.add_note("There is no teacher report. ", error.reason)
            return None
        if not (cases := list(without_block.scores)):
            return None
        taught_cases = [case for case in cases if case.is_teacher_label]
        people_cases = [case for case in cases if case.has_label and not case.is_teacher_label]
        teacher_scores = await self._score_teacher(gate, people_cases, models, budget)
        # The three accuracies are comparable only on the same examples.
        people_cases = list(teacher_scores) or people_cases

        def summarize_student(batch: EvaluationBatch) -> ModelReport:
            agreement, accuracy = (
                fmean(batch.scores[case] for case in group) if group else None
                for group in (taught_cases, people_cases)
            )
            return ModelReport(
                model=models.target.name,
                agreement=agreement,
                accuracy=accuracy,
                calls=batch.call_stats,
            )

        return TeacherReport(
            teacher=ModelReport(
                model=self.name,
                agreement=None,
                accuracy=fmean(teacher_scores.values()) if teacher_scores else None,
                calls=summarize_calls(self._calls),
            ),
            without_block=summarize_student(without_block),
            with_block=summarize_student(with_block),
            teacher_labels=len(taught_cases),
            people_labels=len(people_cases),
        )

    async def _score_teacher(
        self, gate: PromotionGate, cases: list[EvaluationCase], models: ModelRoles, budget: Budget
    ) -> dict[EvaluationCase, float]:
        """Return the teacher's scores. A failure must not discard the gate's decision."""
        scores: dict[EvaluationCase, float] = {}

        async def score_case(client: LLMClient, case: EvaluationCase) -> None:
            output = await self._generate_output(client, case, budget) or ""
            scorer_input = ScorerInput(case.user_text, output, case.references)
            if (score := await gate.scorer.score_output(scorer_input, budget)) is not None:
                scores[case] = score

        try:
            if cases := cases[:_MAX_REPORT_CASES]:
                client = models.get_backend_model(self.name).client
                await client.map_concurrently(lambda case: score_case(client, case), cases)
        except OutOfBudgetError:
            gate.progress.add_note(f"The budget allowed {len(scores)} scores of the teacher.")
        except BackendError as error:
            gate.progress.add_note("The teacher could not be scored. ", error.reason)
        return scores

    async def _generate_output(
        self, client: LLMClient, case: EvaluationCase, budget: Budget
    ) -> str | None:
        request = case.request.without_fields("n").with_fields(model=self.name)
        response = await client.complete_chat(request, request.encode(), budget, use_cache=False)
        if not isinstance(response, ChatResponse):
            self._last_error = response.message
            return None
        self._calls.append((response.usage, response.latency_seconds))
        return None if response.is_truncated else response.text


def _sample_unlabelled(snapshot: RunSnapshot, teacher: str) -> list[Completion]:
    """Return the logged requests whose input has no label, or only an earlier teacher's."""
    rows = snapshot.examples.rows
    outdated = {row.input_fingerprint for row in rows} - {
        row.input_fingerprint for row in rows if row.teacher in (None, teacher)
    }
    labelled = snapshot.input_fingerprints - outdated
    completions = [
        row
        for row in snapshot.recent_completions
        if row.request and compute_fingerprint(ChatRequest.parse(row.request).input) not in labelled
    ]
    return copy_shuffled(Random(snapshot.run.seed), completions)


def _find_disapproved_outputs(snapshot: RunSnapshot) -> set[tuple[str, str]]:
    """Return each output with a low score, with the `messages_digest` that its duplicates share."""
    return {
        (ChatRequest.parse(row.request).messages_digest, output)
        for row in (*snapshot.recent_completions, *snapshot.negative_completions)
        if row.request and (output := get_disapproved_output(row))
    }


def _get_logged_output(completion: Completion, teacher: str) -> str | None:
    is_from_teacher = completion.request and ChatRequest.parse(completion.request).model == teacher
    is_usable = len(completion.outputs) == 1 and not completion.is_truncated
    return strip_thinking(completion.outputs[0]) if is_from_teacher and is_usable else None
