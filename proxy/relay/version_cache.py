"""Caches each task's served versions in memory, so that no request waits for the database."""

import asyncio
import logging
from collections import defaultdict
from functools import lru_cache

from core.prompt.served_version import ServedVersion
from proxy.metrics.request_metrics import Metrics
from proxy.relay.traffic_split import TaskServingConfig
from store import tasks, versions
from store.database import Database, describe_database_error
from store.tables import Version

_POLL_INTERVAL_SECONDS = 0.5
_MAX_PINNED_VERSIONS = 32
_DEFAULT_CONFIG = TaskServingConfig()

logger = logging.getLogger(__name__)


class VersionCache:
    def __init__(self, database: Database, metrics: Metrics) -> None:
        self._database, self._metrics = database, metrics
        self._revision: object = None
        self._configs_by_task: dict[str, TaskServingConfig] = {}
        self._versions_by_id: dict[str, ServedVersion] = {}
        self._refresh_lock = asyncio.Lock()
        self._load_pinned_version = lru_cache(_MAX_PINNED_VERSIONS)(self._load_version)

    def exceeds_task_limit(self, task_id: str) -> bool:
        """Return whether `task_id` is new and no more tasks can be created."""
        configs = self._configs_by_task
        return len(configs) >= tasks.MAX_TASKS and task_id not in configs

    def get_serving_config(self, task_id: str) -> TaskServingConfig:
        return self._configs_by_task.get(task_id, _DEFAULT_CONFIG)

    async def get_version(self, task_id: str, number: int) -> ServedVersion | None:
        """Return version `number`, or None if it does not exist or is revoked."""
        active = self.get_serving_config(task_id).active
        if active and active.number == number:
            return active
        return await asyncio.to_thread(self._find_version, task_id, number)

    async def poll_forever(self) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            await self.refresh()

    async def refresh(self) -> None:
        """Reload from the database. If that fails, keep serving what is cached."""
        async with self._refresh_lock:
            try:
                await asyncio.to_thread(self._reload_versions)
                for version in self._versions_by_id.values():
                    for component in version.block.components:
                        component.start_loading()
            except Exception as error:
                logger.warning(
                    "Serving the last known versions: %s", describe_database_error(error)
                )
            self._metrics.register_tasks(self._configs_by_task)

    def _reload_versions(self) -> None:
        with self._database.read() as session:
            if (revision := tasks.get_revision(session)) == self._revision:
                return
            rows = tasks.list_serving_rows(session)
            other_rows = versions.list_ids_for_other_models(session)
        version_ids = {
            id_ for row in rows for id_ in (row.active_id, row.ab_test_version_id) if id_
        }
        version_ids.update(id_ for _, id_ in other_rows)
        loaded = {
            id_: self._versions_by_id.get(id_) or self._load_version(id_) for id_ in version_ids
        }
        other_models: defaultdict[str, dict[str | None, ServedVersion]] = defaultdict(dict)
        for task_id, id_ in other_rows:
            other_models[task_id][loaded[id_].model] = loaded[id_]
        self._configs_by_task = {
            row.task_id: TaskServingConfig(
                loaded.get(row.active_id or ""),
                loaded.get(row.ab_test_version_id or ""),
                row.ab_test_fraction,
                row.holdout_fraction,
                row.log_sample_rate,
                other_models[row.task_id],
            )
            for row in rows
        }
        self._versions_by_id, self._revision = loaded, revision

    def _find_version(self, task_id: str, number: int) -> ServedVersion | None:
        with self._database.read() as session:
            version_id = versions.find_servable_id(session, task_id, number)
        return self._load_pinned_version(version_id) if version_id else None

    def _load_version(self, version_id: str) -> ServedVersion:
        with self._database.read() as session:
            return session.get_one(Version, version_id).to_served_version()
