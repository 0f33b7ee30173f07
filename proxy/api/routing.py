"""Creates routers that serialize response models in the API's wire format."""

from typing import Any

from fastapi import APIRouter
from fastapi.routing import APIRoute


class _ExcludeUnsetRoute(APIRoute):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["response_model_exclude_unset"] = True
        super().__init__(*args, **kwargs)


def create_router(prefix: str = "") -> APIRouter:
    """Return a router whose responses use field aliases and omit the fields that were not set."""
    return APIRouter(prefix=prefix, route_class=_ExcludeUnsetRoute)
