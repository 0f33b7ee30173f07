"""The erasure routes. Each responds only when no table or file holds the text."""

from optimizer.services import erasure
from optimizer.services.schemas.erasure import DeletionResponse, ErasureResponse
from proxy.api.dependencies import ActorDep, CallerDep, ContextDep, IntegerId, TaskIdDep
from proxy.api.routing import create_router

router = create_router("/v1")


@router.delete("/tasks/{task}")
def erase_task(context: ContextDep, task_id: TaskIdDep, actor: ActorDep) -> DeletionResponse:
    """Erase the task and all of its data."""
    return erasure.erase_task(context, task_id, actor)


@router.delete("/tasks/{task}/examples/{example_id}")
def erase_example(
    context: ContextDep, task_id: TaskIdDep, example_id: IntegerId, actor: ActorDep
) -> ErasureResponse:
    """Erase the example and every copy of its text."""
    return erasure.erase_example(context, task_id, example_id, actor)


@router.delete("/tasks/{task}/completions/{completion_id}")
def erase_completion(
    context: ContextDep, task_id: TaskIdDep, completion_id: str, actor: ActorDep
) -> ErasureResponse:
    """Erase the completion and every copy of its text."""
    return erasure.erase_completion(context, task_id, completion_id, actor)


@router.delete("/users/{user:path}")
def erase_user(
    context: ContextDep, user: str, caller: CallerDep, actor: ActorDep
) -> ErasureResponse:
    """Erase every copy of the text that was sent with this `user` or `safety_identifier`."""
    return erasure.erase_user(context, user, caller.task_prefix, actor)
