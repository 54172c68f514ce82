"""Word problems with random numbers, and their worked solutions."""

from collections.abc import Callable
from fractions import Fraction
from math import lcm
from random import Random

from hf_mod.calibration.synthetic.names import MAKERS, first_name

Problem = tuple[str, str]
GOODS = "candles", "tickets", "bricks", "jars", "stamps", "seedlings", "notebooks", "tiles", "lamps", "loaves", "ropes"


def _stock(rng: Random) -> Problem:
    """A chain of changes, so that each step needs the one before."""
    who, goods, held = first_name(rng), rng.choice(GOODS), rng.randint(12, 240)
    story, steps = [f"{who} starts the week with {held} {goods}."], []
    for day in sorted(rng.sample(range(5), rng.randint(2, 4))):
        when = "On " + ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")[day]
        boxes, each, gone = rng.randint(2, 9), rng.randint(3, 24), rng.randint(1, max(1, held // 2))
        changes = [
            (f"{boxes} boxes of {each} arrive", f"{held} + {boxes} * {each}", held + boxes * each),
            (f"{first_name(rng)} takes {gone} of them", f"{held} - {gone}", held - gone),
            (f"{who} makes another {each}", f"{held} + {each}", held + each),
            ("a delivery doubles the stock", f"2 * {held}", 2 * held),
        ]
        if held % 2 == 0:
            changes.append(("half of them are sold", f"{held} / 2", held // 2))
        event, sum_, held = rng.choice(changes)
        story.append(f"{when}, {event}.")
        steps.append(f"{when} the stock becomes {sum_} = {held}.")
    return " ".join([*story, f"How many {goods} are there now?"]), "\n".join([*steps, f"So there are {held} {goods}."])


def _bill(rng: Random) -> Problem:
    who, (one, other) = first_name(rng), rng.sample(GOODS, 2)
    a, b, x, y = (rng.randint(2, 19) for _ in range(4))
    total = a * x + b * y
    paid = (total // 50 + 1) * 50
    return (
        f"{who} buys {a} {one} at ${x} each and {b} {other} at ${y} each, and hands over ${paid}. Find the change.",
        f"The {one} cost {a} x {x} = ${a * x}, and the {other} cost {b} x {y} = ${b * y}.\n"
        f"Together that is {a * x} + {b * y} = ${total}.\nThe change is {paid} - {total} = ${paid - total}.",
    )


def _journey(rng: Random) -> Problem:
    start, end = MAKERS["place"](rng), MAKERS["place"](rng)
    fast, slow, hours = rng.randint(50, 120), rng.randint(12, 49), rng.randint(2, 9)
    gap = (fast + slow) * hours
    return (
        f"{start} and {end} lie {gap} km apart. A van leaves {start} at {fast} km/h just as a tractor leaves {end} "
        f"at {slow} km/h. How far from {end} do they meet?",
        f"They close the gap at {fast} + {slow} = {fast + slow} km/h, so they meet after {gap} / {fast + slow} = "
        f"{hours} hours. By then the tractor has gone {slow} * {hours} = {slow * hours} km.",
    )


def _discount(rng: Random) -> Problem:
    goods, price, percent, fee = rng.choice(GOODS), 20 * rng.randint(2, 90), 5 * rng.randint(1, 12), rng.randint(3, 40)
    off = price * percent // 100
    return (
        f"A crate of {goods} is listed at {price} euros. The seller takes {percent}% off, and then adds {fee} euros "
        "for delivery. What is the final price?",
        f"1. The discount is {price} * {percent}/100 = {off} euros.\n2. That leaves {price} - {off} = {price - off}."
        f"\n3. With delivery, it is {price - off} + {fee} = {price - off + fee} euros.",
    )


def _wages(rng: Random) -> Problem:
    who, rate, hours, days, weeks = (
        first_name(rng),
        *(rng.randint(*span) for span in ((9, 40), (3, 9), (2, 6), (2, 12))),
    )
    daily = rate * hours
    return (
        f"{who} is paid ${rate} an hour, and works {hours} hours a day on {days} days of the week. "
        f"What does {who} earn in {weeks} weeks?",
        f"A day brings {rate}*{hours}={daily} dollars.\nA week brings {daily}*{days}={daily * days} dollars.\n"
        f"In {weeks} weeks, {who} earns {daily * days}*{weeks}={daily * days * weeks} dollars.",
    )


def _shares(rng: Random) -> Problem:
    one, other, goods = first_name(rng), MAKERS["name"](rng), rng.choice(GOODS)
    times, less, extra = rng.randint(2, 6), rng.randint(4, 60), rng.randint(2, 30)
    total = less * (times + 1) + extra
    return (
        f"{one} owns {extra} more than {times} times as many {goods} as {other}. Between them they own {total}. "
        f"How many are {one}'s?",
        f"Let n be the number that {other} owns. Then n + ({times}n + {extra}) = {total}, so {times + 1}n = "
        f"{total - extra} and n = {less}. {one} owns {total} - {less} = {total - less} {goods}.",
    )


def _mean(rng: Random) -> Problem:
    values = [rng.randint(10, 99) for _ in range(rng.choice((4, 5)))]
    total, count = sum(values), len(values)
    return (
        f"A gauge at {MAKERS['place'](rng)} read {', '.join(map(str, values))} mm. Give the mean and the range.",
        f"The sum is {' + '.join(map(str, values))} = {total}, so the mean is {total} / {count} = {total / count:g} mm."
        f" The range is {max(values)} - {min(values)} = {max(values) - min(values)} mm.",
    )


def _fractions(rng: Random) -> Problem:
    p, q = rng.sample(range(3, 13), 2)
    a, b, common = rng.randint(1, p - 1), rng.randint(1, q - 1), lcm(p, q)
    return (
        rf"Work out $\frac{{{a}}}{{{p}}} + \frac{{{b}}}{{{q}}}$ in lowest terms.",
        rf"The least common denominator is {common}. The sum is $\frac{{{a * common // p} + {b * common // q}}}"
        rf"{{{common}}}$, which is ${Fraction(a, p) + Fraction(b, q)}$.",
    )


def _quadratic(rng: Random) -> Problem:
    x, (a, b) = rng.choice("xyzt"), rng.sample(range(1, 16), 2)
    return (
        f"Solve {x}^2 - {a + b}{x} + {a * b} = 0.",
        f"We need two numbers with the sum {a + b} and the product {a * b}. They are {a} and {b}, so "
        f"({x} - {a})({x} - {b}) = 0. Hence {x} = {a} or {x} = {b}.",
    )


def _field(rng: Random) -> Problem:
    long, wide, cost = rng.randint(20, 90), rng.randint(5, 19), rng.randint(2, 15)
    edge = 2 * (long + wide)
    return (
        f"A field is {wide} m wide and covers {long * wide} square metres. What does a fence around it cost, "
        f"at {cost} pounds a metre?",
        f"Its length is {long * wide} / {wide} = {long} m.\nIts perimeter is 2 * ({long} + {wide}) = {edge} m.\n"
        f"The fence costs {edge} * {cost} = {edge * cost} pounds.",
    )


FAMILIES: tuple[Callable[[Random], Problem], ...] = (
    *(_stock, _stock, _bill, _journey, _discount, _wages),
    *(_shares, _mean, _fractions, _quadratic, _field),
)


def problem(rng: Random) -> Problem:
    return rng.choice(FAMILIES)(rng)
