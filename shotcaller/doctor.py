"""Checks the database and the backend, and gives a fix for each problem."""

import os
from contextlib import closing
from pathlib import Path
from typing import cast

from core.errors import SetupError
from core.settings import EndpointSettings, RoleSettings, Settings
from optimizer.lifecycle.run_queue import check_queue_privileges
from optimizer.llm.client import BACKEND_NAME, LLMClient
from optimizer.llm.response_cache import ResponseCache
from shotcaller.model_checks import Finding, check_model_server
from store import workers
from store.database import DATABASE_ERRORS, Database, describe_database_error


async def run_checks(settings: Settings) -> list[Finding]:
    findings = [_check_database(settings.database)]
    if settings.backend.model:
        message = "`serve` starts its own, which is not checked here."
        return [*findings, Finding("backend", "warning", message, "See the server's /readyz.")]
    if not settings.backend_servers:
        fix = "Give the --backend, --database and --config that `serve` has."
        return [*findings, Finding("backend", "problem", "None is named.", fix)]
    backends = settings.backend_servers
    served_models = dict[str, EndpointSettings]()
    for name, backend in backends.items():
        title = BACKEND_NAME if len(backends) == 1 else f"{BACKEND_NAME} {name}"
        async with LLMClient(
            BACKEND_NAME, backend, settings.optimizer, ResponseCache({})
        ) as client:
            served_models |= dict.fromkeys(client.info.context_windows, backend)
            findings += await check_model_server(title, client, "", is_backend=True)
    for role, server in settings:
        if isinstance(server, RoleSettings) and (server.url or server.model):
            name, endpoint = role, cast(EndpointSettings, server)
            if settings.is_backend_url(server.url):
                name = BACKEND_NAME
                endpoint = served_models.get(server.model) or next(iter(backends.values()))
            async with LLMClient(name, endpoint, settings.optimizer, ResponseCache({})) as client:
                findings += await check_model_server(role, client, server.model, is_backend=False)
    return findings


def _check_database(url: str) -> Finding:
    try:
        with closing(Database(url)) as database:
            name, path = database.name, Path(str(database.url.database))
            if database.is_sqlite and not path.exists() and os.access(path.parent, os.W_OK):
                return Finding("database", "ok", f"{name} will be made at the first start.")
            if not database.is_schema_current():
                return Finding("database", "ok", f"{name} will be migrated at the next start.")
            with database.write() as session:
                worker_count = workers.count_alive(session)
            if not worker_count:
                # A live worker proves that some role has the privileges, which ours may lack.
                check_queue_privileges(database)
    except (SetupError, *DATABASE_ERRORS) as error:
        cause = str(error) if isinstance(error, SetupError) else describe_database_error(error)
        return Finding("database", "problem", cause, "Check --database, and its permissions.")
    if not worker_count:
        fix = "Start `shotcaller serve`, or `shotcaller worker` beside `serve --no-worker`."
        return Finding("database", "warning", f"{name} has no live worker.", fix)
    return Finding("database", "ok", f"{name} has {worker_count} live workers.")
