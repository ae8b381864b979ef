"""Libraries that MLC-LLM compiled in pipeline stages, whose entry picks each stage's arguments."""

import json

import pytest
import tvm
import tvm_ffi
from tvm import relax

import kvffi
from disco.sessions import opened
from small_models import model_module

DISPATCH = "mlc.multi_gpu.DispatchFunctionByGroup"


def staged_library(path):
    """Stage 0 of `prefill(a, b, c)` takes only b, and stage 1 takes c and a."""

    def variables(names):
        return [relax.Var(name, relax.AnyType()) for name in names]

    builder = relax.BlockBuilder(model_module([], pipeline_parallel_stages=2))
    stages = []
    for stage, names in enumerate(["b", "ca"]):
        inputs = variables(names)
        with builder.function(f"prefill_stage{stage}", inputs, pure=False):
            listed = relax.Call(relax.ExternFunc("tests.listed"), inputs, ty_args=[relax.AnyType()])
            stages.append(builder.emit_func_output(builder.emit(listed)))
    a, b, c = variables("abc")
    with builder.function("prefill", [a, b, c], pure=False):
        calls = [[stages[0], b], [stages[1], c, a]]
        call = relax.op.call_builtin_with_ctx(DISPATCH, args=[calls], ty_args=relax.AnyType())
        builder.emit_func_output(builder.emit(call))
    tvm.compile(builder.get(), "llvm").export_library(str(path))
    return path


@pytest.mark.parametrize("kind", ["threaded", "process"])
def test_each_stage_gets_its_own_arguments(tmp_path, kind):
    with opened(kind, stages=2) as (session, _):
        session.import_module("disco.on_workers")
        table = kvffi.FunctionTable(staged_library(tmp_path / "m.so"), session=session, stages=2)
        results = session.gather("tests.listed", table["prefill"](1, 2, 3))
    assert [json.loads(result["listed"][0]) for result in map(json.loads, results)] == [
        {"listed": [2]},
        {"listed": [3, 1]},
    ]
    assert tvm_ffi.get_global_func(DISPATCH, allow_missing=True) is None  # MLC-LLM may still load


def test_mlc_llms_own_dispatcher_is_kept(tmp_path):
    tvm_ffi.register_global_func(DISPATCH, lambda vm, calls: json.dumps({"stages": len(calls)}))
    try:
        with opened("threaded", stages=2) as (session, _):
            library = staged_library(tmp_path / "m.so")
            session.import_module("disco.on_workers")
            table = kvffi.FunctionTable(library, session=session, stages=2)
            assert table.from_worker0(table["prefill"](1, 2, 3)) == '{"stages": 2}'
    finally:
        tvm_ffi.remove_global_func(DISPATCH)
