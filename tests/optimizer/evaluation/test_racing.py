import asyncio
from random import Random

from core.demonstration import Demonstration
from core.prompt.block import PromptBlock
from optimizer.evaluation.attribution import estimate_contributions
from optimizer.evaluation.racing import run_race

CASES = range(150)


class ScoreMatrix:
    def __init__(self, accuracies, random):
        self.blocks = [PromptBlock().with_instruction(str(n)) for n in range(len(accuracies))]
        self.scores = {
            block: [float(random.random() < accuracy) for _ in CASES]
            for block, accuracy in zip(self.blocks, accuracies, strict=True)
        }
        self.evaluated_pairs = set()

    async def evaluate(self, block, cases, budget=None):
        self.evaluated_pairs |= {(block, case) for case in cases}
        return self.get_cached(block, cases)

    def get_cached(self, block, cases):
        return {
            case: self.scores[block][case]
            for case in cases
            if (block, case) in self.evaluated_pairs
        }

    def get_block_limit(self, _case_count):
        return 2

    def get_cost_penalty(self, block):
        return 0

    async def find_winner(self):
        return [leader async for leader in run_race(self, self.blocks, CASES, budget=None)][-1]


def test_race_finds_clear_winner_with_third_of_evaluations():
    matrices = [ScoreMatrix([0.4] * 7 + [0.7], Random(seed)) for seed in range(100)]
    win_count = sum(asyncio.run(matrix.find_winner()) == matrix.blocks[-1] for matrix in matrices)
    assert win_count >= 90
    assert sum(len(matrix.evaluated_pairs) for matrix in matrices) < 100 * 8 * len(CASES) / 3


def test_early_wins_do_not_replace_incumbent_with_better_cached_scores():
    matrix = ScoreMatrix([0.7, 0.3], Random(0))
    incumbent, candidate = matrix.blocks
    matrix.scores[incumbent][:16], matrix.scores[candidate][:16] = [0] * 16, [1] * 16
    asyncio.run(matrix.evaluate(incumbent, CASES))
    assert asyncio.run(matrix.find_winner()) == incumbent


def test_contributions_are_estimated_from_blocks_scored_on_different_cases():
    random, demonstrations = Random(0), [Demonstration(str(n), "") for n in range(12)]
    results = {}
    for _ in range(30):
        block = PromptBlock.from_demonstrations(random.sample(demonstrations, 6))
        accuracy = (
            0.5
            + 0.2 * (demonstrations[0] in block.demonstrations)
            - 0.2 * (demonstrations[1] in block.demonstrations)
        )
        cases = CASES[: random.choice([16, 64, 128])]
        results[block] = {case: float(random.random() < accuracy) for case in cases}
    ranked = sorted(demonstrations, key=estimate_contributions(results).__getitem__)
    assert (ranked[0], ranked[-1]) == (demonstrations[1], demonstrations[0])
