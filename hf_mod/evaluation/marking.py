"""Whether an answer is right."""

from collections.abc import Collection, Mapping
from fractions import Fraction

import regex

from hf_mod.evaluation.reasoning import final_answer
from hf_mod.evaluation.words import Term, terms

_ARTICLES = "a", "an", "the"
_TRUTH: dict[Term, bool] = {"yes": True, "true": True, "no": False, "false": False}
_WORKING = regex.compile(
    r"=\s*[-\p{Sc}]*\d|(?:^|[.!?]\s)\W{0,8}(?:So|Therefore|Thus|Hence|In total)\b", regex.MULTILINE
)
_SENTENCE_END = regex.compile(r"(?<=[.!?])\s|[\n。]")
_LEADING_LABEL = regex.compile(r"\W*(\w+)\**(?:[.:)\]](?!\w)|\s*(?:\n|\Z))")
# A capital letter on its own, but not the article that opens a sentence, nor the pronoun.
_LETTER = regex.compile(r"(?<![\p{Latin}\d'.-])(?!(?<=(?:^|[.!?\n])\W{0,8})A (?!is\b)\w|I[' ]\w)[A-Z](?![\p{Latin}\d])")


def is_right(answer: str, reference: str, choices: Mapping[str, str] | None = None) -> bool:
    """Whether the answer, without its reasoning, gives the reference. `choices` has the text under each label."""
    said, announced = final_answer(answer)
    if choices and reference in choices.values():
        return {choices[label] for label in _picked(said, choices)} == {reference}
    reference, worked = final_answer(reference)
    if letter := regex.fullmatch(r"[\s(]*([A-J])[\s.)]*", reference):
        return _labels(said, {*"ABCDE", letter[1]}) == {letter[1]}
    wanted = terms(reference)
    if len(wanted) == 1 and wanted[0] in _TRUTH:
        return next((_TRUTH[term] for term in terms(said) if term in _TRUTH), None) == _TRUTH[wanted[0]]
    if len(wanted) == 1 and isinstance(wanted[0], Fraction):
        if announced:
            return any(numbers[0] == wanted[0] for numbers in _results(said)[:1])
        if worked or _WORKING.search(said):
            return any(wanted[0] in numbers for numbers in _results(said)[-1:])
    return _contains(said, reference)


def _contains(text: str, part: str) -> bool:
    """Whether the text has the part's words and numbers in a row. Articles count only at its end, as in Vitamin A."""
    wanted, said = terms(part), terms(text)
    if not wanted:  # only symbols
        return bool(part.strip()) and part.strip() in text
    if wanted[-1] not in _ARTICLES:
        wanted, said = ([term for term in each if term not in _ARTICLES] for each in (wanted, said))
    return any(said[at : at + len(wanted)] == wanted for at, term in enumerate(said) if term == wanted[0])


def _results(text: str) -> list[list[Term]]:
    """The numbers of each sentence that has any. Of a calculation, only what follows its last equals sign."""
    sentences = (terms(sentence.rpartition("=")[2]) for sentence in _SENTENCE_END.split(text))
    return list(filter(None, ([term for term in each if isinstance(term, Fraction)] for each in sentences)))


def _picked(text: str, choices: Mapping[str, str]) -> set[str]:
    """The labels of the choices that a text names: by being one, by their labels, or else by their words."""
    same = {label for label, choice in choices.items() if terms(text) == terms(choice) != []}
    if named := same or _labels(text, choices):
        return named
    found = {label: choice for label, choice in choices.items() if is_right(text, choice)}
    # "New York City" names that choice, and not also "New York".
    return {label for label, one in found.items() if not any(one != o and _contains(o, one) for o in found.values())}


def _labels(text: str, labels: Collection[str]) -> set[str]:
    if (leading := _LEADING_LABEL.match(text)) and leading[1].upper() in labels:
        listed = {match[1] for match in regex.finditer(r"(?m)^\W{0,8}(\w)[.)]\s", text) if match[1] in labels}
        return listed | {leading[1].upper()}  # to repeat the list of choices is to pick none
    return {letter for letter in _LETTER.findall(text) if letter in labels}
