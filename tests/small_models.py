"""Models that are built for the tests of the function table."""

import json

import tvm
import tvm_ffi
from tvm import relax

calls = []


@tvm_ffi.register_global_func("tests.table.note", override=True)
def note(*args):
    calls.append(args)


def model_module(names, **metadata):
    """A model whose functions each report a call and return their own name."""
    text = getattr(relax, "StringImm", None) or tvm.ir.StringImm
    builder = relax.BlockBuilder()
    for name in names:
        with builder.function(name, [], pure=False):
            report = relax.ExternFunc("tests.table.note")
            builder.emit(relax.Call(report, [text(name)], ty_args=[relax.AnyType()]))
            builder.emit_func_output(text(name))
    with builder.function("_metadata", []):
        builder.emit_func_output(text(json.dumps({"sliding_window_size": -1} | metadata)))
    return builder.get()
