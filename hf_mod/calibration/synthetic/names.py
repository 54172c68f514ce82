"""Made-up names, numbers and identifiers. A model cannot know them, so it has to copy them."""

import string
from collections.abc import Callable
from random import Random

ONSETS = "b br ch d dr f g gr h j k kl l m n p pr qu r s sh st t th tr v w y z zh"
VOWELS = "a a e e i i o o u ai ea ou y"
ENDINGS = "ck l ld m n nd nt r rd rn s sk ss th v x"
FIRST_NAMES = "Ada Amir Anna Carlos Chen David Elena Fatima George Hana Ivan James Kofi Lucy Maria Noor Omar Priya Yuki"
MONTHS = "January February March April May June July August September October November December"
TRADES = "Works Institute Trust Press Foundry Shipping Laboratories Society Mills Railway Bank Observatory"
PLACES = "{}", "{}", "{}ton", "{}burg", "Port {}", "{} Falls", "North {}", "San {}", "{} Valley"


def word(rng: Random) -> str:
    syllables = (rng.choice(ONSETS.split()) + rng.choice(VOWELS.split()) for _ in range(rng.choice((1, 2, 2, 3))))
    return "".join(syllables) + rng.choice(ENDINGS.split())


def name(rng: Random) -> str:
    return word(rng).capitalize()


def first_name(rng: Random) -> str:
    return rng.choice(FIRST_NAMES.split()) if rng.random() < 0.6 else name(rng)


def code(rng: Random) -> str:
    alphabets = {"A": string.ascii_uppercase, "9": string.digits, "f": "0123456789abcdef"}
    shape = rng.choice(("AA-9999", "A99-AAA", "999-999-9999", "ffffffff", "AAA99999", "9A9A-99", "A-999/99"))
    return "".join(rng.choice(alphabets.get(symbol, symbol)) for symbol in shape)


MAKERS: dict[str, Callable[[Random], str]] = {
    "person": lambda rng: f"{first_name(rng)} {name(rng)}",
    "place": lambda rng: rng.choice(PLACES).format(name(rng)),
    "firm": lambda rng: f"{name(rng)} {rng.choice(TRADES.split())}",
    "name": name,
    "first": lambda rng: rng.choice(FIRST_NAMES.split()),
    "word": word,
    "year": lambda rng: str(rng.randint(1480, 2030)),
    "date": lambda rng: f"{rng.randint(1, 28)} {rng.choice(MONTHS.split())} {rng.randint(1850, 2030)}",
    "time": lambda rng: f"{rng.randint(0, 23):02}:{rng.randint(0, 59):02}",
    "count": lambda rng: str(rng.randint(3, 99)),
    "number": lambda rng: f"{rng.randint(100, 10 ** rng.randint(3, 6)):,}",
    "decimal": lambda rng: f"{rng.uniform(1, 99):.{rng.randint(1, 2)}f}",
    "code": code,
    "key": lambda rng: f"{word(rng)}_{word(rng)}",
    "email": lambda rng: f"{word(rng)}.{word(rng)}@example.org",
}


class Blanks(dict[str, str]):
    """For `str.format_map`. `{person}` is made up once and then kept, and `{person2}` is someone else."""

    def __init__(self, rng: Random) -> None:
        self.rng = rng

    def __missing__(self, blank: str) -> str:
        return self.setdefault(blank, MAKERS[blank.rstrip(string.digits)](self.rng))
