import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.demonstration import Demonstration
from core.prompt.block import PromptBlock
from core.prompt.serialization import deserialize_block, serialize_block
from core.protocol.chat_request import ChatRequest

texts = st.text(min_size=1, max_size=20)


def make_block(demonstrations, instruction, layout):
    return (
        PromptBlock(layout=layout).with_demonstrations(demonstrations).with_instruction(instruction)
    )


def inject_block(request, block):
    return block.inject_fragments(request, block.static_fragments)


blocks = st.builds(
    make_block,
    st.lists(st.builds(Demonstration, texts, texts), max_size=3).map(tuple),
    st.text(max_size=9),
    st.sampled_from(["turns", "inline"]),
)


@st.composite
def draw_conversation(draw):
    roles = draw(st.lists(st.sampled_from(["system", "developer"]), max_size=1))
    roles += ["user", "assistant"] * draw(st.integers(0, 2)) + ["user"]
    return [{"role": role, "content": draw(texts)} for role in roles]


def inject_into_messages(messages, block):
    return inject_block(ChatRequest.parse(json.dumps({"messages": messages}).encode()), block)


@given(draw_conversation(), blocks)
def test_injection_preserves_conversation_and_role_order(messages, block):
    result = json.loads(inject_into_messages(messages, block))["messages"]
    original_turns = [m for m in messages if m["role"] in ("user", "assistant")]
    turns = result if result[0]["role"] == "user" else result[1:]
    assert [m["role"] for m in turns] == ["user", "assistant"] * (len(turns) // 2) + ["user"]
    first, *others = turns[-len(original_turns) :]
    assert (first["content"].endswith(original_turns[0]["content"]), others) == (
        True,
        original_turns[1:],
    )
    if original_turns == messages:
        assert result[0]["role"] == "user"
    else:
        assert first == original_turns[0]
        assert result[0]["role"] == messages[0]["role"]
        assert result[0]["content"].startswith(messages[0]["content"])
    all_content = "".join(m["content"] for m in result)
    assert all(
        demonstration.input in all_content and demonstration.output in all_content
        for demonstration in block.demonstrations
    )


@given(blocks, texts)
def test_serialized_prefix_is_independent_of_user_input(block, text):
    def build_body(user_text):
        return inject_into_messages(
            [{"role": "system", "content": "Sort."}, {"role": "user", "content": user_text}], block
        )

    prefix, _, _ = build_body("MARK").rpartition(b"MARK")
    assert build_body(text).startswith(prefix)


def test_tool_call_shaped_output_is_plain_text_when_request_has_no_tools():
    block = PromptBlock.from_demonstrations([Demonstration("a", '{"name": "f", "arguments": {}}')])
    request = ChatRequest.from_messages([{"role": "user", "content": "b"}])
    for layout_variant in (block, PromptBlock(block.components, layout="inline")):
        body = inject_block(request.with_fields(tools=None), layout_variant)
        assert (b"tool_calls" in body, b"call the tool" in body) == (False, False)


@given(blocks)
def test_serialization_round_trips(block):
    assert deserialize_block(json.loads(json.dumps(serialize_block(block)))) == block


@pytest.mark.parametrize("key", ["components", "text", "demonstrations", "example_id"])
def test_unknown_stored_key_is_an_error_and_not_an_empty_block(key):
    block = make_block([Demonstration("a", "b")], "Be brief.", "turns")
    stored = json.dumps(serialize_block(block)).replace(f'"{key}"', '"renamed"')
    with pytest.raises(msgspec.ValidationError):
        deserialize_block(json.loads(stored))
