"""The response schema and the tools of an application that takes orders."""

import json

ORDER_SCHEMA = {
    "type": "object",
    "properties": {"item": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["item", "count"],
}
ORDER_FORMAT = {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER_SCHEMA}}
ORDER_TOOLS = [
    {"type": "function", "function": {"name": "add_order", "parameters": ORDER_SCHEMA}},
]


def make_order_call_message(count):
    function = {"name": "add_order", "arguments": json.dumps({"item": "kettle", "count": count})}
    calls = [{"id": "call00001", "type": "function", "function": function}]
    return {"role": "assistant", "content": None, "tool_calls": calls}
