"""Files of evaluation and fine-tuning tools are read as what they mean, or get a message."""

import json

import pytest

from tests.support.fake_backend import INSTRUCTION
from tests.support.server import get_error_message, make_user_message

QUESTION = "Where is my parcel?"
USER = make_user_message(QUESTION)
RIGHT, WRONG = ({"role": "assistant", "content": text} for text in ("shipping", "billing"))


def upload_file(task, content, **params):
    text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    return task.api.post(f"{task.path}/examples", content=text, params=params)


def list_pairs(task):
    return [(row["input"], row["output"]) for row in task.list_items("examples")]


@pytest.mark.parametrize(
    "content",
    [
        [{"prompt": [USER], "completion": [RIGHT]}],
        [{"prompt": QUESTION, "completion": [RIGHT]}],
        [{"prompt": [USER], "chosen": [RIGHT], "rejected": [WRONG]}],
        [{"chosen": [USER, RIGHT], "rejected": [USER, WRONG]}],
        [{"prompt": QUESTION, "completion": "shipping", "label": True}],
        [
            {
                "input": {"messages": [USER]},
                "preferred_output": [RIGHT],
                "non_preferred_output": [WRONG],
            }
        ],
        [{"input": [USER], "ideal": ["shipping", "delivery"]}],
        [{"input": QUESTION, "output": "billing", "expected": "shipping", "pass": False}],
        [{"messages": [USER], "expected_output": "shipping"}],
        [{"item": {"question": QUESTION, "correct_answer": "shipping"}}],
        [{"inputs": {"ticket": QUESTION}, "outputs": {"team": "shipping"}}],
        [{"vars": {"query": QUESTION}, "assert": [{"type": "equals", "value": "shipping"}]}],
        [{"user_input": QUESTION, "response": "billing", "reference": "shipping"}],
        [
            {
                "conversations": [
                    {"from": "human", "value": QUESTION},
                    {"from": "gpt", "value": "shipping"},
                ]
            }
        ],
        [
            {
                "contents": [
                    {"role": "user", "parts": [{"text": QUESTION}]},
                    {"role": "model", "parts": [{"text": "shipping"}]},
                ]
            }
        ],
        [{"instruction": QUESTION, "input": "", "output": "shipping"}],
        [{"instruction": INSTRUCTION, "input": QUESTION, "output": "shipping"}],
        [{"text": QUESTION, "accept": ["shipping"], "answer": "accept"}],
        [
            {
                "data": {"text": QUESTION},
                "annotations": [{"result": [{"value": {"choices": ["shipping"]}}]}],
            }
        ],
        [{"ticket": 1041, "subject": QUESTION, "category": "shipping"}],
        [{"messages": [USER, WRONG], "expected": "shipping"}],
        [{"request": {"messages": [USER]}, "response": {"choices": [{"message": RIGHT}]}}],
        [{"prompt": [["human", QUESTION]], "completion": [{"type": "text", "text": "shipping"}]}],
        [{"inputs": {"query": QUESTION}, "expectations": {"expected_response": "shipping"}}],
        [{"text": QUESTION, "label": "shipping", "data": {"text": "a", "label": "b"}}],
        [{"input": QUESTION, "output": "shipping", "loss": 0.0, "gold": True}],
        f"input,output,true_label\n{QUESTION},billing,shipping",
        f"text,label,corrected_label\n{QUESTION},shipping,",
        f"text,label,prediction,correct\n{QUESTION},shipping,billing,no",
        f"prompt,chosen,rejected\n{QUESTION},shipping,yes",
        f'prompt,completion\n"{[USER]}",shipping',
        f"query,__expected\n{QUESTION},equals: shipping",
        f"Ticket,Subject,Category\nT-1041,{QUESTION},shipping",
        f"Here is the file:\n\n```csv\ninput,output\n{QUESTION},shipping\n```\nAnything else?",
        f"| input | output |\n|:---|---:|\n| {QUESTION} | shipping |",
        'prompt,completion\n"{}",shipping'.format(json.dumps([USER]).replace('"', '""')),
    ],
    ids=lambda content: str(content)[:40],
)
def test_wrapper_is_read_as_what_it_means(task, content):
    upload_file(task, content).raise_for_status()
    assert list_pairs(task) == [(QUESTION, "shipping")]


