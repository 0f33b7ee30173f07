from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.text.patterns import ANY_TEXT, extract_placeholders, matches_pattern
from optimizer.dataset.pattern_inference import infer_common_pattern

WORDS = ["the", "my", "a", "order", "is", "late", "why", "not", "text", "please", "it", "wrote"]
USERS = [str(number) for number in range(40)]


def make_sentences(seed):
    random = Random(seed)
    return [" ".join(random.choices(WORDS, k=random.randint(3, 12))) for _ in USERS]


@given(st.lists(st.text(), min_size=1, max_size=4), st.lists(st.text(), min_size=3, max_size=3))
def test_extracted_placeholders_reproduce_text(literals, values):
    def render_pattern(values):
        return literals[0] + "".join(
            value + literal for value, literal in zip(values, literals[1:], strict=False)
        )

    assert render_pattern(
        extract_placeholders(tuple(literals), render_pattern(values))
    ) == render_pattern(values)


@pytest.mark.parametrize(
    "template",
    ["Sort the text please.\nText: {}\nLabel:", "<doc>{}</doc> Who wrote it?", "请分类: {}"],
)
@given(st.integers(0, 10_000))
def test_inferred_pattern_equals_template(template, seed):
    texts = [template.format(sentence) for sentence in make_sentences(seed)]
    assert infer_common_pattern(texts, USERS) == tuple(template.split("{}"))


@pytest.mark.parametrize(
    ("current_date", "later_date"),
    [
        ("2031-05-03", "2032-11-20"),
        ("Saturday, May 3, 2031", "Monday, June 14, 2032"),
        ("03/05/2031 09:15", "20/11/2032 17:40"),
        ("3 mai 2031", "14 juin 2032"),
        ("Samstag, 3. Mai 2031", "Montag, 14. Juni 2032"),
        ("03-May-2031 (Sat) 09:15 EDT", "14-Jan-2032 (Wed) 10:00 EST"),
        ("20310503", "20320614"),
        ("2031年5月3日 星期六", "2032年6月14日 星期一"),
    ],
)
def test_date_common_to_all_requests_becomes_placeholder(current_date, later_date):
    pattern = infer_common_pattern([f"Today is {current_date}. Sort tickets."] * 40, USERS)
    assert matches_pattern(pattern, f"Today is {later_date}. Sort tickets.")
    assert not matches_pattern(pattern, f"Today is {current_date}. Write poems.")


def test_few_outliers_do_not_change_pattern():
    assert infer_common_pattern(["Say hello."] * 3 + ["Sort tickets."] * 37, USERS) == (
        "Sort tickets.",
    )


def test_text_specific_to_dominant_user_becomes_placeholder():
    texts = ["Sort tickets for Ann Lee"] * 38 + ["Sort tickets for Bo", "Sort tickets for Cy"]
    assert infer_common_pattern(texts, ["ann"] * 38 + ["bo", "cy"]) == ("Sort tickets for ", "")


def test_unrelated_texts_give_any_text_pattern():
    assert infer_common_pattern(make_sentences(0), USERS) == ANY_TEXT
