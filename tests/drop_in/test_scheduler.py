"""A compiled model with a window, under a scheduler that trusts the cache's counts."""

import collections

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache, TIRPagedKVCache
from tvm_ffi import Shape

import kvffi
from tvm_cache import NORMAL_ROPE

VOCAB, LAYERS, HEADS, DIM = 97, 2, 2, 64
SEQUENCES, TOKENS, CHUNK, PAGE, WINDOW, SINKS, ANSWER = 5, 64, 40, 16, 72, 24, 70
TARGET = tvm.target.Target.from_device(tvm.cpu())


class Network(nn.Module):
    def __init__(self):
        self.embedding = nn.Embedding(VOCAB, HEADS * DIM)
        self.qkv = nn.ModuleList([nn.Linear(HEADS * DIM, 3 * HEADS * DIM) for _ in range(LAYERS)])
        self.head = nn.Linear(HEADS * DIM, VOCAB)

    def forward(self, tokens: nn.Tensor, cache: PagedKVCache):
        x = self.embedding(tokens)
        for layer, project in enumerate(self.qkv):
            qkv = project(x).reshape(1, -1, 3 * HEADS, DIM)
            x = x + cache.attention_with_fused_qkv(layer, qkv, HEADS, DIM**-0.5).reshape(*x.shape)
        return self.head(x)

    def create_cache(self) -> PagedKVCache:
        return TIRPagedKVCache(
            *("mha", SEQUENCES, TOKENS, CHUNK, PAGE, 1, relax.ShapeExpr([0, LAYERS]), LAYERS),
            *(HEADS, HEADS, DIM, DIM, 0, 0, NORMAL_ROPE, 1, 10000, {}, relax.prim_value(0), DIM),
            *(False, "float32", TARGET),
        )


@pytest.fixture(scope="module")
def model():
    inputs = {"tokens": nn.spec.Tensor(["n"], "int32"), "cache": nn.spec.Object(PagedKVCache)}
    packed, bare = ({"$": {"param_mode": x, "effect_mode": "none"}} for x in ("packed", "none"))
    module, weights = Network().export_tvm({"forward": inputs | packed, "create_cache": bare})
    rng = np.random.default_rng(0)
    arrays = (rng.standard_normal([*map(int, w.shape)], np.float32) / 5 for _, w in weights)
    vm = relax.VirtualMachine(tvm.compile(module, TARGET), tvm.cpu())
    return vm, [tvm.runtime.tensor(array) for array in arrays]


class Scheduler:
    """Forks each request from one system prompt, and admits and preempts as MLC-LLM does."""

    def __init__(self, vm, weights, cache):
        self.vm, self.weights, self.cache, self.events = vm, weights, cache, []

    def call(self, name, *arguments):
        return tvm.get_global_func("vm.builtin." + name)(self.cache, *arguments)

    def available(self):
        self.events.append(self.call("attention_kv_cache_get_num_available_pages"))
        return self.events[-1]

    def step(self, batch):
        lengths = [len(tokens) for tokens in batch.values()]
        self.call("kv_state_begin_forward", Shape(list(batch)), Shape(lengths))
        ids = tvm.runtime.tensor(np.concatenate(list(batch.values())).astype(np.int32))
        logits = self.vm["forward"](ids, self.cache, self.weights).numpy()
        self.call("kv_state_end_forward")
        return logits[np.cumsum(lengths) - 1].argmax(-1).tolist()

    def admit(self, seq, tokens):
        self.call("kv_state_fork_sequence", 0, seq, -1)
        self.call("attention_kv_cache_enable_sliding_window_for_seq", seq, WINDOW, SINKS)
        for first in range(0, len(tokens), CHUNK):
            (token,) = self.step({seq: tokens[first : first + CHUNK]})
        tokens.append(token)

    def serve(self, system, prompts):
        self.call("kv_state_add_sequence", 0)
        self.step({0: system})
        texts = dict(enumerate(map(list, prompts), 1))
        waiting, running = collections.deque(texts), []
        while waiting or running:
            while waiting and len(running) < SEQUENCES - 1:
                needed = min(len(texts[waiting[0]]), WINDOW) // PAGE + 2
                if needed + len(running) > self.available():
                    break
                running.append(waiting.popleft())
                self.admit(running[-1], texts[running[-1]])
            while len(running) > self.available():
                self.events.append("preempted")
                waiting.appendleft(running.pop())
                self.call("kv_state_remove_sequence", waiting[0])
            self.events.append(f"batch of {len(running)}")
            tokens = self.step({seq: texts[seq][-1:] for seq in running})
            for seq, token in zip(list(running), tokens, strict=True):
                texts[seq].append(token)
                if len(texts[seq]) >= len(prompts[seq - 1]) + ANSWER:
                    running.remove(seq)
                    self.call("kv_state_remove_sequence", seq)
        return texts


def test_forked_requests_on_a_nearly_full_pool_get_tvms_tokens(model, rng):
    vm, weights = model
    system, *prompts = (rng.integers(VOCAB, size=n).tolist() for n in (21, 5, 30, 11, 47, 3, 18))
    theirs = Scheduler(vm, weights, vm["create_cache"]())
    with kvffi.install():
        ours = Scheduler(vm, weights, vm["create_cache"]())
    assert isinstance(ours.cache, kvffi.PagedKVCache)
    texts = ours.serve(system, prompts)
    assert texts == theirs.serve(system, prompts)
    assert ours.events == theirs.events
    assert {"preempted", "batch of 3"} <= set(ours.events)
    assert len(set(texts[1])) > 5  # the answers depend on the context
