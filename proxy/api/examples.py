"""The routes of a task's examples."""

from typing import Annotated

from fastapi import Query

from optimizer.services import examples, uploads
from optimizer.services.schemas.base import ListResponse
from optimizer.services.schemas.examples import (
    ExampleResponse,
    UpdateExampleRequest,
    UploadResponse,
)
from proxy.api.dependencies import (
    ActorDep,
    BodyDep,
    ContextDep,
    IntegerCursorDep,
    IntegerId,
    TaskIdDep,
    UploadDep,
    parse_body,
)
from proxy.api.routing import create_router
from proxy.uploads.parser import parse_labels

router = create_router("/v1/tasks/{task}/examples")


@router.post("")
def upload_examples(
    context: ContextDep, task_id: TaskIdDep, upload: UploadDep, actor: ActorDep
) -> UploadResponse:
    """Add or update examples, either all of them or none. Send a JSON list of `{input, output}`,
    a JSON list of `{messages}` that end with the expected output, or a label file as the body or
    as a multipart `file`. A row's `references` are other correct outputs. `?shareable=true` allows
    the rows to be quoted in prompts. `?shareable=false`, or a JSON row's own `shareable: false`,
    marks them as private, even if the task sets `share_examples`. `?dry_run=true` stores nothing,
    and also returns the columns and the first rows. `?turns=all` makes each assistant message a
    label, as it is by default in an episode, and `?turns=last` only the last.
    """
    label_file = parse_labels(upload.content, upload.options)
    return uploads.upload_examples(
        context,
        task_id,
        label_file,
        actor,
        shareable=upload.shareable,
        is_dry_run=upload.is_dry_run,
    )


@router.get("")
def list_examples(
    context: ContextDep,
    task_id: TaskIdDep,
    page_request: IntegerCursorDep,
    only_excluded: Annotated[bool, Query(alias="misfits")] = False,
) -> ListResponse[ExampleResponse]:
    """List the examples, oldest first. `?misfits=true` lists only those that the latest run
    excluded.
    """
    return examples.list_examples(context, task_id, page_request, only_excluded=only_excluded)


@router.patch("/{example_id}")
def update_example(
    context: ContextDep, task_id: TaskIdDep, example_id: IntegerId, body: BodyDep, actor: ActorDep
) -> ExampleResponse:
    """Update the example with `{output, shareable}`. A new `output` resets `shareable` to false
    unless the request also sets it. `shareable: false` marks the example as private, even if the
    task sets `share_examples`.
    """
    request = parse_body(UpdateExampleRequest, body)
    return examples.update_example(context, task_id, example_id, request, actor)
