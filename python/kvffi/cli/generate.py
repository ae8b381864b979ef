"""Answer a prompt with a Llama model."""

from __future__ import annotations

import argparse
import sys
from contextlib import AbstractContextManager, closing, nullcontext
from typing import TYPE_CHECKING

from ..prefixes import PrefixStore
from ..settings import Retrieval
from . import _options
from ._conversation import read_message, summary, write_answer

if TYPE_CHECKING:
    from ..disco import Session
    from ..llm.decoding.speculation import Speculator
    from ..llm.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add, number = parser.add_argument, _options.whole_number
    _options.add_prompt(parser)
    _options.add_model(parser)
    _options.add_sampling(parser)
    _options.add_threads(parser)
    add("--device", type=_options.device, default="cpu", help="cpu, cuda or cuda:N (%(default)s)")
    add("--cache", type=str.lower, choices=("kvffi", "tvm"), default="kvffi", help="whose cache")
    _options.add_kv_dtype(parser)
    add("--budget", type=number(1), metavar="TOKENS", help="how much each new token reads")

    _options.add_store(parser.add_argument_group("prefixes that outlive the process").add_argument)

    add = parser.add_argument_group("speculative decoding").add_argument
    add("--draft", metavar="SOURCE", help="ngram, or a smaller model with the same vocabulary")
    add("--draft-length", type=number(1), metavar="N", help="the most tokens to draft ahead")
    add("--draft-width", type=number(1), metavar="N", help="above 1, drafts form a tree")

    add = parser.add_argument_group("several workers").add_argument
    add("--shards", type=number(1), default=1, metavar="N", help="workers that share each layer")
    add("--stages", type=number(1), default=1, metavar="N", help="groups that divide the layers")
    add("--processes", action="store_true", help="run workers as processes, not as threads")
    add("--listen", metavar="[HOST:]PORT", help="wait there for runs of `kvffi worker`")
    _options.add_timeout(add)


def _check_options(arguments: argparse.Namespace) -> None:
    has_workers = arguments.shards * arguments.stages > 1
    if arguments.processes and arguments.listen is not None:
        raise ValueError("--processes starts the workers and --listen waits for them; choose one")
    if (arguments.processes or arguments.listen) and not has_workers:
        raise ValueError("--processes and --listen need --shards or --stages")
    if arguments.device != "cpu" and (has_workers or arguments.budget):
        raise ValueError("--shards, --stages and --budget work only with --device cpu")
    if arguments.draft is None and (arguments.draft_length or arguments.draft_width):
        raise ValueError("--draft-length and --draft-width need --draft")
    if arguments.draft is not None and arguments.budget is not None:
        raise ValueError("steps that verify drafts read every page; choose --draft or --budget")
    if arguments.cache == "tvm" and (arguments.draft_width or 1) > 1:
        raise ValueError("TVM's own cache cannot run a tree on a CPU; leave out --draft-width")
    if arguments.store is not None and (arguments.cache == "tvm" or has_workers):
        raise ValueError("--store does not work with --cache tvm, --shards or --stages")


def _session(arguments: argparse.Namespace) -> AbstractContextManager[Session | None]:
    shards, stages = arguments.shards, arguments.stages
    if shards * stages == 1:
        return nullcontext()
    from ..disco import Session
    from ..llm.files.model_files import ModelFiles

    ModelFiles(arguments.model).config.check_split(shards, stages)  # before anyone is kept waiting
    kind = "socket" if arguments.listen else "process" if arguments.processes else "threaded"
    return Session(
        shards=shards, stages=stages, kind=kind, address=arguments.listen, timeout=arguments.timeout
    )


def _speculator(arguments: argparse.Namespace, model: Model) -> Speculator | None:
    from ..llm.decoding.drafters import Drafter, ModelDrafter, NgramDrafter
    from ..llm.decoding.speculation import Speculator
    from ..llm.model import Model

    if arguments.draft is None:
        return None
    drafter: Drafter
    if arguments.draft.lower() in ("ngram", "n-gram"):
        drafter = NgramDrafter()
    else:
        drafter = ModelDrafter(
            Model(arguments.draft, cache=arguments.cache, device=arguments.device), model
        )
    width = arguments.draft_width or 1
    return Speculator(model, drafter, length=arguments.draft_length, width=width)


def run(arguments: argparse.Namespace) -> None:
    """Stream the answer to standard output, and the timings to standard error."""
    message = read_message(arguments)
    _check_options(arguments)
    store = _options.store_of(arguments)
    local_workers = 1 if arguments.listen else arguments.shards * arguments.stages
    _options.use_threads(arguments.threads, local_workers)

    from ..llm.decoding.generation import Report, generate
    from ..llm.decoding.sampling import Sampler
    from ..llm.model import Model

    sampler, report = Sampler(arguments.temperature, arguments.top_p, arguments.seed), Report()
    with _session(arguments) as session:
        model = Model(
            arguments.model,
            cache=arguments.cache,
            kv_dtype=arguments.kv_dtype,
            retrieval=None if arguments.budget is None else Retrieval(budget=arguments.budget),
            session=session,
            device=arguments.device,
        )
        speculator, prompt = _speculator(arguments, model), model.chat.prompt(message)
        tokens = generate(
            model,
            prompt,
            arguments.max_tokens,
            sampler=sampler,
            speculator=speculator,
            prefixes=None if store is None else PrefixStore(model.cache, store),
            report=report,
        )
        with closing(tokens):
            write_answer(model.chat.stream(tokens))
    print(summary(report, speculator), file=sys.stderr)
