"""Prometheus figures, under vLLM's names where it has them, so that its dashboards and autoscalers work."""

import time
from itertools import pairwise
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from hf_mod.runtime.runtime import Runtime
from hf_mod.serve.generation import Generation

_SECONDS = 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640
_TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))
_SHARES = tuple(step / 20 for step in range(1, 21))


class Metrics:
    """As in vLLM, each choice counts as a request. It is counted when its request ends."""

    def __init__(self, model: str, runtime: Runtime) -> None:
        self.model, self.runtime, self.registry, self._preempted = model, runtime, CollectorRegistry(), 0
        ProcessCollector(registry=self.registry)
        self.running = self._of(Gauge, "vllm:num_requests_running", "Requests that hold part of the KV cache.")
        self.waiting = self._of(Gauge, "vllm:num_requests_waiting", "Requests that wait for their turn.")
        self.used = self._of(Gauge, "vllm:kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.")
        self.preemptions = self._of(Counter, "vllm:num_preemptions", "Requests that gave up their KV cache.")
        self.queries = self._of(Counter, "vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self.hits = self._of(Counter, "vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.prompt_tokens = self._of(Counter, "vllm:prompt_tokens", "Prompt tokens.")
        self.new_tokens = self._of(Counter, "vllm:generation_tokens", "Generated tokens.")
        self.first = self._seconds("vllm:time_to_first_token_seconds", "From arrival to the first token.")
        self.pace = self._seconds("vllm:request_time_per_output_token_seconds", "A request's mean, after its first.")
        self.gap = self._seconds("vllm:inter_token_latency_seconds", "From each token to the next.")
        self.latency = self._seconds("vllm:e2e_request_latency_seconds", "From arrival to the end.")
        self.queued = self._seconds("vllm:request_queue_time_seconds", "Spent waiting for a turn.")
        self.prompt_size = self._of(Histogram, "vllm:request_prompt_tokens", "A prompt's tokens.", buckets=_TOKENS)
        self.size = self._of(Histogram, "vllm:request_generation_tokens", "An answer's tokens.", buckets=_TOKENS)
        labels = "model_name", "finished_reason"
        self.ended = Counter("vllm:request_success", "Requests that have ended.", labels, registry=self.registry)
        described = "hf_mod:realised_budget", "The share of the dense FLOPs that a request spent."
        self.budgets = Histogram(*described, ["model_name", "part"], buckets=_SHARES, registry=self.registry)

    def _of(self, kind: Any, name: str, meaning: str, **options: Any) -> Any:
        return kind(name, meaning, ["model_name"], registry=self.registry, **options).labels(self.model)

    def _seconds(self, name: str, meaning: str) -> Any:
        return self._of(Histogram, name, meaning, buckets=_SECONDS)

    def record(self, generation: Generation) -> None:
        now = time.perf_counter()
        for choice in generation.choices:
            sequence, times = choice.sequence, list(generation.inbox.times[choice.index])
            reason, new = sequence.finish_reason, len(times)
            self.ended.labels(self.model, "abort" if reason in (None, "cancelled") else reason).inc()
            if sequence.admitted is None:
                continue
            self.queued.observe(sequence.admitted - sequence.created)
            self.queries.inc(sequence.prompt_length * self.runtime.scheduler.blocks.prefix_caching)
            self.hits.inc(sequence.cached_tokens)
            self.prompt_tokens.inc(sequence.prompt_length)
            self.new_tokens.inc(new)
            self.prompt_size.observe(sequence.prompt_length)
            self.size.observe(new)
            self.latency.observe(now - generation.arrival)
            if times:
                self.first.observe(times[0] - generation.arrival)
            if new > 1:
                self.pace.observe((times[-1] - times[0]) / (new - 1))
            for earlier, later in pairwise(times):
                self.gap.observe(later - earlier)
        for part, name in ("all", ""), ("prompt", "prompt_"), ("answer", "answer_"):
            if (share := generation.budgets.get(f"realised_{name}budget")) is not None:
                self.budgets.labels(self.model, part).observe(share)

    def text(self) -> bytes:
        scheduler = self.runtime.scheduler
        self.running.set(len(scheduler.running))
        self.waiting.set(len(scheduler.waiting))
        self.used.set(len(scheduler.blocks.users) / self.runtime.pool.most_blocks)
        preemptions = scheduler.preemptions
        self.preemptions.inc(preemptions - self._preempted)
        self._preempted = preemptions
        return generate_latest(self.registry)
