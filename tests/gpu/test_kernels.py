"""Each Triton kernel against its twin in double precision, and its bits across batchings."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from groupwise.model.kernels.plain import GREEDY, SILU, TANH_GELU
from groupwise.model.kv_cache import PAGE_BITS, PAGE_TOKENS, AttentionShape, KVCache, pages_for
from groupwise.model.operators import Operators, kernels_for
from groupwise.model.segments import Segments
from groupwise.model.tree import Spans, TokenTree
from tests.model import recurrent_cases as cases
from tests.reference import relative_error

TWINS, HOST = Operators(), torch.device("cpu")
TOLERANCES = {torch.float32: 5e-6, torch.bfloat16: 8e-3}


@pytest.fixture
def kernels(device):
    torch.manual_seed(0)
    return Operators(**kernels_for(device, True))


def put(device, *tensors):
    return [tensor.to(device.dtype).to(device.place) for tensor in tensors]


def assert_twins(device, kernel, twin, *inputs, tolerance=None):
    """The same values, and the same gradient for each input."""
    results, inputs = [], put(device, *inputs)
    for function, tensors in (kernel, inputs), (twin, [tensor.cpu().double() for tensor in inputs]):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        value = function(*leaves)
        upstream = torch.randn(value.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(value)
        results.append([value.detach(), *torch.autograd.grad(value, leaves, upstream)])
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == device.dtype
        assert relative_error(actual.cpu(), expected) < (tolerance or TOLERANCES[device.dtype])


def assert_rows_alone_have_the_same_bits(function, inputs, seed):
    with torch.no_grad():
        whole, random = function(inputs), np.random.default_rng(seed)
        for count in 1, 17:
            rows = torch.from_numpy(random.integers(0, len(inputs), count)).to(inputs.device)
            assert torch.equal(function(inputs[rows]), whole[rows])


@pytest.mark.parametrize("seed", range(6))
def test_linear(device, kernels, seed):
    random = np.random.default_rng(seed)
    rows = [1, 17, 130, 70, 1100, 300][seed]
    depth, outputs = (int(random.choice([3, 48, 136, 257])) for _ in range(2))
    weight = torch.randn(depth, outputs).T if seed % 3 == 0 else torch.randn(outputs, depth)
    inputs, bias = torch.randn(rows, depth), torch.randn(outputs)
    assert_twins(device, kernels.linear, TWINS.linear, inputs[None], weight, bias)
    inputs, weight, bias = put(device, inputs, weight, bias)
    assert_rows_alone_have_the_same_bits(lambda x: kernels.linear(x, weight, bias), inputs, seed)


@pytest.mark.parametrize("rows", [5, 140])
@pytest.mark.parametrize("sizes", [(96, 40, 17), (130, 130)])
def test_fused_layers_have_the_bits_of_separate_ones(device, kernels, rows, sizes):
    [inputs] = put(device, torch.randn(1, rows, 72))
    weights, biases = (put(device, *(torch.randn(size, *rest) for size in sizes)) for rest in ([72], []))
    fastest = kernels_for(device, False)["linears"](inputs, weights, biases)
    for index, fused in enumerate(kernels.linears(inputs, weights, biases)):
        assert torch.equal(fused, kernels.linear(inputs, weights[index], biases[index]))
        assert relative_error(fastest[index].float(), fused.float()) < TOLERANCES[device.dtype]


@pytest.mark.parametrize("exact", [True, False])
def test_logits_are_never_rounded_to_bf16(device, exact):
    inputs = put(device, torch.randn(9, 72), torch.randn(301, 72), torch.randn(301))
    logits = kernels_for(device, exact)["logits"](*inputs).cpu()
    assert relative_error(logits, TWINS.linear(*(tensor.cpu().double() for tensor in inputs))) < 5e-6


@pytest.mark.parametrize(("rows", "width", "offset"), [(70, 2, 1.0), (70, 128, 0.0), (530, 1100, 1.0)])
def test_norm(device, kernels, rows, width, offset):
    inputs, weight = torch.randn(rows, width), torch.randn(width)
    ours, twin = (lambda *x, of=of: of.rms_norm(*x, 0.1, offset) for of in (kernels, TWINS))
    assert_twins(device, ours, twin, inputs, weight)
    inputs, weight = put(device, inputs[:70], weight)
    assert_rows_alone_have_the_same_bits(lambda x: ours(x, weight), inputs, width)


@pytest.mark.parametrize("cubic", [SILU, TANH_GELU])
def test_activations(device, kernels, cubic):
    inputs = torch.cat([torch.linspace(-12, 12, 5001), torch.tensor([-300.0, -80, 80, 300])])
    assert_twins(device, *(lambda x, of=of: of.activation(x, cubic) for of in (kernels, TWINS)), inputs)
    gated = (lambda *x, of=of: of.gated_linear(*x, cubic) for of in (kernels, TWINS))
    assert_twins(device, *gated, *torch.randn(3, 37, 101))
    [rows] = put(device, torch.randn(37, 101))
    assert_rows_alone_have_the_same_bits(lambda x: kernels.activation(x, cubic), rows, 0)


@pytest.mark.parametrize("width", [2, 34, 128])
def test_rotation(device, kernels, width):
    angles = torch.randn(2, 1, 50, width).bfloat16()

    def rotated(operators):
        return lambda q, k: torch.cat(
            operators.rotate(q.transpose(1, 2), k.transpose(1, 2), *angles.to(q)), 1
        )

    inputs = (torch.randn(1, 50, heads, width) for heads in (3, 1))
    assert_twins(device, rotated(kernels), rotated(TWINS), *inputs)


def random_attention(seed):
    """A branching tree with its sequences' nodes, q, k and v, and the scale, window and cap."""
    random = np.random.default_rng(seed)
    trunk = random.integers(0, 9, [300, 100][seed > 0])
    forks = [len(trunk), *random.integers(0, len(trunk), 3)]
    tree, nodes = TokenTree.merge([np.r_[trunk[:fork], random.integers(0, 9, 20)] for fork in forks])
    key_heads, group = [(1, 1), (2, 2), (1, 7), (1, 3)][seed % 4]
    width, value_width = [(16, 16), (128, 128), (34, 10), (64, 64), (256, 256), (24, 16)][seed]
    shapes = (key_heads * group, width), (key_heads, width), (key_heads, value_width)
    settings = width**-0.5, [None, 5, 70][seed % 3], [None, 2.0][seed % 2]
    return tree, nodes, [torch.randn(len(tree.end), *shape) for shape in shapes], settings


