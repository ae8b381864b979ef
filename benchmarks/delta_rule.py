"""The fused gated delta rule against the two functions that transformers runs on a CPU.

It gives the time for one layer of Qwen3.5. A step runs several, as the model does, so that their
states do not all stay in the processor's cache. It needs PyTorch.
"""

from __future__ import annotations

import argparse
from typing import Any

from timing import alternate, processor, use_threads

HEAD_DIM = 128
# The layers and sequences of a step, and the tokens of each sequence.
STEPS = {"decode": (18, 1, 1), "decode, 4 sequences": (18, 4, 1), "prefill of 512": (2, 1, 512)}
TARGET = 7


def compare(
    layers: int, sequences: int, tokens: int, key_heads: int, heads: int, dtype: str
) -> list[float]:
    """The seconds of transformers and of kvffi. Each call goes on from the state of the last."""
    import torch
    import transformers
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    import kvffi

    transformers.logging.set_verbosity_error()  # it warns that these functions are slow
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(sequences, tokens, count, HEAD_DIM).to(getattr(torch, dtype))
        for count in (key_heads, key_heads, heads)
    )
    decay, beta = -0.1 * torch.rand(sequences, tokens, heads), torch.rand(sequences, tokens, heads)
    rule = (
        qwen.torch_chunk_gated_delta_rule if tokens > 1 else qwen.torch_recurrent_gated_delta_rule
    )
    states = torch.zeros(layers, sequences, heads, HEAD_DIM, HEAD_DIM)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}

    def theirs() -> Any:
        for state in states:
            out, after = rule(q, k, v, g=decay, beta=beta, initial_state=state, **options)
            state.copy_(after)  # as its cache does
        return out.flatten(0, 1)

    cache = kvffi.PagedKVCache(
        num_layers=1,
        num_qo_heads=1,
        num_kv_heads=1,
        head_dim=1,
        max_tokens=1 << 22,
        states=[kvffi.State((heads, HEAD_DIM, HEAD_DIM))] * layers,
    )
    for seq in range(sequences):
        cache.add_sequence(seq)
    rows = [x.flatten(0, 1) for x in (q, k, v, decay, beta)]

    def ours() -> Any:
        with cache.forward(range(sequences), [tokens] * sequences):
            for layer in range(layers):
                out = torch.from_dlpack(cache.gated_delta_rule(layer, *rows, normalize=True))
        return out

    with torch.inference_mode():
        for _ in range(3):
            torch.testing.assert_close(ours(), theirs(), rtol=1e-2, atol=1e-4)
        return [each / layers for each in alternate({"theirs": theirs, "ours": ours}).values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--key-heads", type=int, default=16)
    parser.add_argument("--heads", type=int, default=16, help="16 in Qwen3.5-0.8B, 32 in 9B")
    arguments = parser.parse_args()
    use_threads(arguments.threads)
    print(f"{processor()}, {arguments.threads} threads, {arguments.dtype}; the target is {TARGET}x")
    print(f"{'':20}{'transformers':>14}{'kvffi':>12}")
    for name, step in STEPS.items():
        theirs, ours = compare(*step, arguments.key_heads, arguments.heads, arguments.dtype)
        print(f"{name:20}{theirs * 1e6:11,.0f} us{ours * 1e6:9,.0f} us{theirs / ours:7.1f}x")


if __name__ == "__main__":
    main()
