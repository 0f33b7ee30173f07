"""Order extraction with a JSON schema. The system prompt contains a date and a customer name."""

import json

SYSTEM_PROMPT_TEMPLATE = (
    "Today is {day} March 2027. You take orders for a garden centre, and are serving {name}. "
    "Extract the order. The product is singular and in lower case. Delivery is true unless the "
    "customer collects."
)
SCHEMA = {
    "type": "object",
    "properties": {
        "product": {"type": "string"},
        "quantity": {"type": "integer"},
        "delivery": {"type": "boolean"},
    },
    "required": ["product", "quantity", "delivery"],
    "additionalProperties": False,
}
PRODUCTS = (
    *("spade", "rake", "planter", "hose", "bench", "fern", "lantern", "wheelbarrow", "trowel"),
    *("sprinkler", "apple tree", "bird feeder", "ladder", "parasol", "bucket", "water butt"),
)
QUANTITY_PHRASES = {
    "two": 2,
    "three": 3,
    "a pair of": 2,
    "half a dozen": 6,
    "a dozen": 12,
    "7": 7,
    "20": 20,
}
INPUT_TEMPLATES = (
    "I'd like {} {}.",
    "Put me down for {} {}, please.",
    "Do you have {} {}? I'll take them.",
)
DELIVERY_PHRASES = {
    "": True,
    " Send them to my house.": True,
    " I have no car, so please bring them.": True,
    " I'll pick them up tomorrow.": False,
    " My son will come by for them.": False,
    " No need to ship anything.": False,
}


def sample_request(random, is_test):
    product = random.choice(PRODUCTS[11:] if is_test else PRODUCTS[:11])
    quantity_phrase = random.choice(list(QUANTITY_PHRASES))
    delivery_phrase = random.choice(list(DELIVERY_PHRASES))
    user_id = random.randrange(999)
    plural = product + ("es" if product.endswith("ch") else "s")
    system_prompt = SYSTEM_PROMPT_TEMPLATE.format(
        day=random.randint(1, 28), name=f"customer K{user_id}"
    )
    input_text = random.choice(INPUT_TEMPLATES).format(quantity_phrase, plural) + delivery_phrase
    request = {
        "messages": [
            {"role": "system", "content": system_prompt},
            {"role": "user", "content": input_text},
        ],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "order", "schema": SCHEMA},
        },
        "max_tokens": 48,
        "user": str(user_id),
    }
    return request, {
        "product": product,
        "quantity": QUANTITY_PHRASES[quantity_phrase],
        "delivery": DELIVERY_PHRASES[delivery_phrase],
    }


def is_correct(message, expected_order):
    try:
        return json.loads(message.content) == expected_order
    except ValueError:
        return False
