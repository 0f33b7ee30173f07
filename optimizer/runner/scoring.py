"""Builds the scorer of a task, for a run or for a refit."""

from collections.abc import Sequence

from core.settings import Settings
from optimizer.dataset.snapshot import RunSnapshot
from optimizer.dataset.task_type import TaskType
from optimizer.llm.roles import CONFIRMED_TEXT, INFERRED_TEXT, JUDGE, ModelRoles, UserData
from optimizer.scorers import JUDGE_SCORER_NAME, load_score_function, load_scorer
from optimizer.scorers.base import ScoreFunction, Scorer
from optimizer.scorers.judge import Judge


def create_scorer(
    settings: Settings, snapshot: RunSnapshot, models: ModelRoles, cases: Sequence[UserData]
) -> Scorer:
    """Return the task's scorer. Raise `RunError` if it is a judge that may not read `cases`."""
    name = snapshot.task_type.scorer
    if name != JUDGE_SCORER_NAME:
        return load_scorer(name, settings, snapshot.task_type.label_format)
    if models.can_read(JUDGE, INFERRED_TEXT):
        instruction, provenance = snapshot.traffic.instruction, INFERRED_TEXT
    else:
        instruction, provenance = snapshot.task.instruction or "", CONFIRMED_TEXT
    rubric = snapshot.task.rubric
    judge = Judge(models.get_model(JUDGE, task=provenance, reading=cases), instruction, rubric)
    return Scorer(
        name, judge.score_output, has_rubric=bool(rubric), explain_failure=judge.explain_failure
    )


def load_offline_score_function(task_type: TaskType, settings: Settings) -> ScoreFunction:
    """Return the task's scorer or, in place of the judge, one that calls no model."""
    name = "chrf" if task_type.scorer == JUDGE_SCORER_NAME else task_type.scorer
    return load_score_function(name, settings, task_type.label_format)
