"""A model written and compiled with plain TVM, which then runs on kvffi's cache unchanged."""

import numpy as np
import tvm
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache, RopeMode, TIRPagedKVCache
from tvm_ffi import Shape

import kvffi

VOCAB, LAYERS, HEADS, DIM = 256, 2, 4, 64
TARGET = tvm.target.Target.from_device(tvm.cpu())


class Network(nn.Module):
    """Knows nothing of kvffi."""

    def __init__(self):
        self.embedding = nn.Embedding(VOCAB, HEADS * DIM)
        self.qkv = nn.ModuleList([nn.Linear(HEADS * DIM, 3 * HEADS * DIM) for _ in range(LAYERS)])

    def forward(self, tokens: nn.Tensor, cache: PagedKVCache):
        x = self.embedding(tokens)
        for layer, project in enumerate(self.qkv):
            qkv = project(x).reshape(1, -1, 3 * HEADS, DIM)
            x = x + cache.attention_with_fused_qkv(layer, qkv, HEADS, DIM**-0.5).reshape(*x.shape)
        return x

    def create_cache(self) -> PagedKVCache:
        return TIRPagedKVCache(
            attn_kind="mha",
            max_batch_size=4,
            max_total_seq_len=4096,
            prefill_chunk_size=4096,
            page_size=16,
            support_sliding_window=0,
            layer_partition=relax.ShapeExpr([0, LAYERS]),
            num_hidden_layers=LAYERS,
            num_attention_heads=HEADS,
            num_key_value_heads=HEADS,
            qk_head_dim=DIM,
            v_head_dim=DIM,
            mla_original_qk_head_dim=0,
            mla_original_v_head_dim=0,
            rope_mode=RopeMode.NORMAL,
            rope_scale=1,
            rope_theta=10000,
            rope_scaling={},
            rope_ext_factors=relax.prim_value(0),
            rotary_dim=DIM,
            enable_disaggregation=False,
            dtype="float32",
            target=TARGET,
        )


class Model:
    """Compiles the network with random weights, and drives it with TVM's own functions."""

    def __init__(self):
        inputs = {"tokens": nn.spec.Tensor(["n"], "int32"), "cache": nn.spec.Object(PagedKVCache)}
        packed = {"$": {"param_mode": "packed", "effect_mode": "none"}}
        bare = {"$": {"param_mode": "none", "effect_mode": "none"}}
        module, weights = Network().export_tvm({"forward": inputs | packed, "create_cache": bare})
        self.vm = relax.VirtualMachine(tvm.compile(module, TARGET), tvm.cpu())
        rng = np.random.default_rng(0)
        arrays = (rng.standard_normal([*map(int, w.shape)], np.float32) / 8 for _, w in weights)
        self.weights = [tvm.runtime.tensor(array) for array in arrays]

    def run(self, cache, seq_id, tokens):
        """Appends the tokens to a sequence, and returns the last one's hidden state."""
        builtin("begin_forward")(cache, Shape([seq_id]), Shape([len(tokens)]))
        ids = tvm.runtime.tensor(np.array(tokens, np.int32))
        hidden = self.vm["forward"](ids, cache, self.weights)
        builtin("end_forward")(cache)
        return hidden.numpy()[-1]


def builtin(name):
    return tvm.get_global_func(f"vm.builtin.kv_state_{name}")


if __name__ == "__main__":
    model, prompt = Model(), list(b"A KV cache keeps the keys and values of earlier tokens.")
    theirs = model.vm["create_cache"]()
    with kvffi.install():  # or leave this out, and set KVFFI_INSTALL=1
        ours = model.vm["create_cache"]()

    for cache in (theirs, ours):
        builtin("add_sequence")(cache, 0)
    np.testing.assert_allclose(model.run(ours, 0, prompt), model.run(theirs, 0, prompt), atol=1e-3)

    ours.publish(0, prompt)  # the model's cache has all of kvffi's methods
    print(
        f"Both caches agree. A second prompt reuses {ours.add_sequence(1, tokens=prompt)} tokens."
    )
