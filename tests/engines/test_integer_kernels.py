"""The CPU engine's matmuls in integers, in every variant of the dot product."""

import platform
from types import SimpleNamespace

import pytest
import torch
from llvmlite import binding, ir

from hf_mod.calibration.rounding import rounded
from hf_mod.engines.cpu import embedding, forward, integer_kernels
from hf_mod.engines.cpu.compiler import compiled
from hf_mod.engines.cpu.kernels import integer_tiles as tiles
from hf_mod.engines.cpu.kernels.integer_gemm import integer_matmul
from hf_mod.engines.plan import UnsupportedError, lower_matrix
from hf_mod.model.batch import Batch
from hf_mod.model.quantized_layers import QuantizedEmbedding, QuantizedLinear

pytestmark = pytest.mark.usefixtures("no_grad")


def layer_of(outputs, inputs, bits):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(outputs, inputs, generator=generator) + 0.5
    layer = QuantizedLinear(weight, torch.randn(outputs, generator=generator), bits)
    layer.store(rounded(weight, bits))
    return layer


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 30), (1100, 576), (50, 2081)])
def test_any_shape_is_near_the_reference_and_a_row_is_the_same_in_any_batch(bits, outputs, inputs):
    layer, x = layer_of(outputs, inputs, bits), torch.randn(139, inputs, generator=torch.Generator().manual_seed(1))
    matrix, expected = lower_matrix(layer), layer(x)
    whole = forward.matmul(matrix, x)
    assert (whole - expected).norm() <= (1e-4 if bits == 8 else 1e-2) * expected.norm()
    for rows in (0, 1, 2, 7):
        assert torch.equal(forward.matmul(matrix, x[:rows]), whole[:rows])
    if outputs > 30:
        assert torch.equal(forward.matmul(matrix.split(19, 9, outputs - 28)[1], x), whole[:, 19:28])


@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_stay_zeros_and_nan_stays_in_its_row(bits):
    layer, x = layer_of(20, 70, bits), torch.zeros(4, 70)
    x[1, 3], x[2, 69], x[3] = torch.nan, torch.inf, 1e-42
    y = forward.matmul(lower_matrix(layer), x)
    assert not y[1:3].isfinite().any()
    assert torch.equal(y[[0, 3]], layer.bias.expand(2, -1))


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(25, 1, 1), (31, 37, 30), (530, 500, 70), (70, 100, 1601)])
def test_many_rows_of_bfloat16_lose_far_less_than_its_rounding(rows, outputs, inputs):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(inputs, outputs).bfloat16(), torch.randn(rows, inputs)
    x[0], x[1], x[2, 0], x[3, -1] = 0, 1e3 * layer.weight[0], 300, torch.nan  # the second has the largest sum
    exact = x.double() @ layer.weight.double().T + layer.bias
    ours, stock = (
        (y - exact).norm(dim=1) for y in (forward.matmul(lower_matrix(layer), x), layer(x.bfloat16()).float())
    )
    assert (ours[:3] <= 0.5 * stock[:3]).all()
    assert ours[3].isnan()
    assert ours[4:].norm() < 0.25 * stock[4:].norm()


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_a_decode_steps_vectors_are_the_embeddings_own(bits):
    weight = torch.randn(37, 150, generator=torch.Generator().manual_seed(0)) + 0.5
    module = QuantizedEmbedding(SimpleNamespace(weight=weight, scalar_embed_scale=1.5), bits)
    module.store(rounded(weight, bits)._replace(input_scales=torch.rand(192 if bits == 8 else 160)))

    def look_up(ids):
        batch = Batch(len(ids), 1, 5, None, None, ids.device)
        batch.ids = ids[:, None]
        return embedding.look_up(SimpleNamespace(get_input_embeddings=lambda: module), batch)

    torch.testing.assert_close(look_up(ids := torch.arange(37)), module(ids), atol=1e-6, rtol=1e-6)
    assert look_up(ids + 1) is None
    assert look_up(ids - 1) is None
    module.register_forward_hook(lambda *_: None)
    assert look_up(ids) is None


@pytest.mark.parametrize("bits", [6, 8])
@pytest.mark.parametrize("variant", tiles.variants())
def test_every_variant_of_this_processor_is_exact(variant, bits):
    assert integer_kernels.is_exact(compiled(integer_matmul(bits, variant)), bits)


def test_a_variant_that_miscalculates_is_passed_over(monkeypatch):
    best = tiles.variants()[0]
    kernels = {"wrong": integer_matmul(4, best), "right": integer_matmul(5, best)}
    monkeypatch.setattr(integer_kernels, "integer_matmul", lambda bits, variant: kernels[variant])
    monkeypatch.setattr(integer_kernels, "variants", lambda: ["wrong", "right"])
    assert integer_kernels.integer_kernel.__wrapped__(5) == compiled(kernels["right"])
    monkeypatch.setattr(integer_kernels, "variants", lambda: ["wrong"])
    with pytest.raises(UnsupportedError, match="miscalculate"):
        integer_kernels.integer_kernel.__wrapped__(5)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs LLVM's x86 target")
@pytest.mark.parametrize(
    ("variant", "processor", "register", "instructions"),
    [
        (tiles.AVX512, "skylake-avx512", "zmm", {4: "vpmaddubsw", 8: "vpmaddwd"}),
        (tiles.AVX_VNNI, "alderlake", "ymm", {4: "vpdpbusd", 8: "vpdpwssds"}),
        (tiles.AVX512_VNNI, "icelake-server", "zmm", {4: "vpdpbusd", 8: "vpdpwssds"}),
    ],
)
def test_other_processors_get_the_instructions_meant(variant, processor, register, instructions):
    vector = ir.VectorType(ir.IntType(32), tiles.VARIANTS[variant][1])
    for bits, instruction in instructions.items():
        function = ir.Function(ir.Module(), ir.FunctionType(vector, [vector, vector]), "dot")
        builder = ir.IRBuilder(function.append_basic_block())
        total = tiles.DotProduct(builder, variant, bits)
        for _ in range(8):
            total.add(*function.args)
        builder.ret(total.total)
        machine = binding.Target.from_default_triple().create_target_machine(processor)
        lines = machine.emit_assembly(binding.parse_assembly(str(function.module))).splitlines()
        assert any(instruction in line and register in line for line in lines)
