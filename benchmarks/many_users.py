"""Sixteen users of SmolLM2-135M in float32 under transformers, with kvffi and without.

It needs the `transformers` extra and psutil. Decoding is greedy, contenders take turns, and their
texts are compared. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import timing

timing.use_threads(len(timing.CORES))

import argparse  # noqa: E402
import statistics  # noqa: E402
import sys  # noqa: E402
import time  # noqa: E402
from collections.abc import Callable  # noqa: E402
from concurrent.futures import ThreadPoolExecutor  # noqa: E402
from typing import Any  # noqa: E402

import torch  # noqa: E402
import transformers  # noqa: E402

import kvffi  # noqa: E402
from hugging_face import CACHE, MODEL, STORY, both_models  # noqa: E402

USERS, TURNS = 16, 4
QUESTION_TOKENS, SYSTEM_TOKENS, ANSWER_TOKENS = 16, 2000, 32
OPTIONS = {"max_new_tokens": ANSWER_TOKENS, "do_sample": False, "eos_token_id": -1}

Tokens = list[int]


def generate(model: Any, rows: list[Tokens], **options: Any) -> list[Tokens]:
    ids = torch.tensor(rows)
    return model.generate(ids, attention_mask=torch.ones_like(ids), **OPTIONS, **options).tolist()


def on_threads(work: Callable[[Any], Tokens], inputs: list[Any]) -> list[Tokens]:
    with ThreadPoolExecutor(len(inputs)) as threads:
        return list(threads.map(work, inputs))


def chats_on_threads(model: Any, system: Tokens, questions: list[list[Tokens]]) -> list[Tokens]:
    def chat(own: list[Tokens]) -> Tokens:
        text = system
        for question in own:
            [text] = generate(model, [text + question])
        return text

    return on_threads(chat, questions)


def chats_by_hand(model: Any, system: Tokens, questions: list[list[Tokens]]) -> list[Tokens]:
    """The system prompt is computed once, and all chats go on in one batch that keeps its cache."""
    cache, texts = transformers.DynamicCache(), [system] * USERS
    model(torch.tensor([system]), logits_to_keep=1, **{CACHE: cache})
    cache.batch_repeat_interleave(USERS)
    for turn in zip(*questions, strict=True):
        texts = generate(model, [a + b for a, b in zip(texts, turn, strict=True)], **{CACHE: cache})
    return texts


def time_generate_batch(
    model: Any, system: Tokens, questions: list[list[Tokens]], expected: list[Tokens], most: float
) -> tuple[float, int]:
    """The seconds and the turns that it took. It may take minutes, so it stops after `most`.

    Its manager is kept between the turns, and with it the prefixes that it shares.
    """
    pool = transformers.ContinuousBatchingConfig(num_blocks=160, max_batch_tokens=512)
    settings = transformers.GenerationConfig(**OPTIONS)
    options = {"persistent_manager": True, "warmup": False, "progress_bar": False}
    start, texts, turns = time.perf_counter(), [system] * USERS, 0
    model.generate_batch([system], settings, pool, max_new_tokens=1, **options)
    while turns < TURNS and time.perf_counter() < start + most:
        rows = [text + own[turns] for text, own in zip(texts, questions, strict=True)]
        results = model.generate_batch(rows, settings, pool, **options).values()
        texts = [row + own.generated_tokens for row, own in zip(rows, results, strict=True)]
        turns += 1
    seconds = time.perf_counter() - start
    model.destroy_cached_continuous_batching_manager()
    check_texts("generate_batch", texts, [own[: len(texts[0])] for own in expected])
    return seconds, turns


def check_texts(name: str, found: list[Tokens], expected: list[Tokens]) -> None:
    """Rounding depends on the batch, and may flip a near tie."""
    if sum(a != b for a, b in zip(found, expected, strict=True)) > 1:
        sys.exit(f"the texts of {name} differ")


def race(
    contenders: dict[str, Callable[[], list[Tokens]]], rounds: int
) -> tuple[dict[str, float], list[Tokens]]:
    """Median seconds, and the texts. One that is three times as slow as the first runs once."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    texts: list[list[Tokens]] = []
    first = next(iter(times.values()))
    for _ in range(rounds):
        for name, run in contenders.items():
            if times[name] and times[name][0] > 3 * first[0]:
                continue
            timing.settle()
            times[name].append(timing.time_once(lambda run=run: texts.append(run())))
            print(f"{name}: {times[name][-1]:.2f} s", file=sys.stderr)
            check_texts(name, texts[-1], texts[0])
    return {name: statistics.median(own) for name, own in times.items()}, texts[0]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["answers", "chats"])
    arguments, others = parser.parse_args(), timing.Disturbance()
    tokenizer, (plain, ours) = transformers.AutoTokenizer.from_pretrained(MODEL), both_models()
    attached = kvffi.transformers.attach(ours)
    system = tokenizer.encode(STORY)[:SYSTEM_TOKENS]
    asked = "{} asks: what did the keeper count on day {}, and what did he do after that?"
    questions = [
        [tokenizer.encode(asked.format(user, turn))[:QUESTION_TOKENS] for turn in range(TURNS)]
        for user in range(USERS)
    ]
    firsts, rows = [own[0] for own in questions], []

    def afresh(work: Callable[[], list[Tokens]]) -> Callable[[], list[Tokens]]:
        return lambda: attached.cache.clear() or work()

    def answers(model: Any) -> list[Tokens]:
        return on_threads(lambda ids: generate(model, [ids])[0], firsts)

    generate(plain, firsts[:1]), generate(ours, firsts[:1])
    if arguments.only != "chats":
        contenders = {
            "kvffi": afresh(lambda: answers(ours)),
            "the same threads": lambda: answers(plain),
            "one batch, by hand": lambda: generate(plain, firsts),
        }
        times, _ = race(contenders, arguments.rounds)
        for peer, target in [("the same threads", 5), ("one batch, by hand", 0.85)]:
            rows.append(("16 threads, one answer each", times["kvffi"], times[peer], peer, target))
    if arguments.only != "answers":
        contenders = {
            "kvffi": afresh(lambda: chats_on_threads(ours, system, questions)),
            "one batch, by hand": lambda: chats_by_hand(plain, system, questions),
        }
        times, texts = race(contenders, arguments.rounds)
        own = times.pop("kvffi")
        seconds, turns = time_generate_batch(plain, system, questions, texts, 2 * own)
        times[f"`generate_batch`, for {turns} of the turns"] = seconds
        rows += [("16 chats of four turns", own, theirs, peer, 2) for peer, theirs in times.items()]
    print(f"{timing.processor()}, {len(timing.CORES)} cores; others used {others.cores():.2f}\n")
    print("| Work | kvffi | Against | Ratio | Target |\n|---|---|---|---|---|")
    for title, own, theirs, peer, target in rows:
        print(f"| {title} | {own:.1f} s | {theirs:.1f} s, {peer} | {theirs / own:.2f} | {target} |")
    sys.exit(any(theirs / own < target for _, own, theirs, _, target in rows))


if __name__ == "__main__":
    main()