@pytest.mark.parametrize(
    "bad_row",
    [
        {"messages": [make_user_message("Hi"), WRONG | {"weight": 0}]},
        {
            "conversations": [
                {"from": "human", "value": "Hi"},
                {"from": "gpt", "value": "a", "train": False},
            ]
        },
        {"prompt": "Hi", "completion": "billing", "label": False},
        {"input": "Hi", "output": "billing", "is_correct": "No"},
        {"input": "Hi", "output": "billing", "score": 0},
        {"input": "Hi", "expected_output": "billing", "status": "ARCHIVED"},
        {"text": "Hi", "label": "billing", "answer": "reject"},
        {"text": "Hi", "answer": "ignore", "_task_hash": 1},
        {"text": "Hi", "label": "billing", "correct": "❌"},
        {"input": "Hi", "output": "billing", "verdict": "Incorrect"},
        {"input": "Hi", "output": "billing", "feedback": {"score": 0}},
    ],
    ids=str,
)
def test_row_that_is_marked_as_bad_is_left_out(task, bad_row):
    result = upload_file(task, [{"messages": [USER, RIGHT | {"weight": 1}]}, bad_row]).json()
    assert list_pairs(task) == [(QUESTION, "shipping")]
    assert "1 rows were left out" in result["warnings"][0]


def test_entity_is_no_chat_message_and_unread_reference_gets_a_warning(task):
    row = {"input": "X5", "output": {"type": "model", "value": "X5"}, "reference": "a"}
    assert "'reference'" in upload_file(task, [row]).json()["warnings"][0]
    assert list_pairs(task) == [("X5", '{"type":"model","value":"X5"}')]


def test_table_can_mark_rows_as_bad_or_private(task):
    upload_file(task, "text,label,exclude,shareable\na,x,,\nb,y,yes,\nc,z,no,no", shareable=True)
    assert [(row["input"], row["shareable"]) for row in task.list_items("examples")] == [
        ("a", True),
        ("c", False),
    ]


@pytest.mark.parametrize(
    "content",
    [
        [
            {"instruction": "Translate.", "input": "Hund", "output": "dog"},
            {"instruction": "Count.", "input": "Hund", "output": "4"},
        ],
        "instruction,input,output\nTranslate.,Hund,dog\nCount.,Hund,4",
    ],
)
def test_instruction_that_varies_is_part_of_the_input(task, content):
    upload_file(task, content)
    assert list_pairs(task) == [("Translate.\n\nHund", "dog"), ("Count.\n\nHund", "4")]


def test_lists_become_plain_text_where_the_outputs_are(task):
    task.send_chat()
    task.wait_for_completions()
    rows = [
        {"input": f"row {n}", "output": tags}
        for n, tags in enumerate([["shipping"], [], ["a", "b"]])
    ]
    assert "1 empty ones were left out" in upload_file(task, rows).json()["warnings"][0]
    assert list_pairs(task) == [("row 0", "shipping"), ("row 2", "a, b")]


def test_python_literal_becomes_json_where_the_outputs_are(task, backend):
    backend.respond = lambda _: '{"item": "pan"}'
    task.send_chat()
    task.wait_for_completions()
    result = upload_file(task, "input,output\nA kettle,\"{'item': 'kettle', 'new': True}\"").json()
    assert "Python literal" in result["warnings"][0]
    assert list_pairs(task) == [("A kettle", '{"item": "kettle", "new": true}')]
    assert "outputs are JSON" in upload_file(task, "input,output\nA pan,pan").json()["warnings"][0]


def test_placeholder_labels_are_refused_and_punctuation_is_unified(task):
    assert "Every label is '-1'" in get_error_message(
        upload_file(task, "text,label\na,-1\nb,-1"), 400
    )
    result = upload_file(task, "text,label\na,billing\nb,billing.\nc,C\nd,C++\ne,billing").json()
    assert "'billing.' was stored as 'billing'" in result["warnings"][0]
    assert [output for _, output in list_pairs(task)] == [
        "billing",
        "billing",
        "C",
        "C++",
        "billing",
    ]


def test_identifier_column_is_refused_if_several_could_be_the_input(task):
    response = upload_file(
        task, "Ticket,Subject,Agent note,Category\n7,Lost parcel,Called back,shipping"
    )
    assert "'Ticket' holds identifiers" in get_error_message(response, 400)


def test_dry_run_shows_columns_and_rows_and_stores_nothing(task):
    assert upload_file(task, f"Id,Question,Intent\n1,{QUESTION},shipping", dry_run=True).json() == {
        "added": 1,
        "updated": 0,
        "unchanged": 0,
        "dry_run": True,
        "columns": {"input": "Question", "output": "Intent"},
        "rows": [{"input": QUESTION, "output": "shipping"}],
    }
    assert task.api.get(task.path).status_code == 404
