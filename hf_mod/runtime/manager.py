"""The runtime behind Transformers' interface for continuous batching, on which `generate_batch` is built."""

import asyncio
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from itertools import count

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from hf_mod.model.configuration_mod import BUDGETS
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.runtime.runtime import BLOCK_SIZE, Runtime
from hf_mod.runtime.sampler import SamplingParams, as_list
from hf_mod.runtime.sequence import Output, Sequence

SAMPLING = "temperature", "top_k", "top_p"  # what a request may set for itself, as in Transformers


class Manager:
    """Of a `ContinuousBatchingConfig` it follows the sizes, `allow_block_sharing`, `return_logprobs` and `seed`.

    The other settings choose among Transformers' kernels and schedulers, and change no answer.
    """

    def __init__(
        self, model: MoDForCausalLM, generation: GenerationConfig, config: ContinuousBatchingConfig | None = None
    ) -> None:
        self.generation_config, self.config = generation, config or ContinuousBatchingConfig()
        config, self.warmed_up = self.config, False
        self.runtime = Runtime(
            model,
            cache_tokens=config.num_blocks and config.num_blocks * config.page_size,
            prefix_caching=config.allow_block_sharing,
            defaults=generation,
            block_size=min(config.page_size, BLOCK_SIZE) if config.num_blocks else BLOCK_SIZE,
            step_tokens=config.max_batch_tokens,
            max_sequences=config.max_requests_per_batch,
        )
        self._results: queue.Queue[GenerationOutput] = queue.Queue()
        self._handlers: dict[str, Callable[[GenerationOutput], object]] = {}
        self._sequences: dict[str, Sequence] = {}
        self._numbers, self._draws = count(), count()

    def check(self, prompts: list[list[int]], max_new_tokens: int | None = None) -> None:
        """Raise what adding these requests would."""
        for prompt in prompts:
            self._sequence(prompt, SamplingParams(max_new_tokens))

    def add_request(
        self,
        input_ids: list[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        *,
        budget: float | None = None,
        prompt_budget: float | None = None,
        cache_salt: str | None = None,
        **sampling: float,
    ) -> str:
        """As in Transformers, and with budgets and a `cache_salt` for this request alone."""
        if unknown := sampling.keys() - SAMPLING:
            raise MoDError(
                f"A request takes no {min(unknown)}. Of the sampling settings it takes {', '.join(SAMPLING)}."
            )
        request_id = f"req_{next(self._numbers)}" if request_id is None else request_id
        if request_id in self._sequences:
            raise MoDError(f"The request {request_id} is still running. Give this one another id.")
        own: dict = sampling if self.generation_config.do_sample else {}
        params = SamplingParams(max_new_tokens, logprobs=0 if self.config.return_logprobs else None, **own)
        if eos_token_id is not None:  # -1 stands for none
            params = replace(params, ignore_eos=True, stop_token_ids=[end for end in as_list(eos_token_id) if end >= 0])
        children = range((self.generation_config.num_return_sequences or 1) - 1)
        for name in request_id, *(f"{request_id}__child#{child}" for child in children):
            sequence = self._sequence(input_ids, replace(params, seed=self._seed()), budget, prompt_budget, cache_salt)
            result = GenerationOutput(name, list(input_ids), timestamps=[] if record_timestamps else None)
            sequence.on_output, self._sequences[name] = partial(self._note, result, streaming), sequence
            self.runtime.submit(sequence)
        return request_id

    def add_requests(
        self,
        inputs: list[list[int]],
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        **options: float,
    ) -> list[str]:
        add: Callable[..., str] = self.add_request
        return [add(ids, None, max_new_tokens, streaming, record_timestamps, **options) for ids in inputs]

    def _sequence(
        self,
        prompt: list[int],
        params: SamplingParams,
        budget: float | None = None,
        prompt_budget: float | None = None,
        cache_salt: str | None = None,
    ) -> Sequence:
        """An answer ends with the context, or with the pool."""
        generation, capacity = self.generation_config, max(1, self.runtime.max_tokens - len(prompt))
        wanted = generation.max_new_tokens if params.max_tokens is None else params.max_tokens
        asked = zip(BUDGETS, (budget, prompt_budget), strict=True)
        budgets: dict = {name: getattr(generation, name, None) if own is None else own for name, own in asked}
        params = replace(params, max_tokens=capacity if isinstance(wanted, int) and wanted > capacity else wanted)
        return self.runtime.sequence(prompt, params, cache_salt=cache_salt, **budgets)

    def _seed(self) -> int | None:
        if not self.generation_config.do_sample:
            return None
        return int(torch.randint(2**62, ())) if self.config.seed is None else self.config.seed + next(self._draws)

    def _note(self, result: GenerationOutput, streaming: bool, output: Output) -> None:
        name, now = result.request_id, time.perf_counter()
        if output.token is not None:
            result.generated_tokens.append(output.token)
            result.logprobs += [] if output.logprob is None else [output.logprob.value]
            if result.timestamps is not None:
                result.timestamps.append(now)
        deliver = self._handlers.get(name, self._results.put)
        if output.finish_reason is None:
            if streaming:
                copies = {key: list(value) for key, value in vars(result).items() if isinstance(value, list)}
                deliver(replace(result, status=RequestStatus.DECODING, **copies))
            return
        self._handlers.pop(name, None)
        if (sequence := self._sequences.pop(name, None)) is not None:  # or else `cancel_request` has taken it
            failed = output.finish_reason in ("error", "cancelled")
            result.status = RequestStatus.FAILED if failed else RequestStatus.FINISHED
            result.error = repr(output.error) if output.error else "The manager was stopped." if failed else None
            result.lifespan = sequence.admitted or -1, now
            deliver(result)

    def cancel_request(self, request_id: str) -> None:
        for name in list(self._sequences):
            is_its = name == request_id or name.startswith(f"{request_id}__child#")
            if is_its and (sequence := self._sequences.pop(name, None)) is not None:
                self.runtime.cancel(sequence)

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> GenerationOutput | None:
        """The next result, if one comes in time and, with a `request_id`, is that request's."""
        with suppress(queue.Empty):
            result = self._results.get(self.is_running(), timeout)
            if request_id in (None, result.request_id):
                return result
            self._results.put(result)
        return None

    def __iter__(self) -> Iterator[GenerationOutput]:
        while self.is_running() or not self._results.empty():
            if (result := self.get_result(timeout=0.1)) is not None:
                yield result

    def request_id_iter(self, request_id: str) -> Iterator[GenerationOutput]:
        while self.is_running():
            if (result := self.get_result(request_id, 0.1)) is not None:
                yield result
                if result.is_finished():
                    return

    def register_result_handler(self, request_id: str, callback: Callable[[GenerationOutput], None]) -> None:
        """That request's results go to `callback`, in the running event loop, and not to `get_result`."""
        loop = asyncio.get_running_loop()
        self._handlers[request_id] = lambda result: loop.call_soon_threadsafe(callback, result)

    def warmup(self) -> None:
        if not self.runtime.busy and not self.is_running():
            self.runtime.warm_up()
        self.warmed_up = True

    def start(self) -> None:
        if not self.is_running():
            self.runtime.forget()  # the weights may have changed since it last ran
            self.runtime.start()

    def is_running(self) -> bool:
        return self.runtime.is_running

    def pause(self) -> AbstractContextManager[None]:
        return self.runtime.paused()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """Requests finish first, unless it is a `hard_stop`. A manager can always start again."""
        self.runtime.stop(finish=not hard_stop, timeout=timeout if block else 0)

    def destroy(self) -> None:
        self.stop()
