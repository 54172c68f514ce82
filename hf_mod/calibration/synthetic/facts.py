"""Made-up facts and lists, each with a question that only the document can answer."""

import json
from collections.abc import Iterator
from itertools import cycle
from random import Random
from typing import NamedTuple

from hf_mod.calibration.synthetic.names import Blanks


class Fact(NamedTuple):
    """A piece of a document. Without a question, it is only there to be read past."""

    text: str
    question: str = ""
    answer: str = ""
    short: str = ""  # the part of the answer that has to be there


# A statement, and then its questions, each with its answer in a sentence. The brackets hold the short answer.
STATEMENTS = (
    (
        "{person} was born in {place} in {year}, the youngest child of a printer.",
        "Where was {person} born?|{person} was born in [{place}].",
        "In what year was {person} born?|{person} was born in [{year}].",
    ),
    (
        "{firm}, which {person} started in {year}, now employs {number} people.",
        "Who started {firm}?|It was started by [{person}].",
        "How many people work for {firm}?|{firm} employs [{number}] people.",
    ),
    (
        "The bridge at {place} is {number} feet long and was designed by {person}.",
        "Who designed the bridge at {place}?|[{person}] designed it.",
        "How long is the bridge at {place}?|The bridge is [{number} feet] long.",
    ),
    (
        "On {date}, the council of {place} chose {person} as its treasurer over {person2}.",
        "Who became the treasurer of {place}?|The council chose [{person}].",
        "Who lost to {person}?|[{person2}] lost.",
        "When was {person} chosen?|That was on [{date}].",
    ),
    (
        "A beetle that lives only near {place}, {name} {word}, was first described by {person}.",
        "What is the beetle from {place} called?|It is called [{name} {word}].",
        "Who first described {name} {word}?|It was first described by [{person}].",
    ),
    (
        "Order {code} left the depot in {place} at {time} and weighs {decimal} kg.",
        "Which order left {place}?|Order [{code}] left {place}.",
        "What does order {code} weigh?|It weighs [{decimal} kg].",
    ),
    (
        "Complaints about {firm} go to {person}, who can be reached at {email}.",
        "What is the address of {person}?|You can write to [{email}].",
        "Who handles complaints about {firm}?|[{person}] handles them.",
    ),
    (
        "After {count} days at sea, the {name} reached {place} under Captain {name2}.",
        "Who commanded the {name}?|The ship was commanded by [Captain {name2}].",
        "Which ship reached {place}?|It was [the {name}].",
        "How long was the {name} at sea?|It was at sea for [{count} days].",
    ),
    (
        "In a trial with {number} patients, {word} lowered the rate of relapse by {decimal}%.",
        "By how much did {word} lower the rate of relapse?|It lowered the rate by [{decimal}%].",
        "Which drug was tried on {number} patients?|The drug was [{word}].",
    ),
    (
        'The novel "The Road to {name}" earned {person} the {name2} Prize in {year}.',
        'Who wrote "The Road to {name}"?|The novel was written by [{person}].',
        "Which prize did {person} win?|{person} won [the {name2} Prize].",
    ),
    (
        "The river {name} rises above {place} and joins the {name2} after {count} miles.",
        "Into which river does the {name} flow?|It flows into [the {name2}].",
        "Where does the {name} rise?|The {name} rises above [{place}].",
    ),
    (
        "{firm} bought its rival {firm2} for ${decimal} million.",
        "What did {firm} buy?|It bought [{firm2}].",
        "What was paid for {firm2}?|The price was [${decimal} million].",
    ),
    (
        "If the option {key} is missing, the server stops with error {code}.",
        "Which error does a missing {key} cause?|The server stops with error [{code}].",
        "What causes error {code}?|The option [{key}] is missing.",
    ),
    (
        "The people of {place} call the north wind {word}, and the first snow {word2}.",
        "What is the north wind called in {place}?|They call it [{word}].",
        "What is the word for the first snow in {place}?|The word is [{word2}].",
    ),
    (
        "{person} studied under {person2} before moving to {place} to teach.",
        "Who taught {person}?|{person} studied under [{person2}].",
        "Where did {person} go to teach?|{person} moved to [{place}].",
    ),
    (
        "The agreement of {year} gave {place} to the house of {name}, which held it for {count} years.",
        "Who was given {place}?|It went to [the house of {name}].",
        "When did the house of {name} gain {place}?|It gained {place} in [{year}].",
    ),
    (
        "The meeting with {person} has been moved to {time} in room {code}.",
        "Where is the meeting with {person}?|It is in [room {code}].",
        "When is the meeting with {person}?|It starts at [{time}].",
    ),
    (
        "At the last count, {place} had {number} inhabitants, against {number2} in {place2}.",
        "How many people live in {place}?|{place} has [{number}] inhabitants.",
        "What is the population of {place2}?|Its population is [{number2}].",
    ),
    (
        "{person} scored {count} points for {place}, whose coach, {person2}, retired that spring.",
        "How many points did {person} score?|{person} scored [{count}] points.",
        "Who coached {place}?|The coach was [{person2}].",
    ),
    (
        "This effect, known as {name} drift, appears once the metal is heated past {number} degrees.",
        "What is the effect at {number} degrees known as?|It is known as [{name} drift].",
        "At what temperature does {name} drift appear?|It appears above [{number} degrees].",
    ),
    (
        "{person} wohnt seit {year} in {place} und arbeitet bei {firm}.",
        "Wo wohnt {person}?|{person} wohnt in [{place}].",
    ),
    (
        "Le musée de {place} a été fondé par {person} en {year}.",
        "Qui a fondé le musée de {place} ?|Il a été fondé par [{person}].",
    ),
    (
        "El tren a {place} sale a las {time} del andén {count}.",
        "¿A qué hora sale el tren a {place}?|Sale a las [{time}].",
    ),
)

