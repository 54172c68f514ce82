"""The tuned matrix products. Timing decides which one runs, so each is tested whatever would win here."""

import pytest
import tiny
import torch
import torch.nn.functional as F

from hf_mod.model import products

INPUTS, OUTPUTS = 256, 320
LAYOUTS = {
    "linear": lambda: torch.randn(OUTPUTS, INPUTS),
    "conv1d": lambda: torch.randn(INPUTS, OUTPUTS).t(),
    "sliced linear": lambda: torch.randn(2 * OUTPUTS, INPUTS)[OUTPUTS:],
    "sliced conv1d": lambda: torch.randn(INPUTS, 2 * OUTPUTS).t()[OUTPUTS:],
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(products, "_chosen", {})


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def force(monkeypatch, kernel, parts=2):
    """Make this kernel win, and return a list that grows with its calls."""
    calls = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: parts)
    monkeypatch.setattr(products, "_race", lambda *_: lambda *inputs: calls.append(1) or kernel(*inputs))
    return calls


@each_layout
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("kernel", "rows", "parts"),
    [
        *((products._one_row_by_parts, 1, parts) for parts in (1, 2, 4)),
        *(pytest.param(products._onednn, rows, 1, marks=needs_onednn) for rows in (1, 5, 40, 67)),
        *((products._as_columns, rows, 1) for rows in (3, 8, 21)),
        *((products._rows_by_parts, rows, parts) for rows, parts in ((1, 2), (5, 1), (40, 4))),
    ],
)
def test_each_kernel_forward_and_backward(monkeypatch, layout, biased, kernel, rows, parts):
    calls = force(monkeypatch, kernel, parts)
    x, weight = torch.randn(rows, 2 * INPUTS)[:, ::2], LAYOUTS[layout]()
    bias = torch.randn(2 * OUTPUTS)[OUTPUTS:] if biased else None
    close(products.linear(x, weight, bias), F.linear(x, weight, bias))
    leaves = [tensor.requires_grad_() for tensor in (x, weight, bias) if tensor is not None]
    for upstream in (torch.randn(rows, OUTPUTS), torch.ones(()).expand(rows, OUTPUTS)):
        actual = torch.autograd.grad(products.linear(x, weight, bias), leaves, upstream)
        close(actual, torch.autograd.grad(F.linear(x, weight, bias), leaves, upstream))
    assert len(calls) == 5


@pytest.mark.parametrize("trained", range(3), ids=["input", "weight", "bias"])
def test_the_gradient_of_one_argument_alone(trained):
    arguments = [torch.randn(3, INPUTS), LAYOUTS["linear"](), torch.randn(OUTPUTS)]
    leaf = arguments[trained].requires_grad_()
    close(*(torch.autograd.grad(linear(*arguments).sum(), leaf) for linear in (products.linear, F.linear)))


@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_kernel_that_does_not_fit_is_passed_over(monkeypatch, layout, dtype):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)  # divides neither size
    x, weight = torch.randn(1, INPUTS).to(dtype), LAYOUTS[layout]().to(dtype)
    expected = F.linear(x.float(), weight.float())
    torch.testing.assert_close(products.linear(x, weight, None).float(), expected, atol=0.1, rtol=0.02)
    assert products.fastest(1, weight) not in (products._one_row_by_parts, products._rows_by_parts)


def test_small_weights_autocast_and_determinism_keep_the_default_kernel(monkeypatch):
    calls, x, weight = force(monkeypatch, F.linear), torch.randn(1, INPUTS), LAYOUTS["linear"]()
    products.linear(x, weight[:255], None)
    assert products.linear(x[:0], weight, None).shape == (0, OUTPUTS)
    with torch.autocast("cpu"):
        assert products.linear(x, weight, None).dtype == torch.bfloat16
    with monkeypatch.context() as patch:
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        products.linear(x, weight, None)
    assert not calls
    products.linear(x, weight[:256], None)
    assert calls


def test_float64_keeps_the_default_kernel():
    assert products.fastest(1, LAYOUTS["linear"]().double()) is F.linear


@needs_onednn
@pytest.mark.parametrize("name", ["llama-biased", "gpt2", "phi3"])
def test_a_whole_model_on_the_tuned_kernels(monkeypatch, name):
    model, ids = tiny.routed(name), tiny.token_ids(1, 9)

    def run():
        with torch.no_grad():
            step = model.eval()(ids[:, -1:], cache=model(ids[:, :-1]).cache, output_routing=True).logits
        return step, torch.autograd.grad(model.train()(ids, labels=ids).loss, list(model.parameters()))

    expected = run()
    monkeypatch.setattr(products, "SMALLEST_TUNED", 1)
    calls = force(
        monkeypatch, lambda x, *rest: (products._onednn if len(x) > 1 else products._one_row_by_parts)(x, *rest), 1
    )
    close(run(), expected)
    assert calls


@each_layout
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("binder", [0, pytest.param(1, marks=needs_onednn), 2, 3])
def test_a_bound_product_follows_its_vector_and_its_weight(monkeypatch, layout, biased, binder):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(products, "_race", lambda options, trial: products._BINDERS[binder])
    weight, bias = LAYOUTS[layout](), torch.randn(OUTPUTS) if biased else None
    x, y = torch.zeros(INPUTS), torch.zeros(OUTPUTS)
    product = products.bind(weight, bias, x, y)
    for _ in range(2):
        x.normal_()
        weight.mul_(0.5)
        product()
        close(y, F.linear(x, weight, bias))


@pytest.mark.parametrize("kernel", [pytest.param(products._onednn, marks=needs_onednn), products._rows_by_parts])
def test_a_product_can_be_changed_in_place_with_gradients_on(monkeypatch, kernel):
    force(monkeypatch, kernel)
    x, weight = torch.randn(70, INPUTS), torch.randn(OUTPUTS, INPUTS, requires_grad=True)
    (gradient,) = torch.autograd.grad(products.linear(x, weight, None).div_(2).sum(), weight)
    close(gradient, x.sum(0).expand_as(weight) / 2)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_through_float32_in_pieces(transposed, dtype):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((3, 1500), (1500, 1500), 1500))
    weight = weight.t() if transposed else weight
    expected = F.linear(x.float(), weight.float(), bias.float()).to(dtype)
    torch.testing.assert_close(products._in_float32(x, weight, bias), expected, atol=1e-2, rtol=1e-2)


def test_onednn_is_not_tried_on_a_weight_with_gaps(monkeypatch):
    tried = []
    monkeypatch.setattr(products, "_race", lambda options, trial: tried.append(options) or options[0])
    for layout in ("conv1d", "sliced conv1d"):
        products.fastest(100, LAYOUTS[layout]())
    assert [products._onednn in options for options in tried] == [True, False]
