import json

from hypothesis import given, settings
from hypothesis import strategies as st

from optimizer.evaluation.value_masking import build_placeholder_demonstrations

KEYS = st.sampled_from(["name", "arguments", "parameters", "items"])
VALUES = st.recursive(
    st.sampled_from(["Quimby", 40404, 40404.5, True, None]),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(KEYS, children),
    max_leaves=8,
)


@settings(max_examples=60)
@given(st.dictionaries(KEYS, VALUES, min_size=1), st.sampled_from(["{}", "```json\n{}\n```"]))
def test_placeholder_demonstration_keeps_keys_and_no_value(value, template):
    resembles_tool_call = {"name": "Quimby", "arguments": value}
    for draft in (value, resembles_tool_call):
        (row,) = build_placeholder_demonstrations([template.format(json.dumps(draft))])
        assert not any(text in row.input + row.output for text in ("Quimby", "40404"))
        assert list(json.loads(row.output.strip("`json\n"))) == list(draft)
