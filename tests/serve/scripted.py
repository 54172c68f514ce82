"""Tokenizers with published chat templates, and models that say what a test tells them to."""

from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import tiny
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"
CONTROL = "<|endoftext|>", "<|im_start|>", "<|im_end|>", "[TOOL_CALLS]", "[ARGS]", "[INST]", "<|eot_id|>"


def published(name):
    """TRL ships the chat templates of well-known models."""
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def byte_tokenizer(template="qwen3", words=(), tags=TAGS):
    """As Qwen's: bytes, special tokens, and tags that are added but not special. Each word is one more token."""
    core = Tokenizer(
        models.BPE({symbol: at for at, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(list(CONTROL))
    core.add_tokens([word for word in (*tags, *words) if core.token_to_id(word) is None])
    source = template if "{" in template else published(template)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=source
    )


def sentencepiece_tokenizer(words=(), prepend_scheme="first"):
    """As Llama 2's: a word holds the space before it, and the vocabulary has the control tokens as pieces."""
    pieces = ["<unk>", "<s>", "</s>", "▁", *words]
    scored = [(piece, -1.0) for piece in pieces] + [(f"<0x{byte:02X}>", -9.0) for byte in range(256)]
    core = Tokenizer(models.Unigram(scored, 0, byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    core.decoder = decoders.Sequence(list(steps))
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=tiny.CHAT_TEMPLATE, **special)


def saying(tokenizer, *chains, eos=None):
    """A routed model that follows each token of a chain with the next one."""
    ends = {"eos_token_id": tokenizer.convert_tokens_to_ids(eos or tokenizer.eos_token), "pad_token_id": None}
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "max_position_embeddings": 4096}
    source = tiny.dense(tie_word_embeddings=False, bos_token_id=None, **ends, **sizes)
    with torch.no_grad():
        inputs, head = source.get_input_embeddings().weight.mul_(1000), source.lm_head.weight
        source.model.norm.weight.fill_(1)
        for chain in chains:
            for this, following in pairwise(tokenizer.convert_tokens_to_ids(list(chain))):
                head[following] += 4 * inputs[this] / inputs[this].norm()
    return tiny.wrap(source, budget=1.0)
