"""A typical client application: the OpenAI SDK with a task in its base URL, plus feedback."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import httpx
from openai import DefaultHttpxClient, OpenAI

from optimizer.scorers.base import ScorerInput
from optimizer.scorers.exact_match import score_exact_match
from shotcaller.client.api_client import UNFINISHED_STATUSES

LabelledRow = dict[str, str]


@dataclass(frozen=True)
class Prediction:
    id: str
    text: str
    expected: str

    @property
    def is_correct(self) -> bool:
        return bool(score_exact_match(ScorerInput("", self.text, (self.expected,))))


class SampleApp:
    def __init__(self, api: httpx.Client, task: str, instruction: str, max_tokens: int) -> None:
        self._api, self._task_path = api, f"/v1/tasks/{task}"
        self._instruction, self._max_tokens = instruction, max_tokens
        self._openai_client = OpenAI(
            base_url=str(api.base_url.join(f"/tasks/{task}/v1")),
            api_key="unused",
            http_client=DefaultHttpxClient(trust_env=False),
        )
        self._model = self._openai_client.models.list().data[0].id

    def send_request(self, row: LabelledRow, *, is_logged: bool = True) -> Prediction:
        completion = self._openai_client.chat.completions.create(
            model=self._model,
            messages=[
                {"role": "system", "content": self._instruction},
                {"role": "user", "content": row["input"]},
            ],
            temperature=0,
            max_tokens=self._max_tokens,
            extra_headers={} if is_logged else {"X-Shotcaller-Log": "false"},
        )
        return Prediction(completion.id, completion.choices[0].message.content or "", row["output"])

    def send_feedback(self, predictions: Sequence[Prediction]) -> None:
        feedback = [
            {"completion_id": prediction.id, "output": prediction.expected}
            for prediction in predictions
        ]
        self._api.post("/v1/feedback", json=feedback).raise_for_status()

    def poll_run(self) -> Iterator[dict[str, Any]]:
        """Yield the task's latest run twice a second, from its creation until it finishes."""
        while True:
            for run in self._list_items("runs")[:1]:
                if run["status"] not in UNFINISHED_STATUSES:
                    # Relays poll for new versions twice a second, so wait until they have it.
                    time.sleep(1)
                    yield run
                    return
                yield run
            time.sleep(0.5)

    def get_version(self, number: int) -> Any:
        return self._list_items("versions")[number - 1]

    def _list_items(self, collection: str) -> Any:
        return self._api.get(f"{self._task_path}/{collection}").raise_for_status().json()["data"]
