"""benchmarks/speed.py on a tiny model."""

import pytest


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_case_is_timed_at_the_budget_that_realises_its_label(phase, data, converted, text):
    import speed

    options = {"prompt_tokens": 40, "new_tokens": 30 if phase == "decode" else 1, "batch_size": 4, "runs": 1}
    case = speed.Case("Budget 0.7", "", (phase,), options | speed.OURS_ONLY, 0.7)
    run = speed.time_case(converted, text, case)
    assert run[phase]["realised_budget"] == pytest.approx(0.7, abs=speed.TOLERANCE)
    assert run["budget"] != 0.7


def test_a_label_that_no_budget_realises_is_overspent(data, converted, text, monkeypatch):
    import speed

    monkeypatch.setattr(speed, "TOLERANCE", 0)
    case = speed.Case(
        "Budget 0.7", "", ("prefill",), {"prompt_tokens": 40, "new_tokens": 1, "runs": 2} | speed.OURS_ONLY, 0.7
    )
    assert 0.7 < speed.time_case(converted, text, case)["prefill"]["realised_budget"] < 0.75
