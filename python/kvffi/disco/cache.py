"""One cache whose heads and layers are spread over a session's workers."""

from __future__ import annotations

import contextlib
import json
import operator
import os
import re
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .. import _ffi, _native, _steps
from .._numbers import Integers, integers, maybe_integers, maybe_spans
from .._sequences import describe
from .._snapshot import MANIFEST, worker_file
from ..cache import CacheStats, PagedKVCache
from ..errors import SnapshotError
from ..stores import Store
from ..stores._locations import Location, check_shared, tiers_of
from ..transfer import Transfer
from .session import Session
from .worker import on_workers, rank

_FORMAT = "kvffi sharded snapshot 1"
_MANIFEST_BYTES = 4096


class _Part:
    """What a worker does with its own cache, beyond that cache's methods."""

    def __init__(self, cache: Any) -> None:
        if not isinstance(cache, PagedKVCache):
            raise TypeError(
                "the workers must hold a kvffi.PagedKVCache; call kvffi.install() there"
            )
        self.cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)

    def name(self, prefix: str) -> None:
        self.cache.model_id = prefix and f"{prefix}, worker {rank()}"

    def step(self, function: str, *args: Any) -> None:
        _ffi.get(f"kvffi.cache.{function}_forward")(self.cache, *args)

    def start(self, seq_id: int, prompt: list[int] | None, salt: str) -> tuple[int, int]:
        self.cache.add_sequence(seq_id, tokens=prompt, salt=salt)
        return self._hit(seq_id)

    def shorten_hit(
        self, seq_id: int, prompt: list[int], salt: str, length: int, shared: int
    ) -> tuple[int, int]:
        if self._hit(seq_id) != (length, shared):
            _native.shorten_hit(self.cache, seq_id, prompt, salt, length, shared)
        return self._hit(seq_id)

    def _hit(self, seq_id: int) -> tuple[int, int]:
        """Its length, and where the prompt parts from the cached ones, which is a checkpoint."""
        facts = describe(self.cache, seq_id)
        return facts.length, facts.shared

    def check_cut(self, seq_id: int, position: int | None, count: int) -> None:
        """Workers free different pages, so all must allow a cut before any of them makes it."""
        length = self.cache.length(seq_id) - count if position is None else position
        _native.check_cut(self.cache, seq_id, length)

    def discard(self, seq_id: int) -> None:
        if seq_id in self.cache:
            self.cache.remove_sequence(seq_id)

    def attach(self, location: str, receiver: int, ttl: float, timeout: float) -> None:
        transfer = Transfer(location, ttl=ttl)
        transfer.attach(self.cache, rank=receiver, worker=rank(), timeout=timeout)

    @staticmethod
    def _file(folder: str, generation: str) -> Path:
        return Path(folder, worker_file(rank(), generation))

    def save_part(self, seq_id: int, folder: str, generation: str, **options: Any) -> None:
        Path(folder).mkdir(mode=0o700, exist_ok=True)
        self.cache.save(seq_id, self._file(folder, generation), **options)

    def load_part(self, seq_id: int, folder: str, generation: str) -> None:
        path = self._file(folder, generation)
        if not path.exists():
            raise SnapshotError(f"the sharded snapshot is incomplete: {path} is missing")
        self.cache.load(seq_id, path)

    def delete_part(self, folder: str, generation: str) -> None:
        with contextlib.suppress(OSError):
            self._file(folder, generation).unlink()


@on_workers
def cache_method(cache: Any, request: str) -> str:
    """Call a method of this worker's part. Disco carries text, so both ways are JSON."""
    method, args, options = json.loads(request)
    return json.dumps({"result": getattr(_Part(cache), method)(*args, **options)}, default=vars)


def read_manifest(folder: Path) -> dict[str, Any]:
    if folder.is_file():
        raise SnapshotError(f"{folder} is a file, but a snapshot of workers is a folder")
    folder.stat()
    try:
        with (folder / MANIFEST).open("rb") as file:
            manifest = dict(json.loads(file.read(_MANIFEST_BYTES)))
        if manifest["format"] == _FORMAT and re.fullmatch("[0-9a-f]{32}", manifest["generation"]):
            return manifest
    except (FileNotFoundError, ValueError, TypeError, KeyError, RecursionError):
        pass
    raise SnapshotError(f"{folder} has no valid {MANIFEST} of the format {_FORMAT!r}")


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    draft = folder / f".{manifest['generation']}.json"
    try:
        with draft.open("w") as file:
            json.dump(manifest, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / MANIFEST)
    finally:
        draft.unlink(missing_ok=True)


