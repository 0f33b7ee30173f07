"""Compares the arms of a task's traffic by their end users' scores."""

from sqlmodel import Session

from core.score_moments import ScoreMoments
from optimizer.stats.sequential_test import SequentialTest
from store import completions
from store.tables import Run, Task


def get_start_time(task: Task, run: Run) -> float:
    """Return when the A/B test of `run` started, or restarted with another traffic split."""
    return max(run.finished_at or 0, task.split_changed_at)


def load_ab_test(session: Session, task: Task, run: Run) -> SequentialTest:
    since = get_start_time(task, run)
    return SequentialTest(
        completions.get_score_moments(session, task.id, since, "trial"),
        completions.get_score_moments(session, task.id, since, "control"),
    )


def load_holdout_scores(
    session: Session, task: Task, since: float = 0
) -> tuple[ScoreMoments, ScoreMoments]:
    """Return the scores with the active version, and those with no block."""
    since = max(since, task.activated_at, task.split_changed_at)
    return (
        completions.get_score_moments(session, task.id, since, "active", "control"),
        completions.get_score_moments(session, task.id, since, "holdout"),
    )
