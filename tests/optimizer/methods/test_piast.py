import asyncio
import itertools
import math
import re
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import JSONResponse

from core.demonstration import Demonstration
from optimizer.methods.piast.algorithm import select_option
from optimizer.methods.piast.params import PiastParams
from optimizer.methods.piast.shapley import (
    Game,
    compute_leave_one_out_values,
    estimate_shapley_values,
)
from tests.support.fake_backend import (
    INSTRUCTION,
    TEAMS,
    answer_from_examples,
    get_demonstrations,
    is_generator_request,
    make_completion,
)
from tests.support.server import make_tickets

PLAYERS = tuple("abcd")
SUBSETS = [frozenset(c) for size in range(5) for c in itertools.combinations(PLAYERS, size)]


def make_game(value_function):
    async def evaluate_coalitions(coalitions):
        return list(map(value_function, coalitions))

    return Game(evaluate_coalitions)


def compute_exact_shapley_value(values, player):
    """Return the Shapley value of `player` by enumerating all subsets."""
    n = len(PLAYERS)
    return sum(
        (values[subset | {player}] - values[subset]) / (n * math.comb(n - 1, len(subset)))
        for subset in SUBSETS
        if player not in subset
    )


@given(st.lists(st.floats(0, 1), min_size=16, max_size=16))
def test_all_permutations_give_exact_shapley_values(subset_values):
    values = dict(zip(SUBSETS, subset_values, strict=True))
    game = make_game(lambda coalition: values[frozenset(coalition)])
    estimates = asyncio.run(estimate_shapley_values(game, itertools.permutations(PLAYERS)))
    assert estimates == pytest.approx(
        {player: compute_exact_shapley_value(values, player) for player in PLAYERS}
    )


def test_sampled_permutations_converge_and_evaluate_each_coalition_once():
    random, evaluated_coalitions = Random(0), []
    values = {subset: random.random() for subset in SUBSETS}
    game = make_game(
        lambda coalition: evaluated_coalitions.append(coalition) or values[frozenset(coalition)]
    )
    estimates = asyncio.run(
        estimate_shapley_values(game, (random.sample(PLAYERS, 4) for _ in range(4000)))
    )
    assert estimates == pytest.approx(
        {p: compute_exact_shapley_value(values, p) for p in PLAYERS}, abs=0.02
    )
    # Every ordered subset of four players, once each.
    assert len(evaluated_coalitions) == len(set(evaluated_coalitions)) == 65


def test_shapley_credits_redundant_players_that_leave_one_out_scores_zero():
    game = make_game(
        lambda coalition: 0.8 * bool({"a", "b"} & set(coalition)) + 0.1 * ("c" in coalition)
    )
    shapley_values = asyncio.run(estimate_shapley_values(game, itertools.permutations("abc")))
    assert shapley_values == pytest.approx({"a": 0.4, "b": 0.4, "c": 0.1})
    assert asyncio.run(compute_leave_one_out_values(game, tuple("abc"))) == pytest.approx(
        {"a": 0, "b": 0, "c": 0.1}
    )


KEPT, POOR, BEST = (Demonstration(name, "label") for name in ("kept", "poor", "best"))


@pytest.mark.parametrize(
    ("replace_gain", "drop_gain", "expected"),
    [
        (0.2, 0.1, (KEPT, BEST)),
        (0, 0, (KEPT, BEST)),
        (0.1, 0.2, (KEPT,)),
        (-0.1, 0, (KEPT,)),
        (-0.1, -0.2, None),
    ],
    ids=["replace", "tie-replaces", "drop", "tie-with-keep-drops", "keep"],
)
def test_select_option_returns_highest_gain(replace_gain, drop_gain, expected):
    gains = {(KEPT, POOR): -0.5, (KEPT, BEST): replace_gain, (KEPT,): drop_gain}

    async def estimate_gains(options, _case_count):
        return [gains[option] for option in options]

    assert asyncio.run(select_option(estimate_gains, list(gains), 4, 48)) == expected


def test_option_that_leads_only_on_first_cases_is_rejected():
    async def estimate_gains(options, case_count):
        return [0.25 if option == (POOR,) and case_count < 48 else -0.1 for option in options]

    assert asyncio.run(select_option(estimate_gains, [(KEPT,), (POOR,)], 4, 48)) is None


@given(st.integers(100, 200_000))
def test_scaled_params_fit_call_limit_and_never_increase(max_calls):
    def count_calls(params):
        return params.estimate_work(16, 500, lambda case_count: case_count // 4)[1]

    requested = PiastParams()
    scaled = requested.scale_down(lambda params: count_calls(params) <= max_calls)
    assert count_calls(scaled) <= max_calls
    assert all(value <= getattr(requested, name) for name, value in scaled)
    assert (scaled == requested) == (max_calls >= count_calls(requested))


def respond_with_label_bias(body):
    """Favor billing so strongly that no single edit of a balanced block changes an output."""
    if is_generator_request(body):
        return answer_from_examples(body)
    outputs = [output for _, output in get_demonstrations(body)]
    text = body["messages"][-1]["content"]
    weights = {
        team: math.exp(outputs.count(team) + 2 * (team in text) + 4.5 * (team == "billing"))
        for team in TEAMS
    }
    output = max(weights, key=weights.get)
    completion = make_completion({"role": "assistant", "content": output})
    if body.get("logprobs"):
        top_logprobs = [
            {"token": team, "logprob": math.log(weight / sum(weights.values()))}
            for team, weight in weights.items()
        ]
        token = {"token": output, "top_logprobs": top_logprobs}
        completion["choices"][0]["logprobs"] = {"content": [token]}
    return JSONResponse(completion)


def test_iterations_remove_label_bias_that_accuracy_does_not_show(backend, task):
    backend.respond = respond_with_label_bias
    task.update_settings(instruction=INSTRUCTION)
    task.upload_examples(make_tickets(60))
    params = {"examples": 9, "subsample": 12, "iterations": 4, "candidates": 3, "permutations": 1}
    run = task.run_to_completion(params=params)
    assert (run["status"], run["score"]) == ("promoted", 1)


def test_improver_reads_present_examples_of_its_label(backend, task):
    task.update_settings(instruction=INSTRUCTION)
    task.upload_examples(make_tickets(40), shareable=True)
    task.run_to_completion(params={"examples": 9, "iterations": 1, "subsample": 6})
    bodies = (call.body for call in backend.chat_requests)
    prompts = [body["messages"][-1]["content"] for body in bodies if is_generator_request(body)]
    plan = [dict(re.findall(r"^(Topic|Length|Answer): (.*)$", text, re.M)) for text in prompts[:9]]
    assert len({item["Topic"] for item in plan}) == 9
    assert len({(item["Answer"], item["Length"]) for item in plan}) == 9
    assert len(prompts) == 19
    for prompt in prompts[9:]:
        label = re.search(r"^Answer: (.*)$", prompt, re.M)[1]
        assert re.findall(r"^- made-up note \d+ on (.*)$", prompt, re.M) == [label] * 3
    assert "secret" not in backend.generator_prompts
