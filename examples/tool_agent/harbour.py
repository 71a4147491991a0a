"""A harbour's log, questions about it, and the tool that searches it."""

import itertools
import random
import re
import signal

SHIPS = ["Albatross", "Bittern", "Cormorant", "Dunlin", "Egret", "Fulmar", "Gannet", "Heron", "Ibis", "Kestrel"]
CARGOES = ["barley", "cement", "coffee", "copper", "paper", "salt", "timber", "wool"]
PORTS = ["Bergen", "Cadiz", "Dakar", "Genoa", "Lagos", "Osaka", "Riga", "Santos"]
SECONDS = 2

_random = random.Random(0)
VISITS = [(_random.choice(SHIPS), _random.choice(CARGOES), _random.choice(PORTS)) for _ in range(4000)]
LOG = [f"The {ship} came in from {port} and unloaded {cargo} at the quay." for ship, cargo, port in VISITS]


def questions():
    return [
        {
            "prompt": [
                {"role": "system", "content": "Search the harbour's log. Then reply with the number alone."},
                {"role": "user", "content": f"How often did the {ship} bring {cargo} from {port}?"},
            ],
            "answer": VISITS.count((ship, cargo, port)),
        }
        for ship, cargo, port in itertools.product(SHIPS, CARGOES, PORTS)
    ]


def search(pattern: str) -> dict:
    """Counts the lines of the harbour's log that match a pattern, and shows the first three.

    Args:
        pattern: A Python regular expression.
    """
    # A careless pattern can take years. The model is told of the error, and may try another.
    previous = signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(SECONDS)
    try:
        lines = list(filter(re.compile(pattern).search, LOG))
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
    return {"count": len(lines), "first": lines[:3]}


def _give_up(number, frame):
    raise TimeoutError("the search took too long. Try a simpler pattern.")
