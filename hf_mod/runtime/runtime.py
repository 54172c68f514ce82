"""The loop: schedule, run, and hand out the new tokens. It runs in a thread of its own, or in its caller's."""

import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from numbers import Integral

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase

from hf_mod.model.configuration_mod import PromptBudget
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.runtime.block_manager import BlockManager
from hf_mod.runtime.detokenizer import Detokenizer
from hf_mod.runtime.kv_pool import KVPool
from hf_mod.runtime.model_runner import ModelRunner
from hf_mod.runtime.routing import Routing
from hf_mod.runtime.sampler import Sampler, SamplingParams, as_list, input_device
from hf_mod.runtime.scheduler import Chunk, Scheduler
from hf_mod.runtime.sequence import Output, Sequence
from hf_mod.runtime.speculative import Drafter, check_speculate

BLOCK_SIZE = 16  # tokens
MAX_SEQUENCES = 128  # that run at once
CPU_STEP_TOKENS, STEP_TOKENS = 512, 2048  # a longer prompt takes several steps
IDLE_TOKENS = 64  # in a step that nobody waits for, so that a new request waits for little


class Runtime:
    """Any thread may make, submit and cancel sequences. All else belongs to the thread that steps.

    Attributes:
        defaults: The sampling settings of a request that names none.
        max_tokens: The most tokens that one request may have, its prompt and its answer together.
    """

    def __init__(
        self,
        model: MoDForCausalLM,
        tokenizer: PreTrainedTokenizerBase | None = None,
        cache_tokens: int | None = None,
        prefix_caching: bool = True,
        *,
        speculate: str = "auto",
        defaults: GenerationConfig | None = None,
        block_size: int = BLOCK_SIZE,
        step_tokens: int | None = None,
        max_sequences: int | None = None,
    ) -> None:
        check_speculate(speculate)
        self.speculates = speculate == "auto"
        self.model, self.tokenizer, self.defaults = model, tokenizer, defaults or model.generation_config
        self.pool = KVPool(model.model, input_device(model), block_size, cache_tokens)
        self.runner = ModelRunner(model, self.pool)
        step_tokens = step_tokens or (CPU_STEP_TOKENS if self.pool.device.type == "cpu" else STEP_TOKENS)
        self.scheduler = Scheduler(BlockManager(self.pool, prefix_caching), step_tokens, max_sequences or MAX_SEQUENCES)
        self.max_tokens = min(model.config.max_position_embeddings, self.pool.most_blocks * block_size)
        self.steps = 0
        self._unfinished: deque[tuple[list[int], str | None, int]] = deque(maxlen=8)  # skimmed texts, and how far
        self._inbox: deque[Callable[[], None]] = deque()
        self._woken, self._stepping = threading.Event(), threading.RLock()
        self._thread: threading.Thread | None = None
        self._stopping = self._paused = False

    def sequence(
        self,
        prompt: list[int],
        params: SamplingParams,
        *,
        budget: float | None = None,
        prompt_budget: PromptBudget | None = None,
        cache_salt: str | None = None,
        continues: bool = False,
        on_output: Callable[[Output], None] | None = None,
    ) -> Sequence:
        """A request, checked. Its answer `continues` the prompt's own text, or is a text of its own, as in a chat."""
        self._check(prompt, params)
        scored = params.prompt_logprobs is not None
        routing = Routing(self.model.model, len(prompt), budget, prompt_budget, scored)
        sampler, detokenizer = Sampler(self.model, self.defaults, params, len(prompt)), None
        if self.tokenizer is not None:
            stops = [*params.stop, *as_list(self.defaults.stop_strings)]
            detokenizer = Detokenizer(
                self.tokenizer, stops, params.include_stop, prompt if continues else (), params.shown
            )
        max_tokens = self.max_tokens - len(prompt) if params.max_tokens is None else params.max_tokens
        sequence = Sequence(prompt, max_tokens, sampler, detokenizer, routing, cache_salt, on_output)
        sequence.drafter = Drafter() if self.speculates else None
        return sequence

    def _check(self, prompt: list[int], params: SamplingParams) -> None:
        wanted, vocabulary = 1 if params.max_tokens is None else params.max_tokens, self.model.config.vocab_size
        if not isinstance(wanted, Integral) or wanted < 0:
            raise MoDError(f"The most new tokens must be a whole number, 0 or more, not {wanted!r}.")
        if not len(prompt):
            raise MoDError("The prompt is empty. Give some text to continue.")
        if len(prompt) + wanted > self.max_tokens:
            raise MoDError(
                f"The prompt has {len(prompt):,} tokens and the answer needs {wanted:,}, but a request may have "
                f"{self.max_tokens:,} in all. Shorten the prompt, or ask for fewer tokens."
            )
        if not all(issubclass(kind, Integral) and kind is not bool for kind in set(map(type, prompt))):
            raise MoDError("A prompt must be a flat list of token ids.")
        if not 0 <= min(prompt) <= max(prompt) < vocabulary:
            raise MoDError(f"A prompt has a token id outside this model's vocabulary of {vocabulary}.")

    def submit(self, sequence: Sequence) -> None:
        self._post(lambda: self.scheduler.add(sequence))

    def cancel(self, sequence: Sequence) -> None:
        self._post(partial(self._end, sequence, None))

    def _post(self, action: Callable[[], None]) -> None:
        self._inbox.append(action)
        self._woken.set()

    @property
    def busy(self) -> bool:
        return bool(self._inbox or self.scheduler.running or self.scheduler.waiting)

    def complete(self, sequence: Sequence) -> Sequence:
        """Run it to its end in this thread, and raise what it fails with."""
        self.submit(sequence)
        try:
            while sequence.finish_reason is None:
                self.step()
        except BaseException:  # such as Ctrl-C, which can come between any two lines
            self._reset(None)
            raise
        if sequence.error is not None:
            raise sequence.error
        return sequence

    @torch.no_grad()
    def step(self) -> None:
        self._read_inbox()
        (chunks, skimming), self.steps = self.scheduler.schedule(), self.steps + 1
        if self.scheduler.waiting and not self.scheduler.running:
            self._end(self.scheduler.waiting[0], MemoryError("There is no memory for this request's KV cache."))
        for group in self.runner.group(chunks):
            self._run(group)
        if skimming is not None:
            with self._failing_alone(skimming):
                self._read(skimming)

    def finish_when_idle(self) -> bool:
        """If nothing else is to do, queue a little more of the latest skimmed text at full depth."""
        if self.busy or not self._unfinished:
            return False
        ids, salt, done = self._unfinished.pop()
        if (end := done + IDLE_TOKENS) + 1 < len(ids):
            self._unfinished.append((ids, salt, end))
        self.submit(self.sequence(ids[: end + 1], SamplingParams(0), budget=1.0, prompt_budget=1.0, cache_salt=salt))
        return True

    def _read_inbox(self) -> None:
        while self._inbox:
            self._inbox.popleft()()

    def _run(self, chunks: list[Chunk]) -> None:
        """If a shared pass fails, its chunks run one by one, so that only the request at fault ends."""
        try:
            results = self.runner.run(chunks)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the pass's activations
            if len(chunks) == 1:
                self._end(chunks[0].sequence, error)
            else:
                for chunk in chunks:
                    self._run([chunk])
            return
        for chunk, logits in zip(chunks, results, strict=True):
            with self._failing_alone(chunk.sequence):
                self._advance(chunk, logits)

    @contextmanager
    def _failing_alone(self, sequence: Sequence) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            self._end(sequence, error)

    def _read(self, sequence: Sequence) -> None:
        """What has reached full depth joins the prefix cache at once, as a chunk's blocks do."""
        logits = self.runner.read(sequence)
        assert sequence.reading is not None
        if logits is not None:
            self._advance(Chunk(sequence, sequence.computed, sequence.prompt_length), logits)
        elif (exact := min(sequence.reading.exact, sequence.prompt_length - 2)) > sequence.computed:
            self._count(sequence, exact - sequence.computed)

    def _advance(self, chunk: Chunk, logits: Tensor) -> None:
        """A drafted token that the sampler chooses too has run already, and its logits give the next one."""
        sequence, ran = chunk.sequence, chunk.end - chunk.start - len(chunk.sequence.draft)
        if not chunk.logits:  # the prompt goes on
            self._count(sequence, ran)
        for at, drafted in enumerate([*sequence.draft, None][: chunk.logits]):
            self._count(sequence, ran)
            long_rope, output, ran = sequence.long_rope, sequence.extend(logits[at]), 1
            if output.finish_reason is not None:
                self.scheduler.remove(sequence)
                if sequence.is_skimmed and self.scheduler.blocks.prefix_caching:
                    self._unfinished.append((sequence.token_ids, sequence.cache_salt, 0))
            elif sequence.long_rope != long_rope:
                self.scheduler.restart(sequence)
            if sequence.on_output is not None:
                sequence.on_output(output)
            if output.finish_reason is not None or output.token != drafted:
                return

    def _count(self, sequence: Sequence, tokens: int) -> None:
        """So many more of its tokens have run."""
        self.scheduler.blocks.advance(sequence, tokens)
        self.pool.account(sequence, sequence.computed)

    def _end(self, sequence: Sequence, error: BaseException | None) -> None:
        """With an error, or for None as cancelled."""
        sequence.error = sequence.error or error
        if sequence in self.scheduler.running or sequence in self.scheduler.waiting:
            self.scheduler.remove(sequence)
            _tell_of_end(sequence, error)

    def _reset(self, error: BaseException | None) -> None:
        """End every request, and start again from a state that is known to be whole."""
        self._read_inbox()
        self._unfinished.clear()
        old = self.scheduler
        self.scheduler = Scheduler(
            BlockManager(self.pool, old.blocks.prefix_caching), old.step_tokens, old.max_sequences
        )
        self.scheduler.preemptions = old.preemptions
        for sequence in old.running + old.waiting:
            _tell_of_end(sequence, error)

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._unfinished.clear()
        self.scheduler.blocks.forget()

    def warm_up(self) -> None:
        """Compile and load all that a request needs, before the loop's thread starts."""
        prompt = [0] * min(2, self.max_tokens - 1)

        def request(steps: int) -> Sequence:
            params = SamplingParams(min(1 + steps, self.max_tokens - len(prompt)), ignore_eos=True)
            (sequence := self.sequence(prompt, params)).drafter = None
            return sequence

        if self.complete(request(1)).engine == "cuda":  # each step halves the batch, and so captures another graph
            rows = self.scheduler.max_sequences
            first, *others = (request(1 + (rows - 1).bit_length() - row.bit_length()) for row in range(rows))
            for sequence in others:
                self.submit(sequence)
            self.complete(first)
        self.forget()

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self) -> None:
        if self._stopping and self._thread is not None:
            self._thread.join()
        if not self.is_running:
            self._stopping, self._thread = False, threading.Thread(target=self._loop, name="hf-mod", daemon=True)
            self._thread.start()

    def stop(self, finish: bool = False, timeout: float | None = None) -> None:
        """End the loop's thread, once its requests `finish` or after cancelling them. Waits up to `timeout`."""
        if self._thread is not None and self.is_running:  # or the order to cancel would wait for the next start
            if not finish:
                self._post(partial(self._reset, None))
            self._stopping = True
            self._woken.set()
            self._thread.join(timeout)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No step runs inside this context, so the weights may change. The prefix cache is emptied for that."""
        self._paused = True
        with self._stepping:
            self._paused = False
            try:
                yield
            finally:
                for sequence in list(self.scheduler.running):
                    self.scheduler.restart(sequence)
                self.forget()

    def _loop(self) -> None:
        while self.busy or not self._stopping:
            # A lock is not fair, so this thread stands back for whoever wants it.
            if self._paused or not (self.busy or self._unfinished):
                self._woken.wait(0.01 if self._paused else None)
                self._woken.clear()
                continue
            with self._stepping:
                try:
                    self.finish_when_idle()
                    self.step()
                except Exception as error:  # no one request was at fault
                    self._reset(error)


def _tell_of_end(sequence: Sequence, error: BaseException | None) -> None:
    sequence.error, sequence.finish_reason = error, "cancelled" if error is None else "error"
    if sequence.on_output is not None:
        with suppress(Exception):  # it may be the listener that has failed
            sequence.on_output(Output(None, finish_reason=sequence.finish_reason, error=error))
