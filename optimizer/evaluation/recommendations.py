"""What an operator could do to improve a task, with the gain that a run measured for it."""

from dataclasses import dataclass
from typing import Literal

Action = Literal["share-examples", "stronger-writer", "more-labels"]

_MESSAGES: dict[Action, str] = {
    "share-examples": "Make examples shareable: about {points} points more.",
    "stronger-writer": (
        "Name a stronger model under [writer]: about {points} points more, if it writes as well as "
        "your users do."
    ),
    "more-labels": "Add about {label_count} labels: about {points} points more.",
}


@dataclass(frozen=True)
class Recommendation:
    action: Action
    gain: float
    label_count: int | None = None

    def to_json(self) -> dict[str, object]:
        """Return it as it is stored, and shown in the API's `advice`."""
        points = round(self.gain * 100)
        message = _MESSAGES[self.action].format(points=points, label_count=self.label_count)
        return {"action": self.action, "points": points, "message": message}
