"""Ticket routing without a system prompt: the instruction is a template around the ticket."""

TEMPLATE = (
    "Which desk should take this ticket: accounts, devices, network or rooms?\n\n"
    "Ticket: {}\n\nAnswer with the desk's name only."
)
PROBLEMS = {
    "accounts": [
        *("my password has expired", "I am locked out after three wrong tries"),
        *("the sign-in code never reaches my phone", "I have no permission for the payroll folder"),
        *(
            "our new intern has no login",
            "my user name is misspelt",
            "I forgot my PIN for the portal",
        ),
        *("a colleague who left can still sign in", "I need admin rights for the wiki"),
    ],
    "devices": [
        *("my laptop will not charge", "the printer jams on every page", "my screen flickers"),
        *("two keys on my keyboard are stuck", "the headset has no sound on the left"),
        *("my mouse is dead", "the tablet's glass is cracked", "the fan in my computer rattles"),
        "the scanner leaves a black stripe",
    ],
    "network": [
        *("the wifi drops every few minutes", "the VPN will not connect", "downloads crawl"),
        *("no website loads", "the firewall blocks our supplier's site", "guests get no internet"),
        *("calls freeze because the connection is poor", "the wall socket gives no IP address"),
        "the intranet times out",
    ],
    "rooms": [
        *("the heating is off in our office", "a window does not close", "the kitchen tap leaks"),
        *("we need ten more chairs for the workshop", "the ceiling light hums"),
        *("the meeting room is booked twice", "the carpet is wet", "the lift is stuck"),
        "the bins have not been emptied",
    ],
}
PREFIXES = ("Hello, {}.", "Since this morning {}.", "Urgent: {}!", "Once again {}.", "FYI {}")
SUFFIXES = ("", " Please help.", " Thanks.", " I am on floor {}.", " Call me on extension 4{}.")


def sample_request(random, is_test):
    """Return a request and its label. Test and training requests use disjoint `PROBLEMS`."""
    desk = random.choice(list(PROBLEMS))
    problem = random.choice(PROBLEMS[desk][6:] if is_test else PROBLEMS[desk][:6])
    suffix = random.choice(SUFFIXES).format(random.randint(1, 9))
    ticket = TEMPLATE.format(random.choice(PREFIXES).format(problem) + suffix)
    return {"messages": [{"role": "user", "content": ticket}], "max_tokens": 8}, desk


def is_correct(message, expected_desk):
    return message.content.strip(" .\n").lower() == expected_desk
