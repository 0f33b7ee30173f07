import asyncio
from contextlib import AsyncExitStack, ExitStack

from core.affinity import rank_by_affinity
from core.settings import Settings
from optimizer.llm.backends import BackendPool
from optimizer.llm.budget import Budget, Cost, UsageMeter
from optimizer.llm.chat_model import ChatModel
from optimizer.llm.rate_limiter import LimiterHandle, RateLimiter
from optimizer.llm.response_cache import ResponseCache
from tests.support.fake_backend import FakeBackend
from tests.support.server import make_messages


def test_failover_of_one_model_does_not_move_the_replicas_other_model():
    preferred_name, replica_name = rank_by_affinity("tickets", ["first", "second"])
    meter = UsageMeter({})
    budget = Budget.from_limit(Cost(10_000, 10), meter)
    with FakeBackend() as replica, ExitStack() as running:
        preferred = running.enter_context(FakeBackend())
        replica.model_names = ["small", "large"]
        replica.respond = lambda body: body["model"]
        urls = {preferred_name: {"url": preferred.url}, replica_name: {"url": replica.url}}
        settings = Settings(backends=urls)

        def create_limiter_handle(_name):
            return LimiterHandle(RateLimiter(settings.optimizer), meter, is_requested=True)

        async def generate_outputs():
            async with AsyncExitStack() as stack:
                pool = BackendPool(
                    settings, "tickets", ResponseCache({}), create_limiter_handle, stack
                )
                await pool.connect()
                assert pool.get_client("small", replica.url).info.url == replica.url
                models = [ChatModel(pool.get_client(name), name) for name in ("small", "large")]
                await asyncio.to_thread(running.close)
                return [await row.generate_text(make_messages("hi"), 5, budget) for row in models]

        assert asyncio.run(generate_outputs()) == ["small", "large"]
