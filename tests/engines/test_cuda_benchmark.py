"""benchmarks/gpu.py on a tiny model."""

from pathlib import Path

import pytest
import torch
from targets import GPU, INTERPRETER

TINY = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}


@pytest.mark.parametrize("target", [INTERPRETER, GPU])
def test_each_table_has_its_rows(target, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import gpu

    monkeypatch.setattr("hf_mod.engines.cuda.check.SelfCheck._seconds", lambda self, run: run is self.reference)
    for name, value in {"PROMPTS": [18], "LOOK_UP": 240, "BATCHES": [1], "CONTEXT": 4, "NEW_TOKENS": 1}.items():
        monkeypatch.setattr(gpu, name, value)
    shape = gpu.LLAMA_3_8B | TINY | {"num_attention_heads": 1, "num_key_value_heads": 1}
    stock, model = gpu.build(shape, target.device, torch.float16)
    model.config.shortest_skim = 160
    gpu.tables(stock, model, runs=1, compiles=False)
    tables = [
        [line[2:-2].split(" | ") for line in each.splitlines()]
        for each in capsys.readouterr().out.strip().split("\n\n")
    ]
    assert [len(table) - 2 for table in tables] == [1, 2, 1, 2, 2]
    assert all(len(row) == len(table[0]) for table in tables for row in table[2:])
    assert float(tables[1][2][1]) < 1  # the look-up's realised budget
    for _, limit, step, share in tables[3][2:]:
        assert float(share.split()[0]) == pytest.approx(float(limit) / float(step), rel=0.5, abs=0.02)