# The columns of a list. The first one tells its rows apart.
TABLES = (
    {"name": "{person}", "town": "{place}", "phone": "{code}", "age": "{count}"},
    {"invoice": "{code}", "customer": "{firm}", "amount": "{decimal}", "date": "{date}"},
    {"user": "{word}", "email": "{email}", "token": "{code}"},
    {"setting": "{key}", "value": "{number}", "owner": "{name}"},
    {"station": "{place}", "departure": "{time}", "train": "{code}"},
    {"product": "{name}", "maker": "{firm}", "stock": "{number}", "shelf": "{code}"},
)
SIMPLE = (
    ("The lighthouse was built in {year}.", "When was the lighthouse built?|It was built in [{year}]."),
    ("The choir has {count} singers.", "How many singers does the choir have?|It has [{count}] singers."),
    ("The night train leaves at {time}.", "When does the night train leave?|It leaves at [{time}]."),
    ("A ticket for the zoo costs {count} euros.", "How much is a ticket for the zoo?|It costs [{count}] euros."),
    ("The gardener's name is {first}.", "What is the gardener called?|The gardener is called [{first}]."),
    ("The spare keys are in locker {count}.", "Which locker holds the spare keys?|They are in locker [{count}]."),
    ("The canal is {count} miles long.", "How long is the canal?|It is [{count}] miles long."),
    ("The chess club was founded in {year}.", "In what year was the chess club founded?|It was founded in [{year}]."),
    ("The bakery belongs to {first}.", "Who owns the bakery?|[{first}] owns it."),
    ("The dentist is on floor {count}.", "On which floor is the dentist?|The dentist is on floor [{count}]."),
    ("The tortoise weighs {count} kilograms.", "What does the tortoise weigh?|It weighs [{count}] kilograms."),
    ("The last eruption was in {year}.", "When was the last eruption?|It was in [{year}]."),
)
ROW_QUESTIONS = (
    "What is the {column} for {row}?|The {column} for {row} is [{value}].",
    "Look up the {column} of {row}.|It is [{value}].",
    "Which {first} has the {column} {value}?|That is [{row}].",
)


def statements(rng: Random) -> Iterator[Fact]:
    """Sentences without end. A document has few kinds of them, so a question fits several and the names decide."""
    kinds, brief = rng.sample(STATEMENTS, rng.randint(4, 12)), rng.random() < 0.4
    while True:
        statement, *questions = rng.choice(kinds)
        blanks = Blanks(rng)
        text = statement.format_map(blanks) + rng.choice((" ", " ", " ", "\n\n"))
        yield _asked(text, rng.choice(questions).format_map(blanks), brief)


def simple_statements(rng: Random) -> Iterator[Fact]:
    """Each kind once, and then again: with no near misses and short answers, a small model gets them right."""
    for statement, question in cycle(rng.sample(SIMPLE, len(SIMPLE))):
        blanks = Blanks(rng)
        yield _asked(statement.format_map(blanks) + " ", question.format_map(blanks), brief=False)


def rows(rng: Random) -> Iterator[Fact]:
    """A list without end, as a table, as CSV, as JSON Lines, as a log or in bullets."""
    columns, brief = rng.choice(TABLES), rng.random() < 0.4
    first, *others = columns
    head, line = rng.choice(
        (
            (f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|\n", lambda row: f"| {' | '.join(row.values())} |"),
            (";".join(columns) + "\n", lambda row: ";".join(row.values())),
            ("", json.dumps),
            ("", lambda row: "INFO " + " ".join(f"{column}={value}" for column, value in row.items())),
            ("", lambda row: f"- {row[first]}: " + ", ".join(f"{column} {row[column]}" for column in others)),
        )
    )
    while True:
        blanks, column = Blanks(rng), rng.choice(others)
        row = {name: blank.format_map(blanks) for name, blank in columns.items()}
        asked = rng.choice(ROW_QUESTIONS).format(first=first, row=row[first], column=column, value=row[column])
        yield _asked(head + line(row) + "\n", asked, brief)
        head = ""


def _asked(text: str, asked: str, brief: bool) -> Fact:
    question, answer = asked.split("|")
    before, short, after = answer.replace("]", "[").split("[")
    return Fact(text, question, short if brief else before + short + after, short)
