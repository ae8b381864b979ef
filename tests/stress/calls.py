"""A valid call of every registered function, for `test_arguments.py` to spoil."""

import dataclasses
import functools
import json

import numpy as np
import tvm_ffi

import kvffi
from kvffi._ffi import get
from reference import make_cache


@dataclasses.dataclass
class Free:
    """An argument that may be any value of its type, such as an id."""

    value: object


def numbers(*shape, dtype=np.float16):
    return np.sin(np.arange(np.prod(shape))).reshape(shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


CPU, FLOAT16 = tvm_ffi.device("cpu"), tvm_ffi.dtype("float16")
KEY, HELD, NEW_KEY, DECODER = (0, 1, 0), (1, 2, 0), (0, Free(9), Free(0)), (3, 0)
OPTIONS = {
    "num_layers": 2,
    "num_qo_heads": 4,
    "num_kv_heads": 2,
    "head_dim": 32,
    "page_size": 16,
    "max_tokens": 64,
    "dtype": "float16",
    "kv_dtype": "q8",
    "model_id": "m",
    "layer_windows": [0, 8],
    "layers": [{"chunk": 8, "softcap": 5.0, "sink_logits": [0.5] * 4, "v_head_dim": 16}, {}],
    "window_tokens": 32,
    "states": [{"shape": [2, 3], "dtype": "float32"}],
    "max_checkpoints": 4,
    "rope": {"theta": 1e4, "scale": 1.0, "dim": 16, "interleaved": False, "inline": False},
    "retrieval": {"budget": 256, "first": 16, "latest": 16, "dense_layers": 1, "token_step": 2},
}


class World:
    """Objects in the states that the calls need. Each is made when a call first names it."""

    def __init__(self, library):
        self.library, self.folder = str(library), str(library.parent)
        self.q, self.k, self.v, self.out = (numbers(3, heads, 32) for heads in (4, 2, 2, 4))
        self.lse = numbers(3, 4, dtype=np.float32)
        self.state = numbers(1, 4, 32, 32, dtype=np.float32)

    def new_cache(self, **options):
        """Sequence 0 has 40 tokens, and sequence 1 none."""
        cache = make_cache(model_id="m", max_tokens=256, **options)
        cache.add_sequence(0)
        cache.add_sequence(1)
        kv = numbers(2, 2, 40, options.get("num_kv_heads", 2), 32)
        cache.write(0, *kv[: 1 if "latent_dim" in options else 2])
        return cache

    @functools.cached_property
    def cache(self):
        return self.new_cache()

    @property
    def latent(self):
        self.cache = self.new_cache(num_kv_heads=1, latent_dim=16)
        return self.cache

    def begun(self, cache=None, tree=None):
        get("kvffi.cache.begin_forward")(cache or self.cache, [0], [3], tree)
        return self.cache

    def appended(self):
        self.begun().append(0, self.k, self.v)
        return self.cache

    def scoped(self):
        get("kvffi._step.begin")(self.cache, [0], [3], None, 5, None)
        return self.cache

    def with_tree(self):
        get("kvffi.cache.end_forward")(self.begun(tree=[-1, 0, 0]))
        return self.cache

    def retrieved(self):
        self.cache = self.new_cache(retrieval=kvffi.Retrieval(dense_layers=0, measure=True))
        with self.cache.forward([0], [1]):
            for layer in (0, 1):
                self.cache.attention(layer, self.q[:1], self.k[:1], self.v[:1])
        return self.cache

    def hybrid(self, in_step=False):
        """Sequence 0 has its states."""
        self.cache = self.new_cache(states=[kvffi.State((4, 32, 32))])
        self.cache.write_states(0, [self.state[0]])
        return self.begun() if in_step else self.cache

    def delta_rule(self):
        gates = -abs(self.lse), abs(self.lse)
        return self.hybrid(in_step=True), 0, self.k, self.v, self.q, *gates, 0.5, True, self.out

    def file(self):
        self.cache.save(0, "snapshot", durable=False)
        return "snapshot"

    def encoded(self):
        return np.from_dlpack(get("kvffi._snapshot.encode")(self.cache, 0, 0, 40, None, "", None))

    def checkpoint(self):
        return get("kvffi._builtin.attention_kv_cache_get_checkpoint_metadata")(self.cache, 0)

    def group(self):
        return numbers(*json.loads(self.checkpoint())["groups"][0]["shape"])

    def importing(self, groups=()):
        pages, builtin = self.group(), "kvffi._builtin.attention_kv_cache_"
        get(builtin + "prepare_import")(self.cache, 0, self.checkpoint())
        for group in groups:
            get(builtin + "import_page_group")(self.cache, 0, group, pages)
        return self.cache, 0, *(() if groups else (0, pages))

    def attached(self):
        kvffi.Transfer(f"store-{id(self)}").attach(self.cache, rank=0, timeout=0)
        return self.cache

    def invited(self):
        receiver = self.new_cache()
        kvffi.Transfer(f"store-{id(self)}").attach(receiver, rank=1)
        self.receiver, prepare = receiver, get("kvffi._builtin.kv_cache_disagg_prepare_recv")
        return self.attached(), 0, 0, list(prepare(receiver, 1, 50)), 1

    def held(self):
        return get("kvffi._sequence.hold")(self.cache, 0, None)

    def backlog(self):
        self.cache.publish(0, range(40))
        return get("kvffi._backlog.open")(self.cache)

    def taken(self):
        return get("kvffi._backlog.take")(self.backlog(), False)["handle"]

    def sending(self):
        return get("kvffi._hand_off.open_sender")(self.cache, 0, None, 0, 40)[0]

    def stopped(self):
        """Another stream waits for the next layer."""
        get("kvffi._hand_off.stop")(stream := self.sending())
        return stream

    def receiving(self, filled=False):
        stream = get("kvffi._hand_off.open_receiver")(self.cache, 1, None, 40, False)
        for layer in range(2 * filled):
            get("kvffi._hand_off.fill")(stream, self.part(layer), "a part")
        return stream

    def part(self, layer=0):
        return np.from_dlpack(get("kvffi._hand_off.encode")(self.sending(), layer, 0, 40, True))

    @functools.cached_property
    def manager(self):
        manager = kvffi.KvCacheManager()
        self.batch = manager.add_batch([numbers(8)])
        manager.bind(kvffi.RequestKey(1), self.batch, size=8)
        manager.bind_sequence(kvffi.PrefixKey(2), self.cache, 0)
        manager.save_decoder_cache(kvffi.RequestKey(3), numbers(8))
        manager.set_reserved_buffers([numbers(8)])
        manager.add_block_tensors(0, [numbers(8)])
        return manager

    @functools.cached_property
    def drafts(self):
        drafts = kvffi.DraftTokenWorkspaceManager(8, 16, 4)
        drafts.alloc_slots(2)
        return drafts

    @functools.cached_property
    def table(self):
        return kvffi.FunctionTable(self.library)

    def model(self):
        return get("kvffi._worker.load_model")(self.library, CPU)

    def blocks(self):
        return numbers(4, 2, 4, 16, 8), numbers(4, 2, 32, 16)

    def paged(self, *scratch):
        tables, lengths = ints([0, 1], [2, 3], [1, 0]), ints(20, 17, 32)
        return self.q, *self.blocks(), tables, lengths, 16, Free(ints(32)), *scratch, self.out

    def split(self):
        return self.paged(*numbers(2, 3, 4, 1, dtype=np.float32), numbers(3, 4, 1, 32))

    def rows(self):
        return numbers(4, 8), ints(3, 0), numbers(4, 8)

    def merged(self):
        return self.out, self.lse, self.q, self.lse + 1


def drafts(w):
    rows = np.full((3, 4), 0.25, np.float32)
    return rows, rows[:2], [Free(0), 1, 2], [-1, 0, 1], rows[0, :3]


def nothing(*arguments):
    return None


def each(names, call):
    return dict.fromkeys(names.split(), call)


def under(prefix, calls):
    return {f"{prefix}{name}": call for name, call in calls.items()}


CACHE = {
    **each("clear config model_id stats abort_forward", lambda w: (w.cache,)),
    **each("end_forward query_positions", lambda w: (w.begun(),)),
    **each("length importance remove_sequence", lambda w: (w.cache, 0)),
    "create": lambda w: (OPTIONS,),
    "set_model_id": lambda w: (w.cache, "other"),
    "contains": lambda w: (w.cache, Free(0)),
    "add_sequence": lambda w: (w.cache, Free(5), Free([1, 2]), ""),
    "fork_sequence": lambda w: (w.cache, 0, Free(5), 20),
    "pop": lambda w: (w.cache, 0, 3),
    "enable_window": lambda w: (w.cache, 0, 20, 4),
    "publish": lambda w: (w.cache, 0, Free(list(range(40))), ""),
    "read": lambda w: (w.cache, 0, 2, 30),
    "read_layer": lambda w: (w.cache, 0, 2, 30, 1),
    "write": lambda w: (w.cache, 0, *numbers(2, 2, 5, 2, 32)),
    "set_importance": lambda w: (w.cache, 0, numbers(2, 40, 4, dtype=np.float32)),
    "save": lambda w: (w.cache, 0, "saved", Free(list(range(40))), "", False),
    "load": lambda w: (w.cache, Free(5), w.file()),
    "begin_forward": lambda w: (w.cache, [0], [3], [-1, 0, 0]),
    "commit": lambda w: (w.with_tree(), [0], [2]),
    "append": lambda w: (w.begun(), 0, w.k, w.v),
    "attention": lambda w: (w.begun(), 0, w.q, w.k, w.v, 0.5, w.out),
    "self_attention": lambda w: (w.begun(), 0, w.q, w.k, w.v, 0.5),
    "cross_attention": lambda w: (w.begun(), 0, w.q, 0.5, False),
    "states": lambda w: (w.hybrid(),),
    **each("get_state set_state", lambda w: (w.hybrid(in_step=True), 0, w.state)),
    "gated_delta_rule": World.delta_rule,
    **each("next_checkpoint last_checkpoint", lambda w: (w.hybrid(), 0, 40)),
    **each("keep_checkpoint read_states", lambda w: (w.hybrid(), 0)),
    "write_states": lambda w: (w.hybrid(), 0, [w.state[0]]),
    "chosen_pages": lambda w: (w.retrieved(), 0, 1),
    "attention_share": lambda w: (w.retrieved(), 0),
}
KV_STATE = {
    **{name: CACHE[name] for name in ("clear", "remove_sequence", "fork_sequence", "end_forward")},
    "add_sequence": lambda w: (w.cache, Free(5)),
    "begin_forward": CACHE["begin_forward"],
    "popn": CACHE["pop"],
}
ATTENTION_KV_CACHE = {
    **each(
        "empty get_layout_hash get_num_available_pages get_total_sequence_length", CACHE["clear"]
    ),
    **each("get_checkpoint_metadata get_sequence_length", CACHE["length"]),
    "get_query_positions": CACHE["query_positions"],
    "commit_accepted_token_tree_nodes": CACHE["commit"],
    "enable_sliding_window_for_seq": CACHE["enable_window"],
    "attention_with_fused_qkv": lambda w: (w.begun(), 0, 0.5, numbers(3, 8, 32), w.out),
    "attention_with_shared_kv": lambda w: (w.appended(), 0, 0.5, w.q, w.k, w.v, w.out),
    "self_attention": lambda w: (w.begun(), 0, 0.5, w.q, w.k, w.v, w.out, w.lse),
    "cross_attention": lambda w: (w.begun(), 0, 0.5, w.q, w.out, w.lse),
    "merge_attn_output_inplace": lambda w: (w.cache, *w.merged()),
    "append_mla_kv": lambda w: (w.begun(w.latent), 0, numbers(3, 32)),
    "debug_get_kv": lambda w: (w.cache, 0, 1, 6, *numbers(2, 2, 5, 2, 32)),
    "debug_get_kv_mla": lambda w: (w.latent, 0, 1, 6, numbers(2, 5, 32)),
    "export_page_group": lambda w: (w.cache, 0, 1, w.group()),
    "prepare_import": lambda w: (w.cache, Free(0), w.checkpoint()),
    "import_page_group": lambda w: w.importing(),
    "finish_import": lambda w: w.importing(groups=(0, 1)),
}
MANAGER = {
    **each(
        "clear clear_prompts clear_decoder_caches clear_block_tensors stats", lambda w: (w.manager,)
    ),
    **each("query shrink", lambda w: (w.manager, *KEY)),
    **each("contains release", lambda w: (w.manager, *NEW_KEY)),
    **each("has_decoder_cache release_decoder_cache", lambda w: (w.manager, *map(Free, DECODER))),
    **each("release_batch release_request", lambda w: (w.manager, Free(1))),
    **each("reserved_buffer block_tensors", lambda w: (w.manager, 0)),
    "create": lambda w: (Free(1000), 5.0),
    "default": lambda w: (),
    "set_limits": lambda w: (w.manager, Free(1 << 20), 5.0),
    "add_batch": lambda w: (w.manager, [Free(w.q)], 1),
    "bind": lambda w: (w.manager, *NEW_KEY, w.batch, 0, 8, False),
    "bind_sequence": lambda w: (w.manager, *NEW_KEY, w.cache, 0, 20, False),
    "fork_sequence": lambda w: (w.manager, *HELD, Free(5)),
    "decoder_cache": lambda w: (w.manager, *DECODER),
    "save_decoder_cache": lambda w: (w.manager, Free(4), Free(0), Free(w.q), False),
    "set_reserved_buffers": lambda w: (w.manager, {0: Free(w.q)}),
    "add_block_tensors": lambda w: (w.manager, Free(0), [Free(w.q)]),
}
DRAFT = {
    **each("clear num_free_slots", lambda w: (w.drafts,)),
    "create": lambda w: (8, 16, 4, FLOAT16, CPU, w.table),
    "alloc_workspace": lambda w: (w.drafts, True),
    "alloc_slots": lambda w: (w.drafts, 2, Free([1, 2])),
    "free_slots": lambda w: (w.drafts, [7]),
}
FUNCTION_TABLE = {
    **each("config metadata", lambda w: (w.table,)),
    **each("contains get", lambda w: (w.table, "decode")),
    "create": lambda w: (w.library, CPU, "{}", None, 1, 1),
    "load_params": lambda w: (w.table, w.folder),
    "empty": lambda w: (w.table, [Free(2), 3], FLOAT16, False),
    "copy_to_worker0": lambda w: (w.table, Free(w.q), "key", Free([512]), False),
    "from_worker0": lambda w: (w.table, ...),
    "session_function": lambda w: (w.table, ...),
    "debug_call_func_on_all_workers": lambda w: (w.table, "tests.table.note", "text"),
}
VLLM = {
    **each("single_query_cached_kv_attention single_query_cached_kv_attention_v2", World.split),
    "single_query_cached_kv_attention_v1": World.paged,
    "allocate_kv_cache": lambda w: (32, 1, 2, 16, 4),
    "allocate_kv_cache_on": lambda w: (32, 1, 2, 16, 4, "float16", CPU),
    "reshape_and_cache": lambda w: (w.k, w.v, *w.blocks(), ints(5, -1, 63)),
    "reconstruct_from_cache": lambda w: (*w.blocks(), ints(5, -1, 63)),
    "copy_blocks": lambda w: (list(w.blocks()), ints(0, 2)),
}
TRANSFER = {
    **each("_hand_off.wait _hand_off.stop", lambda w: (w.stopped(),)),
    **each("_hand_off.close _hand_off.progress _hand_off.cache", lambda w: (w.sending(),)),
    "_hand_off.open_sender": lambda w: (w.cache, 0, nothing, 0, 20),
    "_hand_off.open_receiver": lambda w: (w.cache, 0, nothing, 20, True),
    "_hand_off.encode": lambda w: (w.sending(), 0, 16, 32, False),
    "_hand_off.encode_states": lambda w: (w.hybrid() and w.sending(), 40),
    "_hand_off.fill": lambda w: (w.receiving(), w.part(), "a part"),
    "_hand_off.finish": lambda w: (
        w.receiving(filled=True),
        Free(8),
        None,
        Free([0, 0]),
        None,
        None,
    ),
    "_hand_off.describe": lambda w: (w.sending(), 0, 40),
    "_sequence.check_cut": lambda w: (w.cache, 0, Free(20)),
    **each("_sequence.cache _sequence.release", lambda w: (w.held(),)),
    "_sequence.cut_with_states": lambda w: (w.hybrid(), 0, [w.state[0]], 20),
    "_sequence.describe": CACHE["length"],
    "_sequence.shorten_hit": lambda w: (w.cache, 0, Free([1, 2]), "", 16, Free(32)),
    "_sequence.hold": lambda w: (w.cache, 0, 20),
    "_disagg.attach": lambda w: (w.cache, nothing, nothing),
    "_record.join": lambda w: ([(Free(w.q), 2, 8)], CPU),
    "_record.pack": lambda w: ({"field": "text"}, {"tensor": Free(w.q)}),
    "_record.unpack": lambda w: (w.encoded(), "a part"),
}
OTHERS = {
    **each("build_info caches register_with_tvm _usable_cores _worker.take_error", lambda w: ()),
    **each("gather_probs scatter_probs gather_hidden_states scatter_hidden_states", World.rows),
    "_snapshot.describe": lambda w: (w.file(),),
    "_snapshot.open": lambda w: (w.file(), "q8"),
    "install": lambda w: ({name: OPTIONS[name] for name in ("kv_dtype", "retrieval")},),
    "merge_attention": World.merged,
    "verify_drafts": drafts,
    "copy_embedding_to_offset": lambda w: (numbers(2, 8), numbers(4, 8), 1),
    "_builtin.kv_cache_disagg_prepare_recv": lambda w: (w.attached(), 1, 20),
    "_builtin.kv_cache_disagg_mark_send": World.invited,
    "_borrow_torch_threads": lambda w: (0,),
    "_constants": lambda w: (),
    "_stores_one_float_type": lambda w: ({"kv_dtype": "q8"},),
    "_linear": lambda w: (
        np.zeros((2, 16), np.float32),
        np.zeros((3, 16), np.float32),
        np.zeros(3, np.float32),
        np.zeros((2, 3), np.float32),
    ),
    "_checksums": lambda w: ([Free(np.zeros(4, np.uint8))],),
    "_choose_isa": lambda w: (str(get("kvffi.build_info")()["isa"]),),
    "cache.device": lambda w: (w.cache,),
    "_copy_to": lambda w: (Free(w.q), CPU),
    "_mark_ready": lambda w: (Free(w.q),),
    "_reinterpret": lambda w: (Free(w.q), tvm_ffi.dtype("bfloat16")),
    "_manager.content": MANAGER["query"],
    "_manager.put": lambda w: (w.manager, *NEW_KEY, [Free(np.zeros(4, np.uint8))], False),
    "_step.begin": lambda w: (*CACHE["begin_forward"](w), Free(5), None),
    "_step.end": lambda w: (w.scoped(), 5),
    "_step.abort": lambda w: (w.scoped(), Free(5)),
    "_snapshot.encode": lambda w: (w.cache, 0, 16, 18, Free([1, 2]), "", [1]),
    "_snapshot.append": lambda w: (w.cache, 1, [w.encoded()], None, "", "an entry"),
    "_snapshot.check_fit": lambda w: (w.cache, w.encoded(), "an entry"),
    "_snapshot.identity": lambda w: (w.cache,),
    "_backlog.open": lambda w: (w.cache,),
    **each(
        "_backlog.close _backlog.make_all_due _backlog.dropped_tokens", lambda w: (w.backlog(),)
    ),
    "_backlog.wait": lambda w: (w.backlog(), 5),
    "_backlog.take": lambda w: (w.backlog(), False),
    "_backlog.mark_stored": lambda w: (w.backlog(), Free([1, 2]), "", 1),
    "_backlog.put_back": lambda w: (w.taken(), 16, True),
    "_prefix.find": lambda w: (w.cache, Free([1, 2]), ""),
    "_prefix.plan_load": lambda w: (w.cache, 0, 32, 96, Free([1, 32, 64]), Free([0, 64])),
    "_prefix.can_resume": lambda w: (64, Free(32), Free([16, 0, 32]), 64),
    "_prefix.most_kept": lambda w: (64, 16),
    "_prefix.may_reuse": lambda w: (w.cache, 40),
    "_worker.entry": lambda w: (w.model(), "decode"),
    "_worker.empty": lambda w: ([Free(2), 3], FLOAT16, False, CPU),
    "_worker.load_model": lambda w: (w.library, CPU),
    "_worker.load_params": lambda w: (w.model(), w.folder, CPU),
    "_worker.function": lambda w: (w.model(), "decode", 1, CPU),
}
CALLS = {
    **under("kvffi.cache.", CACHE),
    **under("kvffi._builtin.kv_state_", KV_STATE),
    **under("kvffi._builtin.attention_kv_cache_", ATTENTION_KV_CACHE),
    **under("kvffi.manager.", MANAGER),
    **under("kvffi.draft.", DRAFT),
    **under("kvffi.function_table.", FUNCTION_TABLE),
    **under("kvffi.vllm.", VLLM),
    **under("kvffi.", TRANSFER),
    **under("kvffi.", OTHERS),
}
