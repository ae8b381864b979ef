"""What each storage type costs SmolLM2's answers, and how fast it decodes. It needs PyTorch.

Figures collect in the results file, so the parts can run apart and an interrupted run goes on.
"""

from __future__ import annotations

import argparse
import inspect
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timing

timing.use_threads(2)

import torch  # noqa: E402
import transformers  # noqa: E402

import kvffi  # noqa: E402
from contest import ours, plan  # noqa: E402
from contest.problem import Problem  # noqa: E402
from kvffi.transformers._products import with_fast_products  # noqa: E402
from workload import MEDIUM, SMALL, language_reference, require  # noqa: E402

DOCS = Path(__file__).resolve().parents[1] / "docs"
MODELS = {"135M": SMALL, "360M": MEDIUM}
TYPES = ["float16", "q8", "q8,q4", "q4", "r4", "r3", "r3,r2", "r2"]
TARGETS = {"r4": 0.7, "r3": 2.5, "r3,r2": 4.0}  # the most KL, in multiples of q4's
MOST_RAISE = 4 / 3  # of their KL, by outliers
CASES = ["", " with outliers"]
DIM, PROMPT, SCORED, STEP = 64, 512, 768, 4
# Models this small find few keys by a name of one word, even with unrounded keys and values.
THINGS = [
    "zebra",
    "violin",
    "tomato",
    "rocket",
    "pillow",
    "dragon",
    "walnut",
    "umbrella",
    "pyramid",
    "cactus",
]
PLACES = [
    "harbour",
    "volcano",
    "library",
    "castle",
    "orchard",
    "glacier",
    "airport",
    "museum",
    "bakery",
    "lighthouse",
]
NAMES = [f"{a}-{b}" for a, b in zip(THINGS + PLACES, PLACES[::-1] + THINGS, strict=True)]

Results = dict[str, Any]


class Reader:
    """A float32 model that has read a prompt, and reads on over its keys and values as stored.

    A prompt's one step sees its own tokens exactly, so all types share it. A layer's steps depend
    only on earlier tokens, so each layer takes all of them in turn, in one pass of the model.
    """

    def __init__(self, name: str) -> None:
        transformers.AttentionInterface.register("stored", self._attend)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.model.set_attn_implementation("stored")
        self._prompt: list[torch.Tensor] = []  # by layer: [keys and values, token, head, channel]

    def read_prompt(self, ids: list[int]) -> None:
        self._prompt = []
        self._run(self.model.model, torch.tensor([ids]), storage=None)

    def read_on(self, rows: list[list[int]], kv_dtype: str, case: str, step: int) -> torch.Tensor:
        """Log-probabilities after each token of rows that each follow the prompt."""
        ids = torch.tensor(rows)
        positions = self._prompt[0].shape[1] + torch.arange(ids.shape[1])[None]
        storage = kv_dtype, bool(case), step
        logits = self._run(self.model, ids, position_ids=positions, storage=storage).logits
        return torch.log_softmax(logits, -1)

    @staticmethod
    def _run(module: Any, ids: torch.Tensor, **options: Any) -> Any:
        return with_fast_products(module.modules(), lambda: module(ids, use_cache=False, **options))

    def _attend(self, layer: Any, *inputs: Any, storage: Any, **_: Any) -> tuple[Any, None]:
        q, k, v = (x.transpose(1, 2) for x in inputs[:3])
        if storage is None:
            self._prompt.append(torch.cat([k, v]).float())
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(*inputs[:3], is_causal=True, enable_gqa=True).transpose(1, 2), None
        kv_dtype, outliers, step = storage
        # Four channels 16 times as large, and a bias of 200 in four more of the keys, as in Qwen.
        # The queries and the output make up for it, so the model's function stays the same.
        gain, bias = torch.ones(DIM), torch.zeros(DIM)
        if outliers:
            gain[[5, 20, 37, 52]], bias[[30, 31, 62, 63]] = 16, 200
        keys, values = self._prompt[layer.layer_idx] * gain
        cache = kvffi.PagedKVCache(
            num_layers=1,
            num_qo_heads=q.shape[2],
            num_kv_heads=k.shape[2],
            head_dim=DIM,
            max_tokens=1 << 14,
            dtype="float32",
            kv_dtype=kv_dtype,
        )
        cache.add_sequence(0)
        cache.write(0, keys[None] + bias, values[None])
        q, k, v, out = q / gain, k * gain + bias, v * gain, torch.empty(q.shape)
        for row in range(len(q)):
            cache.fork_sequence(0, row + 1)
            for own in zip(*(x[row].split(step) for x in (q, k, v, out)), strict=True):
                with cache.forward([row + 1], [len(own[0])]):
                    cache.attention(0, *own[:3], out=own[3])
        return out / gain, None


