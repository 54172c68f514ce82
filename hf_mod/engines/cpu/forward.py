"""One forward pass: give the kernels their buffers and the cache, launch them, and collect what they decided."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_mod.engines.cpu.compiler import compiled
from hf_mod.engines.cpu.embedding import look_up
from hf_mod.engines.cpu.kernels import attention, gemm, records, units
from hf_mod.engines.cpu.launch import launch
from hf_mod.engines.cpu.onednn import raise_failure
from hf_mod.engines.cpu.tables import Tables, filled, matrix_record
from hf_mod.engines.plan import Matrix, Plan
from hf_mod.model.budgets import Setting
from hf_mod.model.decoder import Decoder
from hf_mod.model.dynamic_cache import ContiguousLayer, RaggedLayer
from hf_mod.model.engine import ForwardPass, Result
from hf_mod.model.flops import Unit
from hf_mod.model.kv_cache import KVLayer, Slots
from hf_mod.model.selection import Decision, random_scores

GATES = {"none": records.NO_GATE, "sigmoid": records.SIGMOID, "raw": records.RAW}
KV_FORMS = {
    torch.float32: records.FLOAT32,
    torch.bfloat16: records.BFLOAT16,
    torch.float16: records.FLOAT16,
    torch.int8: records.INT8,
}
KV_FIELDS = slice((records.UNIT.names or ()).index("keys"), (records.UNIT.names or ()).index("next_free") + 1)
LONG = 64  # tokens. A longer pass comes back after each unit, so that it can be interrupted.
CPU = torch.device("cpu")


class _Pass:
    def __init__(self, decoder: Decoder, plan: Plan, forward: ForwardPass) -> None:
        self.plan, self.forward, self.config = plan, forward, decoder.config
        self.tables: Tables = plan.derived["cpu"]
        self.batch = batch = forward.batch
        self.unit_table, x, self.angles = self.tables.units(tuple(forward.units)), forward.stream, None
        if x is None:
            self.angles = self.tables.angles.of_step(decoder, batch)
            vectors = look_up(decoder, batch) if batch.generated and decoder.config.quantization else None
            x = decoder.embed(batch, torch.float32, self.angles is None, vectors)
        if batch.rotary and self.angles is None and self.tables.angles.kinds:
            self.angles = self.tables.angles.stacked(batch.rotary)
        self.x = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        self.tokens, self.columns = len(x), batch.past + batch.length
        self.held: list[Any] = []  # all that the kernels have the address of
        self.stores: list[KVLayer] = []  # of the units that attend
        self.slots: list[Slots] = []

    def _address(self, data: Tensor | np.ndarray | None, dtype: torch.dtype | None = None) -> int:
        if data is None:
            return 0
        if isinstance(data, np.ndarray):
            self.held.append(data)
            return data.ctypes.data
        self.held.append(data := (data if dtype in (None, data.dtype) else data.to(dtype)).contiguous())
        return data.data_ptr()

    def _buffers(self) -> dict[str, int]:
        """One allocation, which every unit uses in turn."""
        tokens, shape, rows = self.tokens, self.plan.shape, self.batch.rows
        at_once = min(tokens, records.TOKENS_AT_ONCE)
        words = {"h": at_once * shape.width, "inner": at_once * self.tables.inner_width}
        words |= {"saved": at_once * shape.width * (self.config.gate != "none")}
        words |= attention.buffer_words(shape.heads, shape.kv_heads, shape.head_dim, at_once, rows, self.columns)
        words |= dict.fromkeys(("every", "chosen", "skipped", "prompt_skipped"), 2 * tokens)
        words |= dict.fromkeys(("slots", "before"), rows * (self.columns + 1))
        offsets, end = {}, 0
        for name, size in words.items():
            offsets[name], end = end, end + -(-size // 16) * 16
        start = self._address(torch.empty(end, dtype=torch.float32, device=CPU))
        return {name: start + 4 * offset for name, offset in offsets.items()}

    def _inputs(self) -> dict[str, int]:
        batch, address = self.batch, self._address
        fields = {"tokens": self.tokens, "rows": batch.rows, "length": batch.length, "past": batch.past}
        fields |= {"cells": address(batch.cells), "order": address(batch.order), "first": address(batch.first)}
        fields |= {"start": address(batch.start), "column_order": address(batch.column_order if batch.padded else None)}
        prompt = self.forward.prompt
        fields["prompt"] = address(np.zeros(self.tokens, bool) if prompt is None else prompt.tokens)
        if self.angles is not None:
            fields |= {"rotary": address(self.angles), "rotary_dim": self.angles.shape[-1]}
        return fields

    def _selection(self) -> dict[str, int]:
        forward, address, size = self.forward, self._address, (len(self.forward.units), self.tokens)
        self.scores, self.keeps = np.empty((2, *size), np.float32), np.empty(size, bool)
        start = address(self.scores)
        fields = {"scores": start, "margins": start + self.scores.nbytes // 2, "keeps": address(self.keeps)}
        fields["thresholds"] = address(forward.thresholds, torch.float32)
        if self.config.random_routing:
            random = torch.empty(size, dtype=torch.float32, device=CPU)
            for index, unit in self._routed():
                random[index] = random_scores(self.plan.routing[unit].random_seed or 0, self.batch)
            fields["random"] = address(random)
        if forward.replay is not None:
            for index, unit in enumerate(forward.units):
                self.keeps[index] = forward.replay[unit].numpy() if forward.is_routed(unit) else True
            return fields | {"selection": records.REPLAY}
        if forward.hold is not None:
            return fields | self._accounts(forward.hold)
        return fields | {"selection": records.TOP_K if forward.topk else records.THRESHOLD}

    def _accounts(self, hold: Any) -> dict[str, int]:
        address, routed, windows = self._address, self._routed(), self.plan.shape.windows
        keys = {window: address(np.array(seen, np.int64)) for window, seen in hold.keys.items()}
        opening = address(np.array([hold.opening[unit] for _, unit in routed], np.float64))
        cached = address(np.array([hold.cached(unit) for _, unit in routed], np.int64))
        self.debts = np.empty((len(routed), self.tokens))
        accounts, debts, step = np.zeros(len(self.forward.units), records.ACCOUNT), address(self.debts), self.batch.rows
        for at, (index, unit) in enumerate(routed):
            terms = hold.terms(unit)
            places = opening + 8 * at * step, cached + 8 * at * step, keys[windows[unit.layer]]
            prices = terms.drops_kv, terms.price, terms.per_key, terms.slack
            accounts[index] = *places, debts + 8 * at * self.tokens, *prices
        fields = {"selection": records.HOLD, "accounts": address(accounts), "all_keys": keys[None]}
        return fields | {"token_rows": address(np.array(hold.rows, np.int64)), "excess": address(np.array(hold.excess))}

    def _routed(self) -> list[tuple[int, Unit]]:
        return [(index, unit) for index, unit in enumerate(self.forward.units) if unit in self.forward.settings]

    def _reserve(self, layers: list[int]) -> list[tuple[int, ...]]:
        """The fields `KV_FIELDS` of the units that attend in these layers."""
        batch, shape, cache, rows = self.batch, self.plan.shape, self.forward.cache, list[tuple[int, ...]]()
        if cache is None:  # each layer writes over the last one's keys and values
            self.stores = [ContiguousLayer() if self.config.keep_kv else RaggedLayer()]
        else:
            self.stores = [cache.layers[layer] for layer in layers]
        last, address = None, 0  # the layers of a pool share their entries
        for store in self.stores:
            dtype = store.kv_dtype or torch.float32
            keys, values, entries, next_free = slots = store.reserve(batch, shape, dtype)
            self.slots.append(slots)
            if entries is not last:
                last, address = entries, self._address(entries)
            if next_free is None:
                next_free = records.PAGED_DROPPING if store.drops_tokens else records.PAGED
            _, _, capacity, size = keys.shape
            buffers = keys.data_ptr(), values.data_ptr()
            rows.append((*buffers, KV_FORMS[dtype], size * dtype.itemsize, capacity, address, next_free))
        return rows

    def _commit(self, table: np.ndarray) -> None:
        """The KV cache counts the new tokens only once the whole pass has run."""
        if self.forward.cache is not None:
            moved = table["next_free"][self.unit_table.attending].tolist()
            for store, slots, next_free in zip(self.stores, self.slots, moved, strict=True):
                store.commit(self.batch, slots if slots.next_free is None else slots._replace(next_free=next_free))
        if (hold := self.forward.hold) is not None:
            hold.debts = dict(zip((unit for _, unit in self._routed()), self.debts.tolist(), strict=True))

    def _units(self) -> np.ndarray:
        forward, tables, (words, attending, layers) = self.forward, self.tables, self.unit_table
        words = words.copy()
        table = words.view(records.UNIT)[:, 0]
        if layers:
            words[attending, KV_FIELDS] = self._reserve(layers)
        if forward.settings:
            settings = [forward.settings.get(unit) for unit in forward.units]
            self._route(table, "", tables.routing, settings)
            table["capacity"] = [own.capacity if own else 0 for own in settings]
        if forward.prompt is not None:
            settings = [forward.prompt.settings.get(unit) for unit in forward.units]
            self._route(table, "prompt_", tables.prompt_routing, settings)
        if forward.wanted is not None:
            wanted, last = self._address(forward.wanted), len(tables.mlp) - 1
            table["wanted"] = [wanted * (unit.layer == last) for unit in forward.units]
        return table

    def _route(self, table: np.ndarray, prefix: str, routing: dict[Unit, int], settings: list[Setting | None]) -> None:
        pairs = zip(self.forward.units, settings, strict=True)
        table[f"{prefix}routing"] = [routing[unit] if own else 0 for unit, own in pairs]
        table[f"{prefix}threshold"] = [float(own.threshold) if own else 0 for own in settings]

    def run(self) -> Result:
        forward, tables, count = self.forward, self.tables, len(self.forward.units)
        fields = tables.constants | self._buffers() | self._inputs() | self._selection()
        table = self._units()
        fields |= {"x": self.x.data_ptr(), "units": self._address(table)}
        fields |= {"gate": GATES[self.config.gate], "keep_kv": self.config.keep_kv}
        step = 1 if self.tokens > LONG else max(count, 1)
        for begin in range(0, count if self.tokens else 0, step):
            last = begin + step == count and forward.stream is None
            fields |= {"begin": begin, "end": begin + step, "final_norm": tables.final_norm * last}
            state = filled(records.PASS, fields)
            launch(tables.lead, state.ctypes.data, tables.scratch_floats)
            raise_failure()
        self._commit(table)
        decisions = partial(_decisions, forward.units, forward.routed, self.scores, self.keeps)
        return Result(self.x, decisions, spared=forward.wanted is not None, keeps=self.keeps)


def _decisions(order: list[Unit], routed: Any, scores: np.ndarray, keeps: np.ndarray) -> dict[Unit, Decision]:
    rows = zip(order, *torch.from_numpy(scores), torch.from_numpy(keeps), strict=True)
    return {unit: Decision(*decision) for unit, *decision in rows if unit in routed}


def run(decoder: Decoder, plan: Plan, forward: ForwardPass) -> Result:
    return _Pass(decoder, plan, forward).run()


def matmul(matrix: Matrix, x: Tensor) -> Tensor:
    x, y = x.float().contiguous(), torch.empty(len(x), matrix.outputs, dtype=torch.float32, device=CPU)
    weights = np.array(matrix_record(matrix), records.MATRIX)
    fields = {"matrix": weights.ctypes.data, "x": x.data_ptr(), "rows": len(x), "y": y.data_ptr()}
    job = filled(records.JOB, fields)
    launch(compiled(units.run_matmul), job.ctypes.data, gemm.SCRATCH_FLOATS)
    return y
