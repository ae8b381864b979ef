"""Collectives through Disco's own functions, which pins the names that it looks up."""

import numpy as np
import pytest

from disco.sessions import values


@pytest.fixture
def workers(session):
    session.import_module("disco.on_workers")
    return Workers(session)


class Workers:
    def __init__(self, session):
        self.call, self.gather = session.call, session.gather

    def numbers(self, count, dtype="float32"):
        return self.call("tests.numbers", count, dtype)


def own(rank, count=2):
    return [10 * rank + 1 + i for i in range(count)]


def members(rank, in_group):
    return range(rank // 2 * 2, rank // 2 * 2 + 2) if in_group else range(4)


@pytest.mark.parametrize("in_group", [False, True])
def test_allreduce(workers, in_group):
    for kind, reduce in enumerate((np.sum, np.prod, np.min, np.max, np.mean)):
        for dtype in ("float32", "int32", "float16", "bfloat16") if kind == 0 else ("float32",):
            out = workers.numbers(2, dtype)
            workers.call(
                "runtime.disco.allreduce", workers.numbers(2, dtype), [kind], in_group, out
            )
            parts = [[own(other) for other in members(rank, in_group)] for rank in range(4)]
            assert values(workers, out) == reduce(parts, axis=1).tolist()


@pytest.mark.parametrize("in_group", [False, True])
def test_gathers_broadcast_and_scatter(workers, in_group):
    size, roots = len(members(0, in_group)), [members(rank, in_group)[0] for rank in range(4)]
    gathered = [[x for other in members(rank, in_group) for x in own(other)] for rank in range(4)]

    def run(name, send, receive):
        out = workers.numbers(receive)
        workers.call(f"runtime.disco.{name}", workers.numbers(send), in_group, out)
        return values(workers, out)

    assert run("allgather", 2, 2 * size) == gathered
    assert run("broadcast_from_worker0", 2, 2) == [own(root) for root in roots]
    result = run("gather_to_worker0", 2, 2 * size)
    assert [result[root] for root in roots] == gathered
    scattered = [[own(root, size)[rank - root]] for rank, root in enumerate(roots)]
    assert run("scatter_from_worker0", size, 1) == scattered


def test_sends_and_receives(workers):
    def exchange(senders, send, receivers, receive):
        data = workers.numbers(2)
        workers.call("tests.only_on", senders, f"runtime.disco.{send[0]}", data, *send[1:])
        workers.call("tests.only_on", receivers, f"runtime.disco.{receive[0]}", data, *receive[1:])
        return [row[0] // 10 for row in values(workers, data)]

    assert exchange([0, 1], ["send_to_next_group"], [2, 3], ["recv_from_prev_group"]) == [
        0,
        1,
        0,
        1,
    ]
    assert exchange([3], ["send_to_worker", 1], [1], ["recv_from_worker", 3]) == [0, 3, 2, 3]
    assert exchange([0], ["send_to_worker", 2], [2], ["recv_from_worker0"]) == [0, 1, 0, 3]


@pytest.mark.parametrize("culprit", [0, 3])
@pytest.mark.parametrize("in_group", [False, True])
def test_one_workers_error_comes_back_and_the_session_goes_on(workers, culprit, in_group):
    for name, args in (("allreduce", ([0], in_group)), ("broadcast_from_worker0", (in_group,))):
        data = workers.numbers(2)
        with pytest.raises(ValueError, match=f"alone objects .on worker {culprit}"):
            workers.call("tests.fail_on", culprit, f"runtime.disco.{name}", data, *args, data)
    data = workers.numbers(1)
    workers.call("runtime.disco.allreduce", data, [0], in_group, data)
    assert values(workers, data) == ([[12], [12], [52], [52]] if in_group else [[64]] * 4)


def test_bad_calls_are_refused(workers):
    with pytest.raises(KeyError, match="tests.absent"):
        workers.call("tests.absent")
    with pytest.raises(TypeError, match="use copy_to_worker0"):
        workers.call("tests.show", np.zeros(2))
    with pytest.raises(ValueError, match="4 x 8 bytes, not 12"):
        workers.call("runtime.disco.allgather", workers.numbers(2), False, workers.numbers(3))
    with pytest.raises(ValueError, match="no peer 4"):
        workers.call("runtime.disco.send_to_next_group", workers.numbers(2))
    data = workers.numbers(2)  # what the first stage sent just now must not arrive later
    workers.call("runtime.disco.scatter_from_worker0", workers.numbers(8), False, data)
    assert values(workers, data) == [[1, 2], [3, 4], [5, 6], [7, 8]]
