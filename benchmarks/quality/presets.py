"""Dataset sizes, limits and method parameters for each benchmark configuration."""

from dataclasses import dataclass, field

SECONDS_PER_DAY = 24 * 3600


@dataclass(frozen=True)
class Preset:
    labels: int
    test_rows: int
    time_limit_seconds: int
    budget_tokens: int
    params: dict = field(default_factory=dict)
    """Parameters by method name. An omitted parameter has the value from the method's paper."""


PRESETS = {
    # Half of the labels are held out, so PIAST searches on 500 labels and adv-ICL on 100.
    "piast-paper": Preset(1000, 1000, SECONDS_PER_DAY, 10**10),
    "adv-icl-paper": Preset(200, 1000, SECONDS_PER_DAY, 10**10, {"adv-icl": {"examples": 3}}),
    # Shotcaller's default time limit and token budget.
    "comparison": Preset(300, 200, 600, 3_000_000),
    "small": Preset(
        labels=100,
        test_rows=100,
        time_limit_seconds=120,
        budget_tokens=3_000_000,
        params={"adv-icl": {"iterations": 1, "samples": 4, "rewrites": 2}},
    ),
}
