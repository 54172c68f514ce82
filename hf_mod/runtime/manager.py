"""The runtime behind Transformers' interface for continuous batching, on which `generate_batch` is built."""

import asyncio
import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import count

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from hf_mod.model.configuration_mod import BUDGETS, PromptBudget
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
        if generation.eos_token_id is None:  # as in `generate`
            generation = copy.copy(generation)
            generation.eos_token_id = model.generation_config.eos_token_id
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
        self._results, self._arrived = deque[GenerationOutput](), threading.Condition()
        self._handlers: dict[str, Callable[[GenerationOutput], object]] = {}
        self._requests: dict[str, tuple[GenerationOutput, Sequence]] = {}  # unfinished, and not cancelled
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
        prompt_budget: PromptBudget | None = None,
        cache_salt: str | None = None,
        **sampling: float,
    ) -> str:
        """As in Transformers, and with budgets and a `cache_salt` for this request alone."""
        if unknown := sampling.keys() - SAMPLING:
            raise MoDError(
                f"A request takes no {min(unknown)}. Of the sampling settings it takes {', '.join(SAMPLING)}."
            )
        request_id = f"req_{next(self._numbers)}" if request_id is None else request_id
        if request_id in self._requests:
            raise MoDError(f"The request {request_id} is still running. Give this one another id.")
        own: dict = sampling if self.generation_config.do_sample else {}
        params = SamplingParams(max_new_tokens, logprobs=0 if self.config.return_logprobs else None, **own)
        if eos_token_id is not None:  # -1 stands for none
            params = replace(params, ignore_eos=True, stop_token_ids=[end for end in as_list(eos_token_id) if end >= 0])
        children = range((self.generation_config.num_return_sequences or 1) - 1)
        for name in request_id, *(f"{request_id}__child#{child}" for child in children):
            sequence = self._sequence(input_ids, replace(params, seed=self._seed()), budget, prompt_budget, cache_salt)
            result = GenerationOutput(name, list(input_ids), timestamps=[] if record_timestamps else None)
            sequence.on_output, self._requests[name] = partial(self._note, result, streaming), (result, sequence)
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
        prompt_budget: PromptBudget | None = None,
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
        request = self._requests.get(name)
        if request is None or request[0] is not result:  # it was cancelled, and another may have its id by now
            return
        if output.token is not None:
            result.generated_tokens.append(output.token)
            result.logprobs += [] if output.logprob is None else [output.logprob.value]
            if result.timestamps is not None:
                result.timestamps.append(now)
        deliver = self._handlers.get(name, self._keep)
        if output.finish_reason is None:
            if streaming:
                copies = {key: list(value) for key, value in vars(result).items() if isinstance(value, list)}
                deliver(replace(result, status=RequestStatus.DECODING, **copies))
            return
        self._handlers.pop(name, None)
        self._requests.pop(name, None)
        failed = output.finish_reason in ("error", "cancelled")
        result.status = RequestStatus.FAILED if failed else RequestStatus.FINISHED
        result.error = repr(output.error) if output.error else "The manager was stopped." if failed else None
        result.lifespan = request[1].admitted or -1, now
        deliver(result)

    def _keep(self, result: GenerationOutput) -> None:
        with self._arrived:
            self._results.append(result)
            self._arrived.notify_all()

    def cancel_request(self, request_id: str) -> None:
        for name in list(self._requests):
            is_its = name == request_id or name.startswith(f"{request_id}__child#")
            if is_its and (request := self._requests.pop(name, None)) is not None:
                self._handlers.pop(name, None)
                self.runtime.cancel(request[1])

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> GenerationOutput | None:
        """The next result, or the next of one request, if it comes in time. The others keep their order."""

        def first() -> GenerationOutput | None:
            return next((each for each in self._results if request_id in (None, each.request_id)), None)

        with self._arrived:
            if (result := self._arrived.wait_for(first, timeout if self.is_running() else 0)) is not None:
                self._results.remove(result)
        return result

    def __iter__(self) -> Iterator[GenerationOutput]:
        return self._until_stopped(None)

    def request_id_iter(self, request_id: str) -> Iterator[GenerationOutput]:
        for result in self._until_stopped(request_id):
            yield result
            if result.is_finished():
                return

    def _until_stopped(self, request_id: str | None) -> Iterator[GenerationOutput]:
        while True:
            was_running = self.is_running()
            if (result := self.get_result(request_id, 0.1)) is not None:
                yield result
            elif not was_running:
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
