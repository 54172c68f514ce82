"""Which answers count as right."""

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_mod.evaluation.differences import differences
from hf_mod.evaluation.marking import is_right
from hf_mod.evaluation.reasoning import decode_answer, is_unfinished

WORKED = "She has 5 and buys 3, so 5+3=<<5+3=8>>8.\n#### 8"
# A reference, the answers that are right for it, and those that are wrong.
CASES = [
    ("river tay", ["It was the River Tay."], ["The Tay river", "<think>The River Tay?</think>The Spey"]),
    (
        "5",
        ["5.", "5.00", "5km", "$5", "５", "٥", "3-5", "- 5", "4,5,6"],
        ["3.5", "3,5", ".5", "-5", "−5", "5,000", "15"],
    ),
    ("5", ["有5个", "It is 5. It opened in 1990."], ["5/8", "5:30", "5²", "1.5.2", "5 million", "minus 5", "B5"]),
    ("-8", ["It was −8 °C", "-$8", "是-8度", "minus 8"], ["8 degrees", "6-8", "COVID-8"]),
    ("2,500", ["2500", "2\u202f500", "2'500.0", "2.5 thousand", "2.500,00", "2{,}500", "2.5e3"], ["2.5", "12,500"]),
    ("1200000", ["12,00,000", "1.200.000", "120万"], ["1,200,000.5"]),
    ("0.5", ["1/2", "½", "0,5", r"\frac{1}{2}", "0,500"], ["5", "0.55"]),
    ("1990–1995", ["from 1990-1995"], ["1990"]),
    ("कम", ["यह कम है"], ["काम", "कमी"]),
    ("दिल", ["दिल।"], ["दाल"]),
    ("café", ["Cafe\u0301!"], ["cafe"]),
    ("ป่า", ["อยู่ในป่าใหญ่"], ["ป้า"]),
    ("ไม", ["ไมล์"], ["ไม่"]),
    ("北京", ["首都是北京。"], ["南京"]),
    ("ビル", ["そのﾋﾞﾙです"], ["ビール"]),
    ("서울", ["수도는 서울입니다"], ["서산"]),
    ("Vitamin A", ["It is vitamin A."], ["Vitamin C"]),
    ("C++", ["In C++."], ["In C."]),
    (">", ["a > b"], ["a < b"]),
    ("A", ["It is A.", "(a)", "A. Not B.", "A is right"], ["Take a boat: B", "A boat: B", "A or B", "A. x\nB. y"]),
    ("False", ["No, it is not."], ["Yes, with no doubt.", "Perhaps"]),
    (WORKED, ["8", "5 + 3 = 8", "She has 5. Now she has 8 of them."], ["She has 8. She eats 2. She has 6."]),
    (
        "8",
        [WORKED, r"7, or \boxed{\text{8}}", "**Answer:** 8, from 5 and 3", "The answer is 5 + 3 = 8."],
        ["8 - 2 = 6"],
    ),
    (
        "8",
        ["7?</think>8", "8\n\nQuestion: And?\nAnswer: 9"],
        ["<think>It is 8", "She had 8. So 6 are left.", "8\n#### 6"],
    ),
    ("Oban", ["Oban. The answer is based on the text."], ["Oban is near, but the answer is Coll."]),
]


@pytest.mark.parametrize(("reference", "right", "wrong"), CASES)
def test_marks(reference, right, wrong):
    assert [answer for answer in right + wrong if is_right(answer, reference)] == right


def test_an_answer_picks_one_choice_by_its_label_or_its_words():
    choices = {"A": "New York", "B": "New York City", "C": "Oban"}
    right = ["B", "b) New York City", "I think it is New York City.", "Not Oban. The answer is (B)."]
    wrong = ["A", "New York", "Oban or New York City", "A. New York\nB. New York City", "C. Not New York City"]
    assert [answer for answer in right + wrong if is_right(answer, "New York City", choices)] == right


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(st.sampled_from("019 .,-/:e\n{}aA²½٣中ั") | st.characters(), max_size=12))
def test_any_text_is_right_for_itself_and_is_shown_whole(text):
    assert is_right(f"x {text}", f"x {text}")
    left, right, likeness = differences(text, text)
    assert (left, likeness, bool(left)) == (right, 1, bool(text))


def test_reasoning_keeps_its_tags_when_they_are_special_or_in_the_prompt():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})

    def decoded(*texts):
        return decode_answer(tokenizer, *(tokenizer.encode(text, add_special_tokens=False) for text in texts))

    assert decoded("Q", f"<think>a</think>b{tokenizer.eos_token}") == "<think>a</think>b"
    assert [is_unfinished(decoded("Q<think>\n", new)) for new in ("a", "a</think>b")] == [True, False]
