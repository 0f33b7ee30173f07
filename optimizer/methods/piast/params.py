"""The parameters of PIAST, and their reduction to fit a token budget."""

from collections.abc import Callable
from typing import Literal

from pydantic import Field

from optimizer.methods.base import MethodParams

RACE_REDUCTION_FACTOR = 3
"""Each rung of an iteration's race has this many times fewer options, and more cases."""

# (parameter, maximum) pairs, applied in order until the search fits the budget. An iteration
# changes one example, so iterations get cheaper before they get few. `examples` is never reduced,
# because it determines the size of the prompt block that the user asked for.
_REDUCTION_STEPS = (
    ("permutations", 3),
    ("iterations", 15),
    ("subsample", 70),
    ("candidates", 10),
    ("permutations", 2),
    ("permutations", 1),
    ("iterations", 10),
    ("replay", 2),
    ("subsample", 48),
    ("candidates", 6),
    ("iterations", 4),
    ("subsample", 32),
    ("candidates", 4),
    ("iterations", 2),
    ("subsample", 24),
    ("iterations", 1),
    ("subsample", 16),
    ("candidates", 2),
    ("subsample", 8),
)
# Beside the replacements, an iteration evaluates up to this many removals and coalitions.
_OTHER_OPTION_COUNT = 3
# Generating an example costs about as much as this many evaluation calls.
_CALLS_PER_GENERATED_EXAMPLE = 2


class PiastParams(MethodParams):
    """The parameters k, s, I, m, r and P of the PIAST paper, with its values as defaults."""

    examples: int = Field(16, ge=1, le=256)
    """The search starts by generating this many examples."""
    subsample: int = Field(70, ge=1, le=10_000)
    """Each iteration samples this many training examples."""
    iterations: int = Field(15, ge=0, le=10_000)
    """The search runs this many iterations. 0 gives the paper's variant I, and 150 variant E."""
    candidates: int = Field(10, ge=1, le=256)
    """Each iteration evaluates this many replacements for the least useful example."""
    replay: int = Field(5, ge=0, le=10_000)
    """This many examples of each subsample are reused in all later iterations."""
    permutations: int = Field(3, ge=1, le=1000)
    """Shapley values are estimated from this many random permutations."""
    oracle: Literal["shapley", "leave-one-out"] = "shapley"
    """This estimator finds the least useful example. `leave-one-out` is the paper's variant LOO."""

    def estimate_work(
        self, example_count: int, training_size: int, get_probe_count: Callable[[int], int]
    ) -> tuple[int, int]:
        """Estimate the uncached blocks and the model calls of the search loop."""
        # The coalitions of a permutation extend each other, so together they are one new block.
        is_shapley = self.oracle == "shapley"
        coalition_count = example_count * (self.permutations if is_shapley else 1)
        option_count = self.candidates + _OTHER_OPTION_COUNT
        block_count = option_count + (self.permutations if is_shapley else example_count)
        call_count = 0
        for iteration in range(self.iterations):
            case_count = min(self.subsample + self.replay * iteration, training_size)
            # The race's later rungs cost about as much as its first. The incumbent and the winner
            # are evaluated on all cases.
            call_count += (coalition_count + 2 * option_count) * get_probe_count(case_count)
            call_count += 2 * case_count + self.candidates * _CALLS_PER_GENERATED_EXAMPLE
        return block_count * self.iterations, call_count

    def scale_down(self, fits_budget: Callable[["PiastParams"], bool]) -> "PiastParams":
        """Apply `_REDUCTION_STEPS` until `fits_budget` accepts the result or no step is left."""
        params = self
        for name, maximum in _REDUCTION_STEPS:
            if fits_budget(params):
                break
            params = params.model_copy(update={name: min(getattr(params, name), maximum)})
        return params

    def describe_changes(self, requested: "PiastParams") -> str:
        """Describe how an iteration differs from `requested`, as in "subsample 70 to 48"."""
        changed = [
            (name, value)
            for name, value in self
            if name != "iterations" and value != getattr(requested, name)
        ]
        return ", ".join(f"{name} {getattr(requested, name)} to {value}" for name, value in changed)
