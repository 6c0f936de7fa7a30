"""This module generates a document of any length that holds one fact to retrieve."""

import random
from dataclasses import dataclass

_CREWS = ("The day crew", "The night crew", "The harbour master", "A visiting pilot", "The keeper")
_CHORES = ("painted", "inspected", "cleaned", "repaired", "measured", "photographed")
_THINGS = ("the north pier", "the fog bell", "the old crane", "the sea wall", "the pilot boat")
_WEATHER = ("in light rain", "before sunrise", "at low tide", "in thick fog", "after lunch")
_ROOMS = ("boathouse", "chart room", "lamp store", "radio hut", "sail loft", "tool shed")
_TOKENS_PER_ENTRY = 11  # an estimate for common tokenizers


@dataclass(frozen=True)
class Logbook:
    text: str
    question: str
    answer_start: str  # the words that lead up to the answer
    answer: str


def write(tokens: int, depth: float, seed: int) -> Logbook:
    """Write about `tokens` tokens, with the fact at `depth`: 0 is the start and 1 the end."""
    pick = random.Random(seed)
    entries = [
        " ".join(pick.choice(words) for words in (_CREWS, _CHORES, _THINGS, _WEATHER)) + "."
        for _ in range(tokens // _TOKENS_PER_ENTRY)
    ]
    room, code = pick.choice(_ROOMS), str(pick.randrange(10_000, 100_000))
    start = f"The door code for the {room} is"
    entries.insert(round(depth * len(entries)), f"{start} {code}.")
    return Logbook(" ".join(entries), f"What is the door code for the {room}?", start, code)
