"""A streaming multi-turn chat. Simulated users rate short, complete responses positively."""

DISHES = (
    *("risotto", "lentil soup", "pancakes", "fish pie", "flatbread", "goulash", "apple cake"),
    *("fried rice", "pea soup", "lasagne", "scones", "curry", "omelette", "dumplings", "stew"),
)
QUESTIONS = (
    *("Can I freeze it?", "How long does it keep?", "What goes well with it?", "Is it hard?"),
    *("Which pan is best?", "Can I leave out the salt?", "How long will it take?"),
    *("How do I reheat it?", "Will children like it?", "Can I make it the day before?"),
)
OCCASIONS = ("tonight", "on Sunday", "for a party", "for lunch", "for my parents", "for two")
MAX_RESPONSE_WORDS = 25


def sample_request(random, is_test):
    dish = random.choice(DISHES[11:] if is_test else DISHES[:11])
    messages = [
        {"role": "system", "content": "You help home cooks in a recipe app."},
        {"role": "user", "content": f"I am making {dish} {random.choice(OCCASIONS)}."},
        {"role": "assistant", "content": "Good choice. What would you like to know?"},
        {"role": "user", "content": random.choice(QUESTIONS)},
    ]
    user_id = str(random.getrandbits(32))
    return {"messages": messages, "max_tokens": 48, "user": user_id, "stream": True}, None


def is_correct(message, _label):
    text = message.content.strip()
    return text.endswith((".", "!")) and len(text.split()) <= MAX_RESPONSE_WORDS
