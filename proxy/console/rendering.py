"""Builds the console's responses: pages with every value escaped, and redirects."""

from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.responses import HTMLResponse

from proxy.console.formatting import TEMPLATE_FILTERS

if TYPE_CHECKING:
    from jinja2 import Environment

SESSION_COOKIE = "shotcaller"
_RESPONSE_HEADERS = {
    "content-security-policy": "default-src 'self'; frame-ancestors 'none'; form-action 'self'",
    "cache-control": "no-store",
}


def get_root_path(request: Request) -> str:
    """Return the setting `server.root_path`, which every URL in a response starts with."""
    root_path: str = request.state.app_state.service_context.settings.server.root_path
    return root_path


def is_script_request(request: Request) -> bool:
    """Return whether console.js sent the request, to show an error without leaving the form."""
    return request.headers.get("x-requested-with") == "fetch"


def render_page(
    request: Request, template_name: str, status: int = 200, **variables: Any
) -> HTMLResponse:
    template = _get_environment().get_template(f"{template_name}.html")
    root, task_id = get_root_path(request), request.path_params.get("task")
    html = template.render(
        is_signed_in=SESSION_COOKIE in request.cookies and status != 401,
        root=root,
        task_id=task_id,
        task_url=f"{root}/console/tasks/{task_id}",
        **variables,
    )
    return HTMLResponse(html, status, _RESPONSE_HEADERS)


def build_query(**parameters: object) -> str:
    """Return a query string, with its question mark, of the `parameters` that have a value."""
    query = urlencode({name: value for name, value in parameters.items() if value}, doseq=True)
    return f"?{query}" if query else ""


def redirect_to_path(request: Request, path: str) -> Response:
    # `fetch` would follow a 303, and the navigation after it would load the page a second time.
    status = 204 if is_script_request(request) else 303
    return Response(status_code=status, headers={"location": get_root_path(request) + path})


def redirect_to_task(
    request: Request, task_id: str, subpath: str = "", **parameters: object
) -> Response:
    path = f"/console/tasks/{task_id}{subpath}{build_query(**parameters)}"
    return redirect_to_path(request, path)


@cache
def _get_environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("proxy.console"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= TEMPLATE_FILTERS
    environment.globals["build_query"] = build_query
    return environment
