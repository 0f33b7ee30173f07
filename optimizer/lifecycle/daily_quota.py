"""The tokens that all runs may use in 24 hours, and each task's share of them."""

import time
from dataclasses import dataclass
from typing import Self

from sqlmodel import Session

from core.settings import OptimizerSettings
from store import tasks, usage
from store.tables import Task


@dataclass(frozen=True)
class DailyQuota:
    settings: OptimizerSettings
    used_tokens_by_task: dict[str, int]
    eligible_task_count: int

    @classmethod
    def load(cls, session: Session, settings: OptimizerSettings) -> Self:
        used_tokens = usage.sum_tokens_by_task(session, since=time.time() - tasks.DAY_SECONDS)
        return cls(settings, used_tokens, tasks.count_with_labels(session, settings.min_labels))

    @property
    def remaining_tokens(self) -> int:
        return max(self.settings.daily_budget_tokens - sum(self.used_tokens_by_task.values()), 0)

    def get_blocking_reason(self, task: Task, reserved_tokens: int = 0) -> str | None:
        """Return what an automatic run must wait for, if other runs hold `reserved_tokens`."""
        daily_tokens = self.settings.daily_budget_tokens
        required_tokens = min(task.budget_tokens or self.settings.budget_tokens, daily_tokens // 2)
        if self.used_tokens_by_task.get(task.id, 0) >= daily_tokens / max(
            self.eligible_task_count, 1
        ):
            return "Its share of daily_budget_tokens, which it has spent in the last 24 hours."
        if self.remaining_tokens - reserved_tokens < required_tokens:
            return "Room in daily_budget_tokens, which the runs of the last 24 hours have taken."
        return None
