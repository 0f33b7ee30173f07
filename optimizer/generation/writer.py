"""Sends each writing prompt to the writer's model if that may read it, else to the task's model."""

from collections.abc import Iterable
from typing import Any

from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.task_spec import TaskSpec
from optimizer.llm.budget import Budget
from optimizer.llm.chat_model import Messages
from optimizer.llm.client import LLMClient
from optimizer.llm.roles import CONFIRMED_TEXT, INFERRED_TEXT, WRITER, ModelRoles


class Writer:
    """Keeps an allowlist of confirmed texts.

    Any other text counts as inferred from traffic, such as the demonstrations of an earlier run.
    """

    def __init__(
        self, models: ModelRoles, spec: TaskSpec, shareable_cases: Iterable[EvaluationCase]
    ) -> None:
        self._models, self._spec = models, spec
        self._confirmed_texts = {spec.confirmed_names.instruction}
        for case in shareable_cases:
            self.confirm_texts([case.user_text, case.label])
        self.confirm_texts(
            category.label
            for category in spec.categories
            if category.label is not None and spec.has_confirmed_names(category)
        )

    @property
    def client(self) -> LLMClient:
        """The client whose concurrency limit applies: the backend's, if it may get a prompt."""
        if self._models.can_read(WRITER, self._spec):
            return self._models.get_model(WRITER, task=self._spec).client
        return self._models.target.client

    def confirm_texts(self, texts: Iterable[str]) -> None:
        self._confirmed_texts.update(texts)

    def is_confirmed(self, *texts: str) -> bool:
        return self._confirmed_texts.issuperset(texts)

    async def generate_text(
        self,
        messages: Messages,
        confirmed_messages: Messages | None,
        max_tokens: int,
        budget: Budget,
        **fields: Any,
    ) -> str:
        """Return the output for `messages`, or for `confirmed_messages` on another endpoint.

        Apart from the task's instruction, `confirmed_messages` and `fields` must contain only
        confirmed text. Pass None if the prompt has no such form.
        """
        if self._models.can_read(WRITER, INFERRED_TEXT):
            model = self._models.get_model(WRITER, task=INFERRED_TEXT)
        elif confirmed_messages and self._spec.is_instruction_confirmed:
            model = self._models.get_model(WRITER, task=CONFIRMED_TEXT)
            messages = confirmed_messages
        else:
            model = self._models.target
        return await model.generate_text(messages, max_tokens, budget, **fields)
