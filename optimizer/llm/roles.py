"""The model of each role, and the only check of what a role may read."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from core.errors import BackendError, RunError
from core.settings import RoleSettings, Settings
from optimizer.llm.backends import BackendPool, describe_model_choices
from optimizer.llm.chat_model import ChatModel
from optimizer.llm.client import LLMClient
from optimizer.llm.rate_limiter import LimiterHandle
from optimizer.llm.response_cache import ResponseCache

TARGET = "target"
"""The task's own model. Every other role is the name of a `RoleSettings` section."""
WRITER, DISCRIMINATOR, JUDGE = "writer", "discriminator", "judge"

# What these roles write is served to every end user.
_ROLES_WITH_SERVED_OUTPUT = {WRITER}


class UserData(Protocol):
    @property
    def is_shareable(self) -> bool:
        """Whether the operator allows it in other users' prompts."""

    @property
    def is_exportable(self) -> bool:
        """Whether it, and any output for it, may be sent to a server other than the backend."""


@dataclass(frozen=True)
class _DataClassification:
    is_shareable: bool
    is_exportable: bool


PRIVATE_DATA: UserData = _DataClassification(is_shareable=False, is_exportable=False)
"""Stands for any request that the operator has not shared."""
INFERRED_TEXT: UserData = _DataClassification(is_shareable=True, is_exportable=False)
"""Stands for text that was inferred from traffic, or derived from such text. It may be one end
user's, since requests do not have to identify their users."""
CONFIRMED_TEXT: UserData = _DataClassification(is_shareable=True, is_exportable=True)
"""Stands for text that the operator gave or confirmed, or that was derived only from such text."""


@dataclass(frozen=True)
class ModelRoles:
    _models: Mapping[str, ChatModel]
    _restricted_roles: frozenset[str]
    _backends: BackendPool

    def can_read(self, role: str, data: UserData) -> bool:
        if role in _ROLES_WITH_SERVED_OUTPUT and not data.is_shareable:
            return False
        return data.is_exportable or role not in self._restricted_roles

    def get_model(
        self, role: str, *, task: UserData, reading: Iterable[UserData] = ()
    ) -> ChatModel:
        """Return the model of `role`. Raise `RunError` unless it may read `task` and `reading`.

        `task` is what the prompts say about the task, such as a `TaskSpec`. `reading` is the cases.
        """
        denied = [data for data in (task, *reading) if not self.can_read(role, data)]
        if not denied:
            return self._models[role]
        if role in _ROLES_WITH_SERVED_OUTPUT and not all(data.is_shareable for data in denied):
            raise RunError(f"The {role} may read only shareable examples.")
        raise RunError(
            f"The {role} is on another endpoint, and would read private text, or text inferred "
            f"from traffic. Set may_see_private under [{role}] to allow that."
        )

    def get_backend_model(self, name: str) -> ChatModel:
        """Return any model of the backends, which like the target may read every case."""
        if name == self.target.name:
            return self.target
        client = self._backends.get_client(name)
        # llama.cpp ignores an unknown name, so its own model's outputs would be misattributed.
        if client.info.is_llama_cpp and not client.info.lists_model(name):
            choices = describe_model_choices(self._backends.list_model_names())
            raise BackendError(f"No backend lists the model {name!r}. {choices}")
        return ChatModel(client, name)

    @property
    def target(self) -> ChatModel:
        return self._models[TARGET]


def find_restricted_roles(settings: Settings) -> frozenset[str]:
    """Return the roles that are on another endpoint than the backend, without `may_see_private`."""
    return frozenset(
        role
        for role, server in settings
        if isinstance(server, RoleSettings)
        and not settings.is_backend_url(server.url)
        and not server.may_see_private
    )


@asynccontextmanager
async def connect_models(
    settings: Settings,
    task_id: str,
    model_name: str | None,
    cache: ResponseCache,
    get_limiter_handle: Callable[[str], LimiterHandle],
    *,
    active_model: str | None,
    teacher: str | None,
) -> AsyncIterator[ModelRoles]:
    """Connect every role. `model_name` is None if it must be selected from the backends'."""
    async with AsyncExitStack() as stack:
        backends = BackendPool(settings, task_id, cache, get_limiter_handle, stack)
        await backends.connect()
        target_name = model_name or backends.select_default_model(active_model, teacher)
        models = {TARGET: ChatModel(backends.get_client(target_name), target_name)}
        for role, server in settings:
            if not isinstance(server, RoleSettings):
                continue
            name = server.model or target_name
            if settings.is_backend_url(server.url):
                client = backends.get_client(name, server.url)
            else:
                client = await stack.enter_async_context(
                    LLMClient(role, server, settings.optimizer, cache)
                )
            models[role] = ChatModel(client, name)
        yield ModelRoles(models, find_restricted_roles(settings), backends)
