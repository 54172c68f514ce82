"""With no device at hand, the kernels compile for an A100 and an H100 at Llama-3-8B's shape, and spill no registers."""

import re
import subprocess
from unittest import mock

import pytest
import torch
from targets import needs_triton
from transformers import LlamaConfig

from hf_mod import MoDConfig, MoDForCausalLM
from hf_mod.engines import plan as plans
from hf_mod.model.cache import prepare_cache
from hf_mod.model.passes import make_request

pytestmark = [needs_triton, pytest.mark.usefixtures("no_grad")]
SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


def run_every_kind_of_pass(hopper):
    """On the meta device, where a pass has shapes and no values."""
    from hf_mod.engines.cuda import prompt, step

    config = MoDConfig(text_config=LlamaConfig(num_hidden_layers=1, vocab_size=8, **SHAPE))
    with torch.device("meta"):
        decoder = MoDForCausalLM._from_config(config, dtype=torch.bfloat16).eval().model
    with mock.patch.object(plans, "_tensors", return_value=[]):  # which would refuse weights without values
        plan = plans._lower(decoder)
    cache, settings = prepare_cache(config, None), dict.fromkeys(plan.routing, mock.Mock(threshold=0.0))

    def request(length):
        batch = decoder.batch(torch.zeros(1, length, dtype=torch.long, device="meta"), cache=cache)
        asked = make_request(decoder, batch, cache, budget=1.0)
        asked.settings = settings
        return asked, decoder.embed(batch)

    with mock.patch.object(prompt, "_Count", return_value=mock.Mock(read=lambda: 500)):
        prompt.Prompt(plan, *request(1000), "none", gathers=True).run()
    for rows in (1, 8):
        one = step.Step(plan, rows, True, "none")
        one.overlap = one.attention.overlap = hopper and one.few
        one.attention.rotary[None] = (torch.empty(rows, 1, 128, dtype=torch.bfloat16, device="meta"),) * 2
        one._launch()


@pytest.mark.parametrize("architecture", [80, 90])
def test_no_kernel_spills(architecture, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    built = {}

    def build(kernel, *args, grid, warmup, **options):
        pairs = list(zip(kernel.params, args, strict=True))
        constants = {each.name: value for each, value in pairs if each.is_constexpr or value is None}
        signature = {each.name: "constexpr" if each.name in constants else mangle_type(value) for each, value in pairs}
        aligned = {(each.num,): [["tt.divisibility", 16]] for each, value in pairs if torch.is_tensor(value)}
        source = ASTSource(kernel, signature, constants, aligned)
        built[source.hash()] = triton.compile(source, GPUTarget("cuda", architecture, 32), options)

    with mock.patch.object(JITFunction, "run", build):
        run_every_kind_of_pass(hopper=architecture == 90)
    assert len({kernel.name for kernel in built.values()}) == 9
    for kernel in built.values():
        (file := tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert re.findall(r"STACK:(\d+)", usage) == ["0"], (kernel.name, usage)
        if architecture == 80:  # the cards of that generation that have the least shared memory have 99 KiB
            assert kernel.metadata.shared <= 99 * 1024, kernel.name
