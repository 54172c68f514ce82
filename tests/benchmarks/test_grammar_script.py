"""benchmarks/grammar.py on a tiny model."""

from scripts import run_script


def test_it_times_each_batch_with_a_grammar_and_without(data, routes_prompts, capsys):
    run_script(f"grammar.py {routes_prompts} --batches 1 2 --new-tokens 4 --rounds 1")
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[0], float(row[3]) > 0) for row in rows] == [("1", True), ("2", True)]