def texts() -> dict[str, str]:
    return {"prose": language_reference("specialnames"), "code": inspect.getsource(random)}


def divergences(reader: Reader, text: str) -> Iterator[tuple[str, str, list[float]]]:
    """For each type and case: the mean KL from exact storage, and the share of equal top tokens."""
    ids = reader.tokenizer.encode(text)[: PROMPT + SCORED]
    reader.read_prompt(ids[:PROMPT])
    exact = reader.read_on([ids[PROMPT:]], "float32", "", SCORED)
    for kv_dtype in TYPES:
        for case in CASES:
            found = reader.read_on([ids[PROMPT:]], kv_dtype, case, STEP)
            divergence = (exact.exp() * (exact - found)).sum(dtype=torch.float64) / SCORED
            same = (found.argmax(-1) == exact.argmax(-1)).double().mean()
            yield kv_dtype, case, [float(divergence), float(same)]


def passkeys(reader: Reader) -> Iterator[tuple[str, str, int]]:
    """How many of the keys, spread over the whole context, the greedy answers have."""
    encode, draw = reader.tokenizer.encode, random.Random(0)
    keys = [str(draw.randrange(10_000, 100_000)) for _ in NAMES]
    rows = [encode(f"\n\npasskey: {name}-{key}") for name, key in zip(NAMES, keys, strict=True)]
    width = max(map(len, rows))
    share = (reader.model.config.max_position_embeddings - width) // len(rows)
    filler, prompt = iter(encode(texts()["prose"])), []
    for row in rows:
        note = row + encode("\n\n")
        around = [next(filler) for _ in range(share - len(note))]
        prompt += around[: share // 2] + note + around[share // 2 :]
    reader.read_prompt(prompt)
    padded = [row + row[-1:] * (width - len(row)) for row in rows]
    for kv_dtype in TYPES:
        for case in CASES:
            top = reader.read_on(padded, kv_dtype, case, width).argmax(-1).tolist()
            digits = (
                own[len(row) - 6 : len(row) - 1] == row[-5:]
                for own, row in zip(top, rows, strict=True)
            )
            yield kv_dtype, case, sum(digits)


def measure(name: str, results: Results) -> Iterator[None]:
    """Adds the model's figures that are missing, and yields after each part."""
    reader = Reader(MODELS[name])
    parts: dict[str, Any] = {kind: divergences(reader, text) for kind, text in texts().items()}
    for part, figures in {**parts, "passkeys": passkeys(reader)}.items():
        if f"{name} {part}" not in results:
            results[f"{name} {part}"] = {own + case: figure for own, case, figure in figures}
            yield


def speeds() -> dict[str, float]:
    problem = Problem(plan.SHAPES["A"], plan.WORKS["d32k"])
    runners = {kv_dtype: ours.paged_cache(problem, kv_dtype) for kv_dtype in TYPES}
    times = timing.alternate({name: runner.run for name, runner in runners.items()}, rounds=3)
    for name, runner in runners.items():
        require(problem.error(runner.output()) <= runner.tolerance, f"attention in {name}")
        times[name] /= runner.repeats
    return {name: times["float16"] / seconds for name, seconds in times.items()}


def bits(kv_dtype: str) -> float:
    sizes: dict[str, Any] = {"num_layers": 1, "num_qo_heads": 1, "num_kv_heads": 1, "head_dim": DIM}
    cache = kvffi.PagedKVCache(**sizes, max_tokens=1, kv_dtype=kv_dtype)
    return cache.stats().bytes_per_token * 8 / (2 * DIM)


def mean_kl(results: Results, model: str, row: str) -> float:
    return float(sum(results[f"{model} {kind}"][row][0] for kind in ("prose", "code")) / 2)


def table(results: Results) -> str:
    lines = [
        "| Model | Type | Bits | Decode | KL, prose | KL, code | Same top token | Passkeys of 20 |",
        "|---" * 8 + "|",
    ]
    for model in MODELS:
        prose, code, found = (results[f"{model} {part}"] for part in ("prose", "code", "passkeys"))
        for name in TYPES:
            plain, planted = (
                [
                    f"{prose[row][0]:.4f}",
                    f"{code[row][0]:.4f}",
                    f"{(prose[row][1] + code[row][1]) / 2:.1%}",
                    str(found[row]),
                ]
                for row in (name + case for case in CASES)
            )
            cells = [model, f"`{name}`", f"{bits(name):.3g}", f"{results['speed'][name]:.1f}"]
            cells += [f"{a} ({b})" for a, b in zip(plain, planted, strict=True)]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", f"Measured on 2 threads of {results['processor']}."])


def draw_chart(results: Results, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvffi"})
    figure, axes = pyplot.subplots(1, 4, figsize=(11, 3.2), sharey=True, layout="constrained")
    labels = [f"{name}, {bits(name):.3g} bits" for name in TYPES]
    for model, color in zip(MODELS, ("C0", "C1"), strict=True):
        for case, marker in zip(CASES, "ox", strict=True):
            rows = [name + case for name in TYPES]
            prose, code = (results[f"{model} {kind}"] for kind in ("prose", "code"))
            columns = (
                [max(1e-6, mean_kl(results, model, row)) for row in rows],
                [50 * (prose[row][1] + code[row][1]) for row in rows],
                [results[f"{model} passkeys"][row] for row in rows],
            )
            for own, values in zip(axes, columns, strict=False):
                own.plot(values, labels, marker, color=color, fillstyle="none", label=model + case)
    axes[3].barh(labels, [results["speed"][name] for name in TYPES], color="C7")
    titles = ["KL", "Same top token, %", "Passkeys of 20", "Decode, against float16"]
    for own, title in zip(axes, titles, strict=True):
        own.set_title(title, fontsize=10)
        own.grid(alpha=0.3)
    axes[0].set_xscale("log")
    axes[0].invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, metadata={"Date": None})


def print_targets(results: Results) -> None:
    for model in (name for name in MODELS if f"{name} code" in results):
        for name, most in TARGETS.items():
            plain, planted = (mean_kl(results, model, name + case) for case in CASES)
            ratio = plain / mean_kl(results, model, "q4")
            print(f"{model} {name}: {ratio:.2f} times q4's KL (at most {most})", end="; ")
            print(f"{planted / plain:.2f} times that with outliers (at most {MOST_RAISE:.2f})")


def main() -> None:
    parts = [*MODELS, "speed"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--results", type=Path, default=Path("build/quality.json"))
    parser.add_argument("--write", action="store_true", help="update docs/quantization.md and .svg")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    arguments.results.parent.mkdir(exist_ok=True)
    for part in arguments.parts:
        if part == "speed":
            results |= {"speed": speeds(), "processor": timing.processor()}
        for _ in measure(part, results) if part in MODELS else [None]:
            arguments.results.write_text(json.dumps(results, indent=1))
    print_targets(results)
    if arguments.write:
        timing.replace_marked(DOCS / "quantization.md", "types", table(results))
        draw_chart(results, DOCS / "quantization.svg")


if __name__ == "__main__":
    main()
