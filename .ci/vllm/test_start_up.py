"""What is refused or named before a request comes, and the server as a user starts it."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import pytest
import torch
import vllm
from conftest import TOLERANCE, along, prompt, routed
from safetensors.torch import load_file, save_file
from vllm import LLM
from vllm.config import ModelConfig

from hf_mod import MoDForCausalLM
from tests import tiny

SAMPLES = Path(tiny.__file__).with_name("checkpoints")


@pytest.mark.parametrize(
    ("sample", "options", "words"),
    [
        ("v1/gpt2-paper", {}, "keep_kv=false"),
        ("v1/mixtral-no-ops", {}, "mixture of experts"),
        ("v2/llama-int8", {}, "int8 or int4"),
        ("v2/llama-prompts", {"enable_lora": True}, "--enable-lora"),
        ("v2/llama-prompts", {"offload_group_size": 2}, "offloading of weights"),
        ("v2/llama-prompts", {"kv_offloading_size": 1}, "KV connector"),
        ("v1/llama-retrofit", {"hf_overrides": {"hold_budget": True}}, "hold_budget"),
        ("v1/llama-retrofit", {"hf_overrides": {"budget": 2.0}}, "budget must be"),
    ],
)
def test_what_is_not_covered_is_refused(sample, options, words):
    with pytest.raises(ValueError, match=words):
        LLM(str(SAMPLES / sample), skip_tokenizer_init=True, **options)


def test_another_model_with_the_same_architecture_name_is_left_alone(tmp_path):
    tiny.backbone_config(architectures=["AutoModelForCausalLM"]).save_pretrained(tmp_path)
    assert ModelConfig(str(tmp_path), skip_tokenizer_init=True).architecture == "TransformersForCausalLM"


@pytest.mark.parametrize(("kind", "length"), [("yarn", 4096), ("dynamic", 1024)])
def test_the_default_context_is_one_that_changes_no_short_answer(tmp_path, kind, length):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 100.0}
    tiny.save(tmp_path, routed(changes={"rope_parameters": rope}))
    assert ModelConfig(str(tmp_path)).max_model_len == length


def test_an_untested_version_is_named(serve, log, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    serve(routed())
    assert "and this is 0.99.0" in log.text


def test_a_checkpoint_that_lacks_a_tensor_is_refused(serve, monkeypatch):
    def save(folder, model):
        model.save_pretrained(folder), tiny.tokenizer().save_pretrained(folder)
        tensors = load_file(file := folder / "model.safetensors")
        save_file({name: own for name, own in tensors.items() if "2.self_attn.k_proj" not in name}, file)

    monkeypatch.setattr(tiny, "save", save)
    with pytest.raises(ValueError, match=r"lacks 1 .*2\.self_attn\.k_proj"):
        serve(routed())


def test_defaults_can_be_overridden_and_remote_code_changes_nothing(serve):
    served = serve(routed(), trust_remote_code=True, hf_overrides={"budget": 0.9})
    assert served.error(served.generate((prompt(40), {}))[0], budget=0.9) < TOLERANCE


def test_a_real_model_answers_the_openai_client(tmp_path):
    folder, scripts = Path(os.environ.get("CHECKPOINT", tmp_path / "smol-mod")), Path(sys.executable).parent
    if not folder.exists():
        subprocess.run([scripts / "hf-mod", "convert", "HuggingFaceTB/SmolLM2-135M-Instruct", folder], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --kv-cache-memory-bytes 500000000"
    flags += " --max-num-seqs 4 --max-num-batched-tokens 512 --kernel-config.enable_jit_warmup false"
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    server = subprocess.Popen([scripts / "vllm", "serve", folder, *flags.split()])
    try:
        while server.poll() is None and not _is_up(client):
            time.sleep(1)
        days = [
            f"On day {day} of the voyage, the ship sailed {40 + day * 7 % 53} miles in fair wind." for day in range(45)
        ]
        days[20] += " The name of the ship's cat was Marmalade."
        chat = [{"role": "user", "content": " ".join(days) + "\n\nWhat was the name of the ship's cat?"}]
        request = {"model": str(folder), "messages": chat, "max_tokens": 24, "temperature": 0, "logprobs": True}
        with pytest.raises(openai.BadRequestError, match="runs only at budget 1"):
            client.chat.completions.create(**request, extra_body={"vllm_xargs": {"budget": 0.5}})
        reply = client.chat.completions.create(**request, extra_body={"return_token_ids": True})
    finally:
        server.terminate(), server.wait()
    print(reply.choices[0].message.content)
    assert "Marmalade" in reply.choices[0].message.content
    model = MoDForCausalLM.from_pretrained(folder, dtype="float32", engine="torch")
    theirs = torch.tensor([token.logprob for token in reply.choices[0].logprobs.content])
    answer = reply.choices[0].token_ids
    errors = [
        (along(model, reply.prompt_token_ids, answer, prompt_budget=budget)[range(len(answer)), answer] - theirs)
        .abs()
        .max()
        for budget in ("auto", 1.0)
    ]
    print(f"largest difference: {errors[0]:.1e}, and from the dense model {errors[1]:.1e}")
    assert errors[0] < TOLERANCE < errors[1] / 10


def _is_up(client):
    try:
        return bool(client.models.list())
    except openai.APIConnectionError:
        return False
