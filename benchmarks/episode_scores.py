"""Simulate A/B tests that have only episodes' scores.

The traffic split, the query that aggregates scores, and the sequential test are production code.
Every step has its episode's score, and failed episodes are longer, so counting steps would err.
"""

import argparse
import tempfile
from contextlib import closing
from random import Random

from sqlalchemy import insert

from core import ids
from core.prompt.block import EMPTY_BLOCK
from core.prompt.served_version import ServedVersion
from core.protocol.chat_request import ChatRequest
from optimizer.stats.paired_test import SignificanceTest
from optimizer.stats.sequential_test import SequentialTest
from proxy.relay.tags import Tags
from proxy.relay.traffic_split import TaskServingConfig
from store import completions, tasks
from store.database import Database
from store.tables import Completion

SUCCESS_RATE, TRUE_GAIN = 0.6, 0.15
MAX_EPISODES, EPISODES_PER_CHECK, AB_TESTS_PER_LIFETIME = 600, 30, 3
CONFIG = TaskServingConfig(candidate=ServedVersion(EMPTY_BLOCK, 1), ab_test_fraction=0.5)
REQUEST = ChatRequest.from_messages([{"role": "user", "content": "hello"}])


def simulate_episode(random, task_id, true_gain):
    """Return the column values of each step."""
    episode_id = str(random.random())
    arm, key = CONFIG.assign_arm(REQUEST, Tags(task_id, None, episode_id, None, True))
    is_success = random.random() < SUCCESS_RATE + true_gain * (arm == "trial")
    row = {"task_id": task_id, "created_at": 0, "status": "completed", "outputs": []}
    row |= {"arm": arm, "assignment_key": key, "score": float(is_success)}
    step_count = random.randint(1, 4 if is_success else 12)
    return [row | {"id": ids.generate_id(ids.COMPLETION_PREFIX)} for _ in range(step_count)]


def is_promoted(database, random, rejection_count, true_gain):
    test, task_id = SignificanceTest.from_rejection_count(rejection_count), str(random.random())
    with database.write() as session:
        tasks.get_or_create_task(session, task_id)
        for _ in range(MAX_EPISODES // EPISODES_PER_CHECK):
            episodes = [
                simulate_episode(random, task_id, true_gain) for _ in range(EPISODES_PER_CHECK)
            ]
            session.execute(insert(Completion), [step for steps in episodes for step in steps])
            arms = (
                completions.get_score_moments(session, task_id, 0, arm)
                for arm in ("trial", "control")
            )
            if decision := SequentialTest(*arms).decide(test):
                break
        session.rollback()
    return decision == "better"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lifetimes", type=int, default=200)
    lifetime_count, random = parser.parse_args().lifetimes, Random(0)
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Database(f"sqlite:///{directory}/episodes.db")) as database,
    ):
        database.migrate()
        false_count = sum(
            any(is_promoted(database, random, count, 0) for count in range(AB_TESTS_PER_LIFETIME))
            for _ in range(lifetime_count)
        )
        true_count = sum(is_promoted(database, random, 0, TRUE_GAIN) for _ in range(lifetime_count))
    print(f"False promotions: {false_count} of {lifetime_count} lifetimes")
    print(f"Promotions with a gain of {TRUE_GAIN:.0%}: {true_count} of {lifetime_count}")


if __name__ == "__main__":
    main()
