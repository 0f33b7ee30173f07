"""The management API. Every error response has OpenAI's format."""

import logging

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import DataError
from starlette.exceptions import HTTPException

from core.errors import ApiError, InvalidRequestError, UnavailableError
from proxy.api import (
    audit,
    erasure,
    evaluations,
    examples,
    feedback,
    health,
    openapi,
    previews,
    runs,
    tasks,
    versions,
)
from store.database import DATABASE_ERRORS, describe_database_error

ROUTERS = [
    module.router
    for module in (
        feedback,
        tasks,
        examples,
        runs,
        evaluations,
        versions,
        previews,
        erasure,
        audit,
        health,
        openapi,
    )
]
HANDLED_ERRORS = (
    ApiError,
    HTTPException,
    RequestValidationError,
    DataError,
    *DATABASE_ERRORS,
    Exception,
)

logger = logging.getLogger(__name__)


def create_api(root_path: str) -> FastAPI:
    api = FastAPI(
        openapi_url=None,
        servers=[{"url": root_path or "/"}],
        generate_unique_id_function=lambda route: route.name,
        # The redirect's URL would lack `root_path`, and so lead to another application.
        redirect_slashes=not root_path,
    )
    for router in ROUTERS:
        api.include_router(router)
    for error_type in HANDLED_ERRORS:
        api.add_exception_handler(error_type, _build_error_response)
    return api


async def _build_error_response(request: Request, cause: Exception) -> JSONResponse:
    error = convert_to_api_error(request, cause)
    if isinstance(cause, HTTPException):
        return JSONResponse(error.to_json(), cause.status_code, cause.headers)
    return JSONResponse(error.to_json(), error.status, error.headers)


def convert_to_api_error(request: Request, cause: Exception) -> ApiError:
    match cause:
        case ApiError():
            return cause
        case HTTPException(status_code=400):
            return InvalidRequestError(cause.detail)
        case HTTPException():
            return InvalidRequestError(f"There is no route {request.method} {request.url.path}.")
        case RequestValidationError():
            first_error = cause.errors()[0]
            parameter = first_error["loc"][-1]
            return InvalidRequestError(f"{parameter}: {first_error['msg']}", parameter)
        case DataError():
            return InvalidRequestError("An id contains a character that is not allowed in ids.")
        case _ if isinstance(cause, DATABASE_ERRORS):
            logger.warning("The database failed: %s", describe_database_error(cause))
            return UnavailableError("The database is unavailable, or its disk is full. Try again.")
    return ApiError("Internal error in Shotcaller. The server log has the details.")