@pytest.mark.parametrize("seed", range(6))
def test_attention_over_the_tree(device, kernels, seed):
    tree, _, inputs, settings = random_attention(seed)
    assert_twins(
        device,
        lambda *qkv: kernels.attention(*qkv, tree.spans(device.place), *settings),
        lambda *qkv: TWINS.attention(*qkv, tree.spans(HOST), *settings),
        *inputs,
    )


@pytest.mark.parametrize("seed", [1, 2])
def test_attention_with_sinks(device, kernels, seed):
    tree, _, inputs, settings = random_attention(seed)
    assert_twins(
        device,
        lambda q, k, v, sinks: kernels.attention(q, k, v, tree.spans(device.place), *settings, sinks),
        lambda q, k, v, sinks: TWINS.attention(q, k, v, tree.spans(HOST), *settings, sinks),
        *inputs,
        2 + torch.randn(inputs[0].shape[1]),
        tolerance=3 * TOLERANCES[device.dtype],  # a sink's gradient sums terms of either sign
    )


@torch.no_grad()
def decoded_and_trained(device, operators, seed, has_sinks=False, leaf=1):
    """Tokens of one branch over scattered pages, alone and in a run; and the same tokens on the tree."""
    tree, nodes, inputs, settings = random_attention(seed)
    (q, k, v), random = put(device, *inputs), np.random.default_rng(seed)
    settings += tuple(put(device, 4 + torch.randn(q.shape[1]))) if has_sinks else ()
    branch = torch.from_numpy(nodes[leaf]).to(device.place)
    pages = 1 + random.permutation(40)[: pages_for(len(branch))]
    shape = AttentionShape(q.shape[1], k.shape[1], k.shape[2], v.shape[2], None, None)
    keys, values = (part.fill_(torch.nan) for part in KVCache([shape], 40, device).layers[0])
    slots = (pages[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()[: len(branch)]
    operators.store_(keys, values, torch.from_numpy(slots).to(device.place), k[branch], v[branch])
    results, tokens = [], []
    for runs in [(at, at + 1) for at in random.integers(0, len(branch), 4)], [(7, len(branch))]:
        spans = Spans.of([(pages, *run) for run in runs], device.place, PAGE_BITS)
        tokens.append(branch[spans.positions])
        results.append(operators.attention(q[tokens[-1]], keys, values, spans, *settings))
    trained = operators.attention(q, k, v, tree.spans(device.place), *settings)
    return torch.cat(results), trained[torch.cat(tokens)]


@pytest.mark.parametrize("seed", range(6))
def test_attention_over_pages_has_the_bits_of_the_tree(device, kernels, seed):
    assert torch.equal(*decoded_and_trained(device, kernels, seed))


@pytest.mark.parametrize(("seed", "has_sinks"), [(0, False), (0, True), (1, False), (2, False)])
def test_the_fastest_attention_differs_only_by_rounding(device, seed, has_sinks):
    """The longest paths are split between programs."""
    fastest = Operators(**kernels_for(device, False))
    decoded, trained = decoded_and_trained(device, fastest, seed, has_sinks, leaf=0)
    assert relative_error(decoded[:4].float(), trained[:4].float()) < TOLERANCES[device.dtype]
    assert relative_error(decoded[4:].float(), trained[4:].float()) < TOLERANCES[device.dtype]


def test_a_sum_whose_tiles_follow_the_batch_is_caught(device, kernels, monkeypatch):
    from groupwise.model.kernels.cuda import attention

    attend = attention._forward

    def with_tiles_by_batch(q, *others):
        monkeypatch.setattr(attention, "_tiles", lambda *_: (32, 16 if len(q) < 100 else 32, 4))
        return attend(q, *others)

    monkeypatch.setattr(attention, "_forward", with_tiles_by_batch)
    assert not torch.equal(*decoded_and_trained(device, kernels, 3))


@pytest.mark.parametrize("width", [2, 1001, 50_000])
@pytest.mark.parametrize("cap", [0.0, 3.0])
def test_softmax_and_drawing(bf16, width, cap):
    torch.manual_seed(0)
    kernels, place = Operators(**kernels_for(bf16, True)), bf16.place
    logits, temperatures = 3 * torch.randn(4, width), torch.tensor([1.0, 0.75, 2.0, 1.0])
    ours, alone, twin = logits.to(place), logits[2:3].to(place), logits.double()
    summary = kernels.log_softmax_(ours, temperatures.to(place), 0.8, cap)
    for actual, expected in zip(
        [*summary, ours], [*TWINS.log_softmax_(twin, temperatures, 0.8, cap), twin], strict=True
    ):
        torch.testing.assert_close(actual.cpu().double(), expected, atol=2e-5, rtol=1e-6)
    kernels.log_softmax_(alone, temperatures[2:3].to(place), 0.8, cap)
    assert torch.equal(alone, ours[2:3])

    rows, uniforms = torch.arange(14) % 4, torch.tensor([0, 1 - 2**-53, *np.random.default_rng(0).random(12)])
    tokens = kernels.draw(ours, rows.to(place), uniforms.to(place)).cpu()
    above = twin.exp().cumsum(-1)[rows, tokens]
    assert ((above - twin[rows, tokens].exp() - 5e-6 < uniforms) & (uniforms < above + 5e-6)).all()
    greedy = kernels.draw(ours, rows[:4].to(place), torch.full([4], GREEDY).double().to(place))
    assert torch.equal(greedy.cpu(), ours.cpu().argmax(-1))

    factors = torch.randn(4)
    kernels.spread_(ours, factors.to(place), summary[0], cap)
    TWINS.spread_(twin, factors.double(), summary[0].cpu().double(), cap)
    assert relative_error(ours.cpu(), twin) < 2e-5


def test_impossible_tokens_are_never_drawn_and_a_nan_shows(bf16):
    kernels, logits = Operators(**kernels_for(bf16, True)), torch.full((2, 9000), -torch.inf)
    logits[0, [4500, 4502]], logits[1, 7] = 0.0, torch.nan
    draws = torch.tensor([0, 0, 0, 1]), torch.tensor([0.0, 1 - 2**-53, GREEDY, 0.5], dtype=torch.float64)
    logits = logits.to(bf16.place)
    entropies = kernels.log_softmax_(logits, torch.ones(2, device=bf16.place), 1.0, 0.0)[1]
    *tokens, anything = kernels.draw(logits, *(tensor.to(bf16.place) for tensor in draws)).tolist()
    assert (tokens, entropies[0].item()) == ([4500, 4502, 4500], pytest.approx(np.log(2)))
    assert logits[1, anything].isnan()


@pytest.mark.parametrize(("seed", "longest", "shape"), [(0, 70, (1, 2, 7, 9)), (1, 6, (1, 1, 128, 40))])
def test_the_delta_rule_has_its_definitions_gradient_and_the_same_bits_in_sampling(
    bf16, seed, longest, shape
):
    """It always computes in fp32."""
    torch.manual_seed(seed)
    device, kernels = replace(bf16, dtype=torch.float32), Operators(**kernels_for(bf16, True))
    tree, nodes, parents = cases.random_tree(seed, longest)
    inputs, segments = cases.delta_inputs(len(parents), *shape), Segments.of_tree(tree, 3, device.place)
    trained = []

    def on_tree(*tensors):
        trained.append(kernels.delta_rule(*tensors, segments, None))
        return trained[0]

    assert_twins(
        device, on_tree, lambda *x: cases.delta_rule_by_definition(parents, *x), *inputs, tolerance=1e-5
    )
    sampled = cases.delta_rule_as_in_sampling(kernels, nodes[0], put(device, *inputs))
    assert torch.equal(sampled.cpu(), trained[0].detach().cpu()[nodes[0]])


@pytest.mark.parametrize(("width", "activated"), [(3, False), (4, True)])
def test_the_convolution(device, kernels, width, activated):
    tree, nodes, _ = cases.random_tree(width, 20)
    assert_twins(
        device,
        lambda *x: cases.convolution_on_tree(kernels, tree, *x, activated),
        lambda *x: cases.convolution_by_definition(nodes, *x, activated),
        torch.randn(len(tree.end), 300),
        torch.randn(300, width),
    )


def test_gates(device, kernels):
    logits, parameters = 10 * torch.randn(2, 70, 5), torch.randn(2, 5)
    ours, twin = (lambda *x, of=of: torch.stack(of.delta_gates(*x)).to(x[0]) for of in (kernels, TWINS))
    assert_twins(device, ours, twin, *logits, *parameters)
    rows, *parameters = put(device, logits[0], *parameters)
    assert_rows_alone_have_the_same_bits(lambda x: kernels.delta_gates(x, x, *parameters)[0], rows, 0)


@pytest.mark.parametrize(("experts", "count", "normalised"), [(256, 8, True), (5, 2, False)])
def test_routing_with_ties_and_a_nan(device, kernels, experts, count, normalised):
    logits = torch.randn(20, experts).mul(4).round() / 4
    ours, twin = (lambda x, of=of: of.route(x, count, normalised)[0].to(x) for of in (kernels, TWINS))
    assert_twins(device, ours, twin, logits)
    assert_rows_alone_have_the_same_bits(ours, *put(device, logits), 0)
    logits[3, 2] = torch.nan
    weights, chosen = kernels.route(*put(device, logits), count, normalised)
    assert torch.equal(chosen.cpu(), TWINS.route(logits, count, normalised)[1])
    assert weights[3, 0].isnan()


@pytest.mark.parametrize(
    ("seed", "rows", "depth", "outputs"), [(0, 9, 136, 70), (1, 700, 48, 130), (2, 200, 4, 3)]
)
def test_grouped_layers_have_the_bits_of_single_ones(device, kernels, seed, rows, depth, outputs):
    weights = torch.randn(4, depth, outputs).mT if seed % 2 else torch.randn(4, outputs, depth)
    inputs, offsets = torch.randn(rows, depth), cases.random_groups(seed, rows, 4)
    ours, twin = (
        lambda x, w, of=of: of.grouped_linear(x, w, offsets.to(x.device)) for of in (kernels, TWINS)
    )
    assert_twins(device, ours, twin, inputs, weights)
    (inputs, weights), last = put(device, inputs, weights), int(torch.searchsorted(offsets, rows)) - 1
    alone = kernels.grouped_linear(
        inputs[-1:], weights[last : last + 1], torch.arange(2, device=device.place)
    )
    assert torch.equal(ours(inputs, weights)[-1:], alone)
