"""All that programs may depend on. After adding to it, run this file to rewrite surface.txt."""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path

import tvm  # noqa: F401  (the plugin registers TVM's names when it loads)
import tvm_ffi
from tvm_ffi.core import TypeSchema

import kvffi
import kvffi.cli

PINNED = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[2]
SPECIAL = ("__contains__", "__getitem__", "__enter__")


def signature(function):
    """Names, kinds and defaults; annotations may be spelled anew."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def members(name, cls):
    if issubclass(cls, BaseException):
        yield f"{name} < {cls.__base__.__name__}"
        return
    yield name + signature(cls.__init__).replace("(*args, **kwargs)", "()")
    fields = (
        {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else ()
    )
    for member in sorted(vars(cls)):
        if member not in fields and (member[0] != "_" or member in SPECIAL):
            value = getattr(cls, member)
            if inspect.isfunction(value) or isinstance(value, property):
                yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def python_names(module=kvffi):
    for name in module.__all__:
        value, full = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from python_names(value)
        elif inspect.isclass(value):
            yield from members(full, value)
        else:
            yield full + signature(value)


def registered_names():
    for name in sorted(map(str, tvm_ffi.registry.list_global_func_names())):
        if name.startswith("kvffi._builtin."):
            yield name.replace("kvffi._builtin.", "vm.builtin.")
        elif name.startswith("tvm.contrib.vllm."):
            yield name
        elif name.startswith("kvffi.") and "._" not in name:
            schema = tvm_ffi.registry.get_global_func_metadata(name)["type_schema"]
            types = (TypeSchema.from_json_str(schema).named_args or {}).get("params", ["..."])
            yield f"{name}({', '.join(map(str, types))})"


def flags():
    parser = kvffi.cli._parser()
    commands = next(a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        yield f"kvffi {name}"
        for action in command._actions[1:]:  # after --help
            spellings = " ".join(action.option_strings) or action.dest.upper()
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            default = "" if action.default in (None, False, "") else f" = {action.default}"
            yield f"kvffi {name} {spellings}{choices}{default}"


def variables():
    files = [*ROOT.glob("cpp/**/*.cc"), *ROOT.glob("python/kvffi/**/*.py")]
    text = "".join(path.read_text("utf-8") for path in files)
    return sorted(set(re.findall(r'"(KVFFI_[A-Z_]+)"', text)))


PARTS = {"python": python_names, "registered": registered_names, "flag": flags, "env": variables}


def lines():
    return [f"{part}: {line}" for part, listed in PARTS.items() for line in listed()]


if __name__ == "__main__":
    PINNED.write_text("\n".join(lines()) + "\n")
