"""The library's private functions, with their types. The C++ files that are named describe them."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from tvm_ffi import Device, Object, Tensor

from . import _ffi

if TYPE_CHECKING:
    from ._arrays import Array
    from .cache import PagedKVCache as Cache

SequenceRef: TypeAlias = "int | Object"
"""A sequence's id, or a sequence that kvffi holds."""
Ints: TypeAlias = Sequence[int]
Fields: TypeAlias = Mapping[str, Any]
Callback: TypeAlias = Callable[[Any], None]


def _get(name: str) -> Callable[..., Any]:
    """Looks the function up at its first call, since every `import tvm` imports this module."""
    full_name = f"kvffi._{name}"
    return lambda *arguments: _ffi.get(full_name)(*arguments)


# cpp/support, cpp/host/linear.cc and cpp/tvm/plugin.cc
copy_to: Callable[[Array, Device], Tensor] = _get("copy_to")
reinterpret: Callable[[Array, str], Tensor] = _get("reinterpret")
mark_ready: Callable[[Array], Callable[[int], None]] = _get("mark_ready")
checksums: Callable[[list[Array]], Ints] = _get("checksums")
linear: Callable[[Array, Array, Array | None, Array], None] = _get("linear")
borrow_torch_threads: Callable[[int], None] = _get("borrow_torch_threads")
usable_cores: Callable[[], int] = _get("usable_cores")
constants: Callable[[], Mapping[str, int]] = _get("constants")
"""By their names in C++."""

# cpp/cache/bindings/functions.cc. The integer is the step's ticket.
stores_one_float_type: Callable[[Fields], bool] = _get("stores_one_float_type")
begin_step: Callable[[Cache, Ints, Ints, Ints | None, int, Ints | None], None] = _get("step.begin")
end_step: Callable[[Cache, int], None] = _get("step.end")
abort_step: Callable[[Cache, int], None] = _get("step.abort")

# cpp/cache/bindings/sequence_functions.cc
describe_sequence: Callable[[Cache, SequenceRef], Fields] = _get("sequence.describe")
check_cut: Callable[[Cache, SequenceRef, int], None] = _get("sequence.check_cut")
shorten_hit: Callable[[Cache, int, Ints, str, int, int], None] = _get("sequence.shorten_hit")
hold: Callable[[Cache, SequenceRef | None, int | None], Object] = _get("sequence.hold")
"""A fork of a sequence, or an empty one, which lasts as long as something refers to it."""
cache_of: Callable[[Object], Cache] = _get("sequence.cache")
release: Callable[[object], None] = _get("sequence.release")

# cpp/cache/bindings/state_functions.cc
cut_with_states: Callable[[Cache, int, list[Tensor], int], None] = _get("sequence.cut_with_states")

# cpp/cache/bindings/store_functions.cc
find_prefix: Callable[[Cache, Ints, str], Fields] = _get("prefix.find")
may_reuse: Callable[[Cache, int], bool] = _get("prefix.may_reuse")
plan_load: Callable[[Cache, int, int, int, Ints, Ints], tuple[int, Ints]] = _get("prefix.plan_load")
can_resume: Callable[[int, int, Ints, int | None], bool] = _get("prefix.can_resume")
most_kept: Callable[[int, int], int] = _get("prefix.most_kept")
open_backlog: Callable[[Cache], Object] = _get("backlog.open")
close_backlog: Callable[[Object], None] = _get("backlog.close")
wait_for_backlog: Callable[[Object, int], bool] = _get("backlog.wait")
make_all_due: Callable[[Object], None] = _get("backlog.make_all_due")
take_prefix: Callable[[Object, bool], Fields | None] = _get("backlog.take")
put_back: Callable[[Object, int, bool], None] = _get("backlog.put_back")
mark_stored: Callable[[Object, Ints, str, int], None] = _get("backlog.mark_stored")
dropped_tokens: Callable[[Object], int] = _get("backlog.dropped_tokens")

# cpp/snapshot/snapshot.cc
encode: Callable[[Cache, SequenceRef, int, int | None, Ints | None, str, Ints | None], Tensor]
encode = _get("snapshot.encode")
append: Callable[[Cache, SequenceRef, list[Array], Ints | None, str, str], None]
append = _get("snapshot.append")
check_fit: Callable[[Cache, Array, str], None] = _get("snapshot.check_fit")
"""Raises `SnapshotError`, which calls the snapshot by the name given, unless it suits the cache."""
describe_file: Callable[[bytes], Fields] = _get("snapshot.describe")
identity: Callable[[Cache], Fields] = _get("snapshot.identity")

# cpp/snapshot/own_cache.cc
open_file: Callable[[bytes, str | None], Cache] = _get("snapshot.open")
"""A cache with the file as sequence 0. It can be read and saved, but cannot apply RoPE."""

# cpp/transfer/hand_off_stream.cc
open_sender: Callable[[Cache, SequenceRef, Callback, int, int], tuple[Object, Ints, Tensor]]
open_sender = _get("hand_off.open_sender")
open_receiver: Callable[[Cache, SequenceRef, Callback | None, int, bool], Object]
open_receiver = _get("hand_off.open_receiver")
close_stream: Callable[[Object], None] = _get("hand_off.close")
cache_of_stream: Callable[[Object], Cache] = _get("hand_off.cache")
wait_for_layer: Callable[[Object], bool] = _get("hand_off.wait")
stop_waiting: Callable[[Object], None] = _get("hand_off.stop")
progress: Callable[[Object], Ints] = _get("hand_off.progress")
encode_part: Callable[[Object, int, int, int, bool], Tensor | None] = _get("hand_off.encode")
encode_states: Callable[[Object, int], Tensor] = _get("hand_off.encode_states")
describe_sent: Callable[[Object, int, int], tuple[Tensor, Tensor | None, Tensor]]
describe_sent = _get("hand_off.describe")
fill_part: Callable[[Object, Array, str], Ints] = _get("hand_off.fill")
finish_receiving: Callable[[Object, int, Array, Ints, Array, Array], None] = _get("hand_off.finish")

# cpp/transfer/records.cc and request_cache_functions.cc, and cpp/tvm/disagg.cc
pack_record: Callable[[dict[str, str], dict[str, Array]], Tensor] = _get("record.pack")
unpack_record: Callable[[Array, str], tuple[Fields, Fields]] = _get("record.unpack")
join_ranges: Callable[[list[tuple[Array, int, int | None]], Device], Tensor] = _get("record.join")
"""Bytes `[start, end)` of each tensor, one after another."""
content_of: Callable[..., Any] = _get("manager.content")
bind_content: Callable[..., None] = _get("manager.put")
attach_endpoint: Callable[[Cache, Callable[..., None], Callable[..., None]], None]
attach_endpoint = _get("disagg.attach")

# cpp/host/workers.cc
session_caller: Callable[[Object], Callable[..., Any]] = _get("session.caller")
fetch_from_worker: Callable[[Object, Any, int], Any] = _get("session.fetch")
close_session: Callable[[Object], None] = _get("session.close")

atexit.register(_get("before_python_exits"))
