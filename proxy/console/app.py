"""Authenticates browser requests, and renders every error as a page."""

import re
from pathlib import Path

from anyio import to_thread
from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from core.errors import ApiError, ForbiddenError, UnauthorizedError
from core.http.client import MAX_BODY_BYTES
from optimizer.services import console_sessions
from optimizer.services.context import ServiceContext
from optimizer.services.label_checks import UnconfirmedLabelError
from proxy import asgi
from proxy.api.app import HANDLED_ERRORS, convert_to_api_error
from proxy.auth import SESSION_TTL_SECONDS, Authenticator, Caller
from proxy.body_budget import MAX_EXEMPT_BYTES
from proxy.console.forms import MAX_FORM_BYTES, FormDep
from proxy.console.rendering import (
    SESSION_COOKIE,
    get_root_path,
    is_script_request,
    redirect_to_path,
    render_page,
)
from proxy.console.routes import completions, examples, labelling, runs, tasks, versions
from store.database import DATABASE_ERRORS

_SIGN_IN_PATH = "/console/sign-in"
_STATIC_PATH = "/console/static"
_UPLOAD_PATH_SUFFIX = "/examples"
# A caller that is not signed in must not use any of the `BodyBudget`.
_MAX_SIGN_IN_BYTES = MAX_EXEMPT_BYTES
# A target of this form cannot redirect to another host.
_SIGN_IN_TARGET = re.compile(r"/(console/tasks/[\w./-]+)?(\?[!-~]*)?", re.ASCII)


def is_console_path(path: str) -> bool:
    return path in ("/", "/console") or path.startswith("/console/")


def create_console(authenticator: Authenticator, context: ServiceContext) -> ASGIApp:
    console = FastAPI(openapi_url=None, redirect_slashes=False)
    console.mount(_STATIC_PATH, StaticFiles(directory=Path(__file__).parent / "static"))
    for module in (tasks, examples, labelling, completions, versions, runs):
        console.include_router(module.router)
    for error_type in HANDLED_ERRORS:
        console.add_exception_handler(error_type, _render_error_page)

    @console.get("/console")
    @console.get("/console/tasks")
    @console.get(_SIGN_IN_PATH)
    def redirect_to_tasks(request: Request) -> Response:
        return redirect_to_path(request, "/")

    @console.post(_SIGN_IN_PATH)
    def sign_in(request: Request, form: FormDep) -> Response:
        target = form.get("target", "/")
        try:
            session_token = authenticator.create_session_token(form.get("key", ""))
        except (UnauthorizedError, ForbiddenError):
            return render_page(request, "sign_in", status=401, has_failed=True, target=target)
        response = redirect_to_path(request, target if _SIGN_IN_TARGET.fullmatch(target) else "/")
        is_secure = request.headers.get("origin", "").startswith("https:")
        response.set_cookie(
            SESSION_COOKIE,
            session_token,
            SESSION_TTL_SECONDS,
            path=get_root_path(request) or "/",
            secure=is_secure,
            httponly=True,
            # A link from another site must open its page. No GET request changes anything.
            samesite="lax",
        )
        return response

    @console.post("/console/sign-out")
    def sign_out(request: Request) -> Response:
        if session := authenticator.verify_session_token(request.cookies.get(SESSION_COOKIE, "")):
            console_sessions.revoke_session(context, session.id, session.expires_at)
        response = redirect_to_path(request, "/")
        response.delete_cookie(SESSION_COOKIE, path=get_root_path(request) or "/")
        return response

    return _require_authentication(console, authenticator, context)


def _require_authentication(
    console: ASGIApp, authenticator: Authenticator, context: ServiceContext
) -> ASGIApp:
    """Return an application that authenticates a request and reads its body for `console`."""

    async def authenticate_caller(request: Request) -> Caller:
        session = authenticator.verify_session_token(request.cookies.get(SESSION_COOKIE, ""))
        if session:
            is_revoked = await to_thread.run_sync(
                console_sessions.is_session_revoked, context, session.id
            )
            session = None if is_revoked else session
        return authenticator.authenticate_browser(
            dict(request.scope["headers"]), session, is_mutation=request.method != "GET"
        )

    async def authenticate_and_dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = scope["path"].rstrip("/") or "/"
        request, headers, max_body_bytes = (
            Request(scope),
            dict(scope["headers"]),
            _MAX_SIGN_IN_BYTES,
        )
        try:
            if scope["path"] != _SIGN_IN_PATH and not scope["path"].startswith(f"{_STATIC_PATH}/"):
                request.state.caller = await authenticate_caller(request)
                is_upload = scope["path"].endswith(_UPLOAD_PATH_SUFFIX)
                max_body_bytes = MAX_BODY_BYTES if is_upload else MAX_FORM_BYTES
            request.state.body = await asgi.read_body(
                receive, headers, request.state.reservation, max_body_bytes
            )
        except (ApiError, *DATABASE_ERRORS) as error:
            await _render_error_page(request, error)(scope, receive, send)
        else:
            await console(scope, asgi.replay_body(request.state.body, receive), send)

    return authenticate_and_dispatch


def _render_error_page(request: Request, cause: Exception) -> Response:
    error = convert_to_api_error(request, cause)
    status = getattr(cause, "status_code", error.status)
    if isinstance(error, UnauthorizedError) and not is_script_request(request):
        query = request.scope["query_string"].decode("latin-1")
        target = request.scope["path"] + (f"?{query}" if query else "")
        target = target if request.method == "GET" else "/"
        return render_page(request, "sign_in", status, has_failed=False, target=target)
    can_confirm = isinstance(error, UnconfirmedLabelError)
    return render_page(request, "error", status, error=error, can_confirm=can_confirm)
