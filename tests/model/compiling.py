"""Compile the Triton kernels for a GPU that is not here: `python -m tests.model.compiling 90`.

The product's own wrappers run on CPU tensors of real models' shapes, and each launch compiles instead of
running. So tiles and specialisations are those of a real run. It prints a line of JSON for each variant.
"""

import json
import re
import subprocess
import sys
import tempfile

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from groupwise.model.device import Device
from groupwise.model.kernels.plain import SILU
from groupwise.model.kv_cache import PAGE_BITS, AttentionShape, KVCache
from groupwise.model.operators import Operators, kernels_for
from groupwise.model.segments import Segments
from groupwise.model.tree import Spans, TokenTree

HOST = torch.device("cpu")
SHAPES = {
    "SmolLM2": AttentionShape(9, 3, 64, 64, None, None),
    "Qwen3": AttentionShape(16, 8, 128, 128, None, None),
    "Gemma 2": AttentionShape(8, 4, 256, 256, 4096, 50.0),
    "gpt-oss": AttentionShape(64, 8, 64, 64, 128, None, has_sinks=True),
}


class Driver:
    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda _: 0


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "binary": compiled.hash,
        "shared_bytes": compiled.metadata.shared,
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": sorted(set(re.findall(r"wgmma|tcgen05|mma\.sync", code))),
        "prefetches": "cp.async" in code,
        "atomics": bool(re.search(r"\b(atom|red)\.global", code)),
    }


def attend(operators, fastest, shape, dtype, label):
    spans = TokenTree.merge([np.arange(300), np.arange(5, 50)])[0].spans(HOST)
    q, k, v = (
        torch.zeros(345, heads, shape.key_width, dtype=dtype, requires_grad=True)
        for heads in (shape.heads, shape.key_heads, shape.key_heads)
    )
    settings = (
        0.1,
        shape.window,
        shape.cap,
        torch.zeros(shape.heads, dtype=dtype) if shape.has_sinks else None,
    )
    label("training")
    operators.attention(q, k, v, spans, *settings).sum().backward()
    with torch.no_grad():
        cache, step = (
            KVCache([shape], 9, Device(HOST, dtype)).layers[0],
            Spans.of([([1], 3, 4)], HOST, PAGE_BITS),
        )
        label("decoding")
        operators.store_(*cache, torch.arange(1), k[:1], v[:1])
        operators.attention(q[:1], *cache, step, *settings)
        label("fastest decoding")
        fastest.attention(q[:1], *cache, step, *settings)
    label("any")
    angles = torch.zeros(2, 1, len(q), shape.key_width)
    sum(
        part.sum() for part in operators.rotate(q[None].transpose(1, 2), k[None].transpose(1, 2), *angles)
    ).backward()


def others(operators, dtype, label):
    weight = torch.zeros(1024, 4096, dtype=dtype)
    label("any")
    operators.unpack(torch.zeros(2048, dtype=torch.uint8), torch.zeros(64), torch.zeros(16), 64, 4096, dtype)
    for rows, name in (64, "decoding"), (2048, "training"):
        label(name)
        inputs = torch.zeros(rows, 4096, dtype=dtype, requires_grad=True)
        operators.linear(inputs, weight, None)
        operators.linears(inputs, [weight] * 3, [weight[0]] * 3)
        logits = operators.logits(inputs, weight, None)
        for width, kind in (128, dtype), (4096, torch.float32):
            operators.rms_norm(inputs[:, :width].to(kind), weight[0, :width], 1e-6, 0.0).sum().backward()
        operators.gated_linear(inputs, inputs, weight, SILU).sum().backward()
        shifts = operators.log_softmax_(logits, torch.ones(rows), 1.0, 30.0)[0]
        operators.spread_(logits, shifts, shifts, 30.0)
        operators.draw(logits, torch.arange(rows), torch.zeros(rows, dtype=torch.float64))


def hybrid(operators, dtype, label):
    """The recurrent layers and the experts of Qwen3.5-35B-A3B, with fewer experts."""
    tree = Segments.of_tree(TokenTree.merge([np.arange(600)])[0], 3, HOST)
    step = Segments.of_step(list(map(torch.from_numpy, Segments.step_arrays(*np.ones((2, 64), np.int64), 3))))
    for segments, states, name in (step, torch.zeros(2, 32, 128, 128), "decoding"), (tree, None, "training"):
        label(name)
        tokens, is_training = len(segments.taps), states is None
        q, v = (torch.zeros(tokens, heads, 128, requires_grad=is_training) for heads in (16, 32))
        rows = torch.zeros(tokens, 2048, dtype=dtype, requires_grad=is_training)
        operators.convolve(rows, segments.taps, torch.zeros(2048, 4, dtype=dtype), True)
        gates = operators.delta_gates(
            *torch.zeros(2, tokens, 32, dtype=dtype), *torch.zeros(2, 32, dtype=dtype)
        )
        operators.route(rows[:, :256], 8, True)
        weights = torch.zeros(4, 1024, 2048, dtype=dtype, requires_grad=is_training)
        results = (
            operators.delta_rule(q, q, v, *gates, segments, states),
            operators.grouped_linear(rows, weights, torch.arange(5)),
        )
        if is_training:
            label("backward")
            sum(result.sum() for result in results).backward()


def main(architecture, dtype="bfloat16"):
    triton.runtime.driver.set_active(Driver(int(architecture)))
    dtype, labels, run = getattr(torch, dtype), {}, triton.JITFunction.run

    def compile_only(self, *arguments, **options):
        print(json.dumps(labels | describe(run(self, *arguments, **options | {"warmup": True}))), flush=True)

    triton.JITFunction.run = compile_only
    # What cuBLAS would multiply is never read, and a CPU may take a minute over it in bf16.
    torch.Tensor.__matmul__ = lambda a, b: a.new_zeros(*a.shape[:-1], b.shape[-1])
    exact, fastest = (
        Operators(**kernels_for(Device(torch.device("cuda"), dtype), on)) for on in (True, False)
    )
    others(exact, dtype, lambda name: labels.update(model="any", use=name))
    hybrid(exact, dtype, lambda name: labels.update(model="Qwen3.5", use=name))
    for model, shape in SHAPES.items():
        attend(exact, fastest, shape, dtype, lambda name, model=model: labels.update(model=model, use=name))


if __name__ == "__main__":
    main(*sys.argv[1:])
