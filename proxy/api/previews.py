"""The routes that preview a version."""

from core.offload import run_parser
from optimizer.services import previews
from optimizer.services.schemas.versions import TryRequest, TryResponse, VersionMessagesResponse
from proxy.api.dependencies import BodyDep, ContextDep, IntegerId, TaskIdDep, parse_body
from proxy.api.routing import create_router

router = create_router("/v1/tasks/{task}")


@router.get("/versions/{number}/messages")
def get_version_messages(
    context: ContextDep, task_id: TaskIdDep, number: IntegerId
) -> VersionMessagesResponse:
    """Return the version as OpenAI messages."""
    return previews.get_version_messages(context, task_id, number)


@router.post("/try")
async def try_input(context: ContextDep, task_id: TaskIdDep, body: BodyDep) -> TryResponse:
    """Return the outputs for `{input, version}` with and without that version, which defaults to
    the active one. The input is sent as the application would send it, and is not logged.
    """
    request = await run_parser(len(body), parse_body, TryRequest, body)
    return await previews.try_input(context, task_id, request)
