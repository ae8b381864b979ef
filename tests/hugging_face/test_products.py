"""kvffi's kernel or oneDNN computes a pass's linear layers, and the results stay the same."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hugging_face.families import assert_same, generate, prompts, served, tiny
from kvffi import _native
from kvffi.transformers import _products
from kvffi.transformers._products import linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """Acts as on an AMD processor, and collects who computed how many rows."""
    found = set()

    def count(owner, name, who):
        def counted(x, *others, product=getattr(owner, name)):  # noqa: B008
            found.add((who, x.numel() // x.shape[-1]))
            return product(x, *others)

        monkeypatch.setattr(owner, name, counted)

    monkeypatch.setattr(_products, "_mkl_is_slow", lambda: True)
    count(torch.ops.mkldnn, "_linear_pointwise", "oneDNN")
    count(_native, "linear", "kvffi")
    return found


@pytest.mark.parametrize("family", ["llama", "qwen2", "mixtral"])
def test_passes_give_the_plain_models_logits(family, products):
    model, options = tiny(family), {"num_beams": 3, "max_new_tokens": 3}
    expected = generate(model, prompts(70), **options)
    with served(model):
        products.clear()
        assert_same(generate(model, prompts(70), **options), expected)
    assert {("kvffi", 3), ("oneDNN", 70)} <= products
    assert not any(own._compiled_call_impl for own in model.modules())


def test_a_layer_with_a_hook_is_called_as_usual(products):
    with served(model := tiny("llama"), frozen=True):
        model.lm_head.register_forward_hook(lambda *call: products.add("hook"))
        model(**prompts(5), logits_to_keep=1)
    assert {"hook", ("kvffi", 5)} <= products


def test_a_layer_of_two_attached_models_is_left_to_pytorch(monkeypatch):
    first, second, widths = tiny("llama"), tiny("llama", 1), set()
    second.lm_head, product = first.lm_head, _native.linear
    with served(first), served(second):
        monkeypatch.setattr(_native, "linear", lambda *a: widths.add(len(a[1])) or product(*a))
        for model in (first, second):
            model(**prompts(5), logits_to_keep=1)
    assert widths and first.lm_head.out_features not in widths


def test_a_layer_that_is_compiled_meanwhile_stays_so():
    layer = torch.nn.Linear(16, 4)
    _products.with_fast_products([layer], lambda: layer.compile(backend="eager"))
    assert layer._compiled_call_impl is not None


def test_a_patched_product_is_not_bypassed(monkeypatch):
    layer = torch.nn.Linear(16, 4)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *_: "patched")
    assert _products.with_fast_products([layer], lambda: layer(torch.ones(1, 16))) == "patched"


def test_other_threads_and_copies_get_plain_layers(products):
    layer, rows = torch.nn.Linear(16, 4), torch.randn(2, 16)

    def work():
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(layer, rows).result().requires_grad
        assert copy.deepcopy(layer)._compiled_call_impl is None and not products
        return layer(rows)

    torch.testing.assert_close(_products.with_fast_products([layer], work), layer(rows))
    assert products == {("kvffi", 2)}


def test_autocast_keeps_its_own_products(products):
    with served(model := tiny("llama")), torch.autocast("cpu", torch.bfloat16):
        products.clear()
        assert model(**prompts(40), logits_to_keep=4).logits.dtype == torch.bfloat16
    assert not products


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_kernel_rounds_once_and_rows_do_not_depend_on_each_other(isa, dtype, products):
    torch.manual_seed(0)
    rows, weight = torch.randn(8, 80).to(dtype), torch.randn(103, 80).to(dtype)
    whole, exact = linear(rows, weight, None), rows.double() @ weight.double().T
    torch.testing.assert_close(whole.double(), exact, atol=2e-5, rtol=torch.finfo(dtype).eps / 2)
    for count in range(1, 8):
        assert torch.equal(linear(rows[:count], weight, None), whole[:count])
    assert products == {("kvffi", count) for count in range(1, 9)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_many_rows_with_a_bias_are_rounded_once(isa, dtype, products, monkeypatch):
    monkeypatch.setattr(_products, "_most_rows", lambda _: 1000)
    torch.manual_seed(0)
    rows, weight, bias = (torch.randn(shape).to(dtype) for shape in [(131, 80), (103, 80), 103])
    exact = rows.double() @ weight.double().T + bias.double()
    found = linear(rows, weight, bias).double()
    torch.testing.assert_close(found, exact, atol=2e-5, rtol=torch.finfo(dtype).eps / 2)
    assert products == {("kvffi", 131)}


@pytest.mark.parametrize("is_fast", [False, True])
def test_a_long_16_bit_pass_is_left_to_pytorch_only_where_that_is_fast(is_fast, monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: is_fast)
    assert (_products._most_rows.__wrapped__(torch.bfloat16) < 512) == is_fast


@pytest.mark.parametrize("count", [5, 70])
def test_rows_and_weights_of_any_layout(count):
    rows, weight, bias = torch.randn(2, 48, count), torch.randn(7, 48), torch.randn(14)
    misaligned = torch.frombuffer(bytearray(2000), dtype=torch.float32, count=7 * 48, offset=1)
    cases = [
        (rows.transpose(1, 2), weight, bias[:7]),
        (rows[0, :, 0], torch.nn.Parameter(weight), None),
        (rows[0, :, 0].expand(3, -1), weight, bias[::2]),
        (rows[0].T, weight.T.contiguous().T, None),
        (rows[0].T, weight, bias[:1]),
        (rows[0].T, weight, torch._neg_view(bias[:7])),
        (rows[0].T, weight, misaligned[:7]),
        (rows[0].T[:, :40], weight[:, :40].contiguous(), None),
        (rows[0].T[:0], weight, None),
        (rows[0].T, weight[:0], None),
        (rows[0].T, torch._neg_view(weight), None),
        (rows[0].T, misaligned.view(7, 48).copy_(weight), None),
    ]
    for case in cases:
        expected = torch.nn.functional.linear(*case)
        torch.testing.assert_close(linear(*case), expected, atol=1e-4, rtol=1e-4)
