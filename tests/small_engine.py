"""A small model in a real library, and a host that calls it in the order of MLC-LLM's engine.

The library's functions hand their arithmetic to NumPy, so that it takes no time to compile.
"""

import collections
import functools
import json

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.frontend.nn.llm.position_embedding import llama_rope_with_position_map
from tvm_ffi import Shape

VOCAB, LAYERS, HEADS, DIM, THETA = 50, 2, 2, 16, 500.0
WIDTH, FULL, SLIDING = HEADS * DIM, 0, 3
STEPS = ["prefill", "decode", "batch_decode", "batch_verify", "prefill_to_last_hidden_states"]
TAKE_POSITIONS = ["batch_prefill", "batch_extend"]
METADATA = {"model_type": "llama", "kv_state_kind": "kv_cache", "sliding_window_size": -1}
INITIAL = [np.linspace(-1, 1, WIDTH), np.zeros((1, WIDTH))]
"""The states of each of a hybrid's layers, in a new sequence."""

rows_run = collections.Counter()
"""By function, in this process."""
failing_layers = set()


def builtin(name):
    return tvm.get_global_func(f"vm.builtin.{name}")


def tensor(values, dtype=np.float32):
    return tvm.runtime.tensor(np.asarray(values, dtype))


def rotated(x, positions, theta):
    angles = np.asarray(positions)[:, None, None] * theta ** -(np.arange(DIM // 2) / (DIM // 2))
    first, second = np.split(x, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@functools.cache
def split_rotary():
    kernel = llama_rope_with_position_map(THETA, 1, DIM, HEADS, 1, "float32", {})
    return tvm.tirx.build(kernel, target="llvm")


@tvm_ffi.register_global_func("tests.engine.arguments", override=True)
def constructor_arguments(description, *sizes):
    kinds, layer_window = json.loads(description)
    sizes = Shape([*(size[0] for size in sizes), *layer_window])
    shape = Shape([0, LAYERS]), HEADS, 1, DIM, DIM, Shape(kinds), False
    kernels = *[None] * 11, split_rotary().main, *[None] * 3
    return [sizes, *shape, 1, 1.0, THETA, None, tensor(0), *kernels]


@tvm_ffi.register_global_func("tests.engine.state_arguments", override=True)
def state_arguments(sequences, history):
    def get(storage, slots, turns, out):
        out.copyfrom(storage.numpy()[slots.numpy(), turns.numpy()])

    def put(storage, slots, turns, value):
        values = storage.numpy()
        values[slots.numpy(), (turns.numpy() + 1) % history[0]] = value.numpy()
        storage.copyfrom(values)

    return [LAYERS, sequences[0], history[0], [get] * 2, [put] * 2, list(map(tensor, INITIAL))]


def recur(x, average, last):
    """A hybrid's layer for one sequence: its result, and its two new states."""
    out = []
    for row in x:
        average = 0.98 * average + 0.02 * row
        out.append(0.7 * row + average + 0.3 * last[0])
        last = row[None]
    return np.array(out), average, last


def recur_batch(state, layer, x, last_rows):
    before = [tvm.runtime.empty((len(last_rows), *each.shape), "float32") for each in INITIAL]
    for index, out in enumerate(before):
        builtin("rnn_state_get")(state, layer, index, out)
    parts = np.split(x, last_rows[:-1] + 1)
    out, *after = zip(*map(recur, parts, *(each.numpy() for each in before)), strict=True)
    for index, values in enumerate(after):
        assert builtin("rnn_state_set")(state, layer, index, tensor(values)).same_as(state)
    return np.concatenate(out)


@tvm_ffi.register_global_func("tests.engine.embed", override=True)
def embed(ids, weights):
    return tensor(weights[0].numpy()[ids.numpy()])


@tvm_ffi.register_global_func("tests.engine.step", override=True)
def step(name, rows, *rest):
    positions = rest[: name in TAKE_POSITIONS]
    cache, *states, weights = rest[len(positions) :]
    x = rows.numpy().reshape(-1, WIDTH)
    rows_run[name] += len(x)
    table, *matrices = (weight.numpy() for weight in weights)
    attend = builtin("attention_kv_cache_attention_with_fused_qkv")
    for layer, matrix in enumerate(matrices):
        if layer in failing_layers:
            raise RuntimeError("the model failed")
        for state in states:
            x = recur_batch(
                state, layer, x, positions[0].numpy() if positions else np.arange(len(x))
            )
        out = tvm.runtime.empty((len(x), HEADS, DIM), "float32")
        attend(cache, layer, DIM**-0.5, tensor((x @ matrix).reshape(len(x), -1, DIM)), out)
        x = x + out.numpy().reshape(x.shape)
    if name in ("prefill", "extend") or positions:
        x = x[positions[0].numpy() if positions else [-1]]
    return [tensor(x @ table.T), cache]


def expected_logits(weights, tokens, window=np.inf, local_theta=THETA, hybrid=False):
    """Of every token, in float64, for a model whose first layer may slide."""
    table, *matrices = (weight.numpy().astype(np.float64) for weight in weights)
    x, index = table[tokens], np.arange(len(tokens))
    distance = index[:, None] - index
    for matrix, reach, theta in zip(matrices, (window, np.inf), (local_theta, THETA), strict=True):
        x = recur(x, *INITIAL)[0] if hybrid else x
        q, k, v = np.split((x @ matrix).reshape(len(x), -1, DIM), [HEADS, HEADS + 1], axis=1)
        scores = np.einsum("qhd,kd->hqk", rotated(q, index, theta), rotated(k, index, theta)[:, 0])
        shares = np.exp(scores * DIM**-0.5) * ((distance >= 0) & (distance < reach))
        out = shares / shares.sum(-1, keepdims=True) @ v[:, 0]
        x = x + out.transpose(1, 0, 2).reshape(x.shape)
    return x @ table.T


def build_library(path, kinds=(FULL, FULL), layer_window=(), extend=False, **metadata):
    """`layer_window` has the size that the model passes to the constructor, if it passes one."""
    text = getattr(relax, "StringImm", None) or tvm.ir.StringImm
    builder, anything = relax.BlockBuilder(), relax.AnyType()

    def call(name, arguments, result=anything):
        return builder.emit(relax.Call(relax.ExternFunc(name), arguments, ty_args=[result]))

    def define(name, arity, body):
        arguments = [relax.Var(f"argument_{i}", anything) for i in range(arity)]
        with builder.function(name, arguments, pure=False):
            builder.emit_func_output(body(arguments))

    def create(sizes):
        description = text(json.dumps([kinds, layer_window]))
        listed = call(
            "tests.engine.arguments", [description, *sizes], relax.TupleType([anything] * 28)
        )
        return call("vm.builtin.paged_attention_kv_cache_create", [listed[i] for i in range(28)])

    def create_state(sizes):
        listed = call("tests.engine.state_arguments", sizes, relax.TupleType([anything] * 6))
        return call("vm.builtin.rnn_state_create", [listed[i] for i in range(6)])

    hybrid = metadata.get("kv_state_kind") == "hybrid"
    if hybrid:
        define("create_rnn_state", 2, create_state)
    define("create_tir_paged_kv_cache", 5, create)
    define("embed", 2, lambda arguments: call("tests.engine.embed", arguments))
    define("_metadata", 0, lambda _: text(json.dumps(METADATA | metadata)))
    for name in [*STEPS, "batch_prefill", *["extend", "batch_extend"] * extend]:
        arity = 3 + (name in TAKE_POSITIONS) + hybrid
        define(name, arity, lambda own, name=name: call("tests.engine.step", [text(name), *own]))
    tvm.compile(builder.get(), "llvm").export_library(str(path))
    return path


def random_weights(seed=0):
    rng = np.random.default_rng(seed)
    matrices = rng.standard_normal((LAYERS, WIDTH, (HEADS + 2) * DIM)) * WIDTH**-0.5
    return [tensor(rng.standard_normal((VOCAB, WIDTH))), *map(tensor, matrices)]


class Engine:
    """Loads the library and creates its cache, under whatever kvffi.install is in force."""

    def __init__(self, library, weights=None, tokens=4096, history=1):
        self.weights = random_weights() if weights is None else weights
        self.model = relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())
        self.window = json.loads(self.model["_metadata"]())["sliding_window_size"]
        sizes = 8, tokens, 256, 16, int(self.window > 0)
        self.cache = self.model["create_tir_paged_kv_cache"](*(Shape([size]) for size in sizes))
        self.states = []
        if self.model.module.implements_function("create_rnn_state"):
            self.states = [self.model["create_rnn_state"](Shape([8]), Shape([history]))]

    def call(self, name, *arguments):
        prefix = (
            "attention_kv_cache_" if name.startswith(("enable", "commit", "get")) else "kv_state_"
        )
        shapes = [Shape(own) if isinstance(own, list) else own for own in arguments]
        result = builtin(prefix + name)(self.cache, *shapes)
        for state in self.states if prefix == "kv_state_" else ():
            builtin(prefix + name)(state, *shapes)
        return result

    def add(self, seq):
        self.call("add_sequence", seq)
        self.enable_window(seq)

    def enable_window(self, seq):
        if self.window > 0:
            self.call("enable_sliding_window_for_seq", seq, self.window, 4)

    def embed(self, ids):
        return self.model["embed"](tensor(ids, np.int32), self.weights).numpy()

    def rows(self, parts):
        """A part is a list of ids or an array of rows. Neighbouring lists are embedded at once."""
        rows, ids = [], []
        for part in [*parts, np.zeros((0, WIDTH))]:
            if isinstance(part, list):
                ids += part
            else:
                rows, ids = [*rows, *[self.embed(ids) for _ in ids[:1]], part], []
        return np.concatenate(rows)

    def run(self, name, batch, rows, *positions, tree=()):
        """`batch` has each sequence's number of rows."""
        self.call("begin_forward", list(batch), list(batch.values()), *tree)
        arguments = tensor(rows[None]), *positions, self.cache, *self.states, self.weights
        logits = self.model[name](*arguments)[0]
        self.call("end_forward")
        return logits.numpy()

    def prefill(self, prompts):
        """`prompts` has each sequence's parts."""
        counts = {seq: sum(map(len, parts)) for seq, parts in prompts.items()}
        rows = self.rows([part for parts in prompts.values() for part in parts])
        if len(counts) == 1 and not self.states:
            return self.run("prefill", counts, rows)
        last_rows = tensor(np.cumsum(list(counts.values())) - 1, np.int32)
        return self.run("batch_prefill", counts, rows, last_rows)

    def decode(self, tokens):
        name = "decode" if len(tokens) == 1 and not self.states else "batch_decode"
        return self.run(name, dict.fromkeys(tokens, 1), self.embed(list(tokens.values())))

    def verify(self, seq, tokens, parents, leaf):
        logits = self.run("batch_verify", {seq: len(tokens)}, self.embed(tokens), tree=[parents])
        self.call("commit_accepted_token_tree_nodes", [seq], [leaf])
        return logits

    def ask(self, *parts):
        """Prefills a new sequence. Returns its logits, and how many rows the model ran."""
        self.add(99)
        before = rows_run.total()
        logits = self.prefill({99: parts})
        self.call("remove_sequence", 99)
        return logits, rows_run.total() - before