class ShardedCache:
    """The methods of `kvffi.PagedKVCache` that a host needs, applied to every worker's part.

    Args:
        session: Where the parts are.
        parts: What the model's cache constructor returned through the function table.
        model_id: Names the weights. Each part's own id adds its place in the split.
    """

    def __init__(self, session: Session, parts: Any, *, model_id: str = "") -> None:
        self._session, self._parts = session, parts
        # The workers see one caller, so they cannot keep the steps of several threads apart.
        self._turn, self._stepping = threading.RLock(), False
        self._split = f"shards={session.shards}, stages={session.stages}"
        self._run("name", model_id and f"{model_id}, {self._split}")

    def _run(self, method: str, *args: Any, **options: Any) -> None:
        request = json.dumps([method, args, options], default=operator.index)
        with self._turn:
            self._session.call("kvffi._disco.cache_method", self._parts, request)

    def _ask(self, method: str, *args: Any, **options: Any) -> list[Any]:
        request = json.dumps([method, args, options], default=operator.index)
        with self._turn:
            replies = self._session.gather("kvffi._disco.cache_method", self._parts, request)
        return [json.loads(reply)["result"] for reply in replies]

    def stats(self) -> list[CacheStats]:
        """Each worker's figures."""
        return [CacheStats(**counts) for counts in self._ask("stats")]

    def __contains__(self, seq_id: int) -> bool:
        return any(self._ask("__contains__", seq_id))

    def add_sequence(self, seq_id: int, *, tokens: Integers | None = None, salt: str = "") -> int:
        """Start a sequence on the longest prefix that every worker has, and return its length."""
        prompt = maybe_integers("tokens", tokens)
        with self._turn:
            hits = self._ask("start", seq_id, prompt, salt)
            # A checkpoint is of use only if every worker keeps it, so they agree on that too.
            while min(hits) != max(hits):
                length, shared = map(min, zip(*hits, strict=True))
                hits = self._ask("shorten_hit", seq_id, prompt, salt, length, shared)
        return int(hits[0][0])

    def next_checkpoint(self, seq_id: int, *, prompt_length: int | None = None) -> int | None:
        """The next length within the prompt at which a step should end, for recurrent states."""
        lengths = self._ask("next_checkpoint", seq_id, prompt_length=prompt_length)
        return min((int(length) for length in lengths if length is not None), default=None)

    def remove_sequence(self, seq_id: int) -> None:
        """End a sequence."""
        self._run("remove_sequence", seq_id)

    def fork_sequence(self, parent: int, child: int, *, position: int | None = None) -> None:
        """Start `child` with the parent's first `position` tokens, or all of them."""
        with self._turn:
            self._ask("check_cut", parent, position, 0)
            self._run("fork_sequence", parent, child, position=position)

    def pop(self, seq_id: int, count: int) -> None:
        """Drop the last `count` tokens."""
        with self._turn:
            self._ask("check_cut", seq_id, None, count)
            self._run("pop", seq_id, count)

    def length(self, seq_id: int) -> int:
        """How many tokens the sequence holds."""
        return int(self._ask("length", seq_id)[0])

    def publish(self, seq_id: int, tokens: Integers, *, salt: str = "") -> None:
        """Offer the sequence's full pages to later prompts."""
        self._run("publish", seq_id, integers("tokens", tokens), salt=salt)

    def commit(self, seq_ids: Integers, leaves: Integers) -> None:
        """Keep the path to one leaf of each sequence's tree."""
        self._run("commit", integers("seq_ids", seq_ids), integers("leaves", leaves))

    @_steps.step
    def forward(
        self,
        seq_ids: Integers,
        lengths: Integers,
        *,
        tree: Integers | None = None,
        bidirectional: Iterable[Integers] | None = None,
    ) -> Iterator[None]:
        """A step. An error on any worker, or inside the block, undoes it on all.

        The calls of other threads wait for it.
        """
        batch = integers("seq_ids", seq_ids), integers("lengths", lengths)
        spans = maybe_spans("bidirectional", bidirectional)
        with self._turn:
            if self._stepping:
                raise RuntimeError("this thread already has an open forward step; end it first")
            try:
                self._stepping = True
                self._run("step", "begin", *batch, maybe_integers("tree", tree), spans)
                yield
                self._run("step", "end")
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the first error says a worker is gone
                    self._run("step", "abort")
                raise
            finally:
                self._stepping = False

    def attach_store(
        self,
        location: Location | Sequence[Location],
        *,
        rank: int,
        ttl: float = 300.0,
        timeout: float = 60.0,
    ) -> None:
        """`Transfer.attach` on every worker, each of which opens the store for itself."""
        if isinstance(last := tiers_of(location)[-1], Store):
            raise TypeError("each worker opens the store for itself, so give a path or a URL")
        check_shared(last)
        self._run("attach", os.fspath(last), rank, ttl, timeout)

    def save(
        self,
        seq_id: int,
        path: str | os.PathLike[str],
        *,
        tokens: Integers | None = None,
        salt: str = "",
    ) -> None:
        """Write a folder: each worker's snapshot on its own machine, and then the manifest.

        An earlier snapshot in the folder stays whole until the new manifest replaces it.
        """
        folder, generation = Path(path).absolute(), uuid.uuid4().hex
        prompt = maybe_integers("tokens", tokens)
        earlier = None
        with contextlib.suppress(OSError, SnapshotError):
            earlier = read_manifest(folder)["generation"]
        try:
            self._run("save_part", seq_id, str(folder), generation, tokens=prompt, salt=salt)
            manifest = {"format": _FORMAT, "split": self._split, "generation": generation}
            _write_manifest(folder, manifest)
        except Exception:
            self._run("delete_part", str(folder), generation)
            raise
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        if earlier is not None:
            self._run("delete_part", str(folder), earlier)

    def load(self, seq_id: int, path: str | os.PathLike[str]) -> None:
        """Create a sequence from what `save` wrote, on every worker or on none."""
        folder = Path(path).absolute()
        manifest = read_manifest(folder)
        if manifest.get("split") != self._split:
            raise SnapshotError(
                f"{folder} was saved with {manifest.get('split')!r}, "
                f"but this session has {self._split!r}"
            )
        if seq_id in self:
            raise ValueError(f"sequence {seq_id} exists already; load under another id")
        try:
            self._run("load_part", seq_id, str(folder), manifest["generation"])
        except BaseException:
            self._run("discard", seq_id)
            raise
