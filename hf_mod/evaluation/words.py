"""A text as the words and numbers that marking compares."""

import unicodedata
from fractions import Fraction

import regex

Term = str | Fraction  # a word without its case, or a number's value

# Scripts without spaces, and Korean, whose particles join the word before. Each character with its marks is a word.
_SCRIPTS = "Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan"
_UNSPACED = "[" + "".join(rf"\p{{{script}}}" for script in _SCRIPTS) + r"\u30fc]"  # and the long vowel of kana
_SPACED = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}]"
WORD = rf"(?=\p{{L}}){_UNSPACED}\p{{M}}*|{_SPACED}(?:{_SPACED}|\p{{M}})*"

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8, "億": 8}
_TERM = regex.compile(
    rf"""
    (?P<minus> (?<! {_SPACED} | [-)\]%] ) - \p{{Sc}}? | \b (?: minus | negative ) \s \p{{Sc}}? )?
    (?:
        (?P<joined> \d+ (?: [.] \d+ ){{2,}}+ (?<! [.] \d{{3}} ) | \d+ (?: / \d+ ){{2,}} | \d+ (?: [:^] \d+ )+ )
      | (?P<whole> [1-9] \d{{0,2}} (?: (?: , \d{{2}} )* (?: , \d{{3}} )+ | (?: [\x20'] \d{{3}} )+ ) (?! \d )
          | [1-9] \d{{0,2}} (?: [.] \d{{3}} ) (?: (?: [.] \d{{3}} )+ | (?= , \d ) ) (?! \d )
          | \d+ | (?<! [\w.] ) (?= [.] \d ) )
        (?: (?: [.] | (?<! \d , \d+ ) , (?! \d+ , \d ) ) (?P<decimals> \d+ ) | / (?P<under> [1-9] \d* ) )?
        (?: e (?P<exponent> [-+]? \d{{1,3}} ) \b )?
        (?: \s? (?P<scale> {"|".join(_SCALES)} ) (?! [a-z] ) )?
    )
    | (?: {WORD} ) (?: \+\+ | \# )?
    """,
    regex.VERBOSE | regex.V1,
)
_SPELLINGS = (
    (regex.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}"), r"\1/\2"),
    (regex.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|\u066c)(?=\d)"), ","),  # LaTeX's and Arabic's thousands
    (regex.compile(r"\\(?:text|mathrm|textbf|left|right)\b|\\(?=\$)|\p{Cf}|[\ufe00-\ufe0f]"), ""),
    (regex.compile(r"(?<=\d)(?=[²³¹⁰-⁹])"), "^"),  # NFKC would make 52 of 5²
    (regex.compile(r"(?<=\d)(?=\p{No})"), " "),
    (regex.compile(r"\uff0c"), ", "),  # Chinese lists numbers with this comma
)
_SIGNS = str.maketrans("\u2212\u2010\u2013\u2044\u2019\u066b", "---/'.")
MOST_DIGITS = 1000  # a longer number is compared as text


def terms(text: str) -> list[Term]:
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold()).translate(_SIGNS)
    text = regex.sub(r"\d", lambda digit: str(unicodedata.decimal(digit[0], digit[0])), text)
    return list(map(_term, _TERM.finditer(text)))


def _term(match: regex.Match[str]) -> Term:
    if match["whole"] is None or len(match[0]) > MOST_DIGITS or regex.search(r"[^\D0-9]", match[0]):
        return match[0]
    whole = regex.sub(r"\D", "", match["whole"])
    value = Fraction(f"0{whole}.{match['decimals'] or 0}") / int(match["under"] or 1)
    value *= Fraction(10) ** (int(match["exponent"] or 0) + _SCALES.get(match["scale"], 0))
    return -value if match["minus"] else value
