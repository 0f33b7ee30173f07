"""The routes that list, create and activate a task's versions."""

from typing import Annotated

from fastapi import Query, Response

from optimizer.services import bundles, versions
from optimizer.services.schemas.base import ListResponse
from optimizer.services.schemas.versions import (
    ActiveVersionResponse,
    CreateVersionRequest,
    SetActiveVersionRequest,
    VersionResponse,
)
from proxy.api.dependencies import (
    ActorDep,
    BodyDep,
    ContextDep,
    ExpectedVersion,
    IntegerCursorDep,
    IntegerId,
    TaskIdDep,
    UploadDep,
    parse_body,
)
from proxy.api.routing import create_router

router = create_router("/v1/tasks/{task}")


@router.get("/versions")
def list_versions(
    context: ContextDep, task_id: TaskIdDep, page_request: IntegerCursorDep
) -> ListResponse[VersionResponse]:
    """List the versions, oldest first."""
    return versions.list_versions(context, task_id, page_request)


@router.post("/versions")
def create_version(
    context: ContextDep,
    task_id: TaskIdDep,
    body: BodyDep,
    actor: ActorDep,
    expected_version: ExpectedVersion = None,
) -> VersionResponse:
    """Create a version from `{examples: [{input, output}], instruction, layout, activate}`, where
    `layout` is `turns`, `inline`, `leading` or `dialogue`. The version is not validated, and is
    served for any
    model and any request template. `?expected_version` works as for `PUT active`.
    """
    request = parse_body(CreateVersionRequest, body)
    return versions.create_version(
        context, task_id, request, actor, expected_version=expected_version
    )


@router.get("/versions/{number}/bundle")
def export_bundle(context: ContextDep, task_id: TaskIdDep, number: IntegerId) -> Response:
    """Return the version as a bundle, which another server can import."""
    return Response(bundles.export_bundle(context, task_id, number), media_type="application/json")


@router.post("/bundles")
def import_bundle(
    context: ContextDep,
    task_id: TaskIdDep,
    upload: UploadDep,
    actor: ActorDep,
    activate: bool = False,
) -> VersionResponse:
    """Add the bundle in the body as a version. `?activate=true` serves it."""
    return bundles.import_bundle(context, task_id, upload.content, actor, activate=activate)


@router.put("/active")
def set_active_version(
    context: ContextDep,
    task_id: TaskIdDep,
    body: BodyDep,
    actor: ActorDep,
    expected_version: ExpectedVersion = None,
) -> ActiveVersionResponse:
    """Serve a version with `{"version": 3}`, or no block with `{"version": null}`. With
    `?expected_version=2`, the status is 409 unless version 2 is active. 0 stands for no block.
    """
    request = parse_body(SetActiveVersionRequest, body)
    return versions.activate_version(
        context, task_id, request.version, actor, expected_version=expected_version
    )


@router.post("/rollback")
def roll_back_version(
    context: ContextDep,
    task_id: TaskIdDep,
    actor: ActorDep,
    expected_version: ExpectedVersion = None,
    model: Annotated[str, Query(max_length=500)] = "",
) -> ActiveVersionResponse:
    """Serve what was served before the active version. With `?expected_version=3`, the status is
    409 unless version 3 is active, so that a repeated request cannot roll back two versions.
    `?model` rolls back the version of that model.
    """
    return versions.roll_back_version(
        context, task_id, actor, expected_version=expected_version, model=model or None
    )
