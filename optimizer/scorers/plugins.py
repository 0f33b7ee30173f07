"""Operator-defined scorers. The API can select one by name, but cannot specify code to run."""

from importlib.metadata import EntryPoint, entry_points
from numbers import Real

from core.errors import RunError
from core.settings import Settings
from optimizer.scorers.base import ScoreFunction, ScorerInput

ENTRY_POINT_GROUP = "shotcaller.scorers"


def find_plugin_scorers(settings: Settings) -> dict[str, EntryPoint]:
    """Return the installed and the configured scorers by name. A configured one takes priority."""
    configured = [
        EntryPoint(name, path, ENTRY_POINT_GROUP) for name, path in settings.scorers.items()
    ]
    return {
        entry_point.name: entry_point
        for entry_point in (*entry_points(group=ENTRY_POINT_GROUP), *configured)
    }


def load_plugin_scorer(entry_point: EntryPoint) -> ScoreFunction:
    """Import a scorer and wrap it to return its highest score over the references."""
    try:
        function = entry_point.load()
    except Exception as error:
        raise RunError(f"The scorer {entry_point.name} cannot be loaded: {error!r}") from None

    def score_output(scorer_input: ScorerInput) -> float:
        try:
            scores = [
                function(scorer_input.input, scorer_input.output, reference)
                for reference in scorer_input.references
            ]
        except Exception as error:
            # The exception's message is omitted because it may contain user text.
            raise RunError(
                f"The scorer {entry_point.name} raised {type(error).__name__}."
            ) from None
        if not all(isinstance(score, Real) and 0 <= float(score) <= 1 for score in scores):
            raise RunError(f"The scorer {entry_point.name} must return a number from 0 to 1.")
        return float(max(scores))

    return score_output
