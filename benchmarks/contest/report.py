"""Results as text for the terminal, and as tables and a chart for the docs."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

from .measure import OURS, OURS_ON_LONG, Result, Score
from .plan import CONTENDERS, WORKS
from .targets import Target

PEER_PACKAGES = {
    "OpenVINO": "openvino",
    "PyTorch": "torch",
    "ONNX Runtime": "onnxruntime",
    "TVM": "apache-tvm",
}
TITLES = list(dict.fromkeys(contender.title for contender in CONTENDERS.values()))


def milliseconds(seconds: float) -> str:
    value = seconds * 1e3
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def case_text(result: Result) -> str:
    limit, unit = ("FMA peak", "GFLOP/s") if result.prefill else ("read bandwidth", "GB/s")
    lines = [f"{result.title} ({limit} {result.limit / 1e9:.1f} {unit})"]
    if result.busy_cores > 0.15:
        lines[0] += f"  DISTURBED: other processes used {result.busy_cores:.1f} cores"
    peer = result.fastest_peer()
    for name, score in result.scores.items():
        lead = ""
        if peer and name != OURS_ON_LONG:
            lead = f"{peer.seconds / score.seconds:6.2f}x the fastest peer"
        lines.append(
            f"  {name:15} {milliseconds(score.seconds):>7} ms {score.rate / 1e9:6.1f} {unit}"
            f" {score.rate / result.limit:4.0%} {lead}  error {score.error:.1e}"
            + ("" if score.correct else "  WRONG")
        )
    return "\n".join(lines)


def targets_table(targets: Iterable[Target]) -> str:
    rows = [
        [
            target.case,
            target.title,
            f"{target.ratio:.2f}",
            f"{'at most' if target.at_most else 'at least'} {target.bound:g}",
            "yes" if target.met else "**no**",
        ]
        for target in targets
    ]
    return _table(["Case", "Ratio", "Measured", "Target", "Met"], rows)


def page(results: Sequence[Result], targets: Iterable[Target], machine: str) -> str:
    """The measured part of docs/performance.md."""
    read, fma = (
        statistics.median(r.limit / 1e9 for r in results if r.prefill == prefill)
        for prefill in (False, True)
    )
    peers = ", ".join(f"{name} {metadata.version(p)}" for name, p in PEER_PACKAGES.items())
    best = [_by_title(result) for result in results]
    rows = [
        [title, *(milliseconds(b[title].seconds) if title in b else "" for b in best)]
        for title in TITLES
    ]
    shares = (f"{result.scores[OURS].rate / result.limit:.0%}" for result in results)
    rows.append(["kvffi float16, share of the limit", *shares])
    return "\n\n".join(
        [
            "![Speed against the fastest peer](performance.svg)",
            f"{machine}. It reads {read:.1f} GB/s and peaks at {fma:.0f} GFLOP/s in float32.\n"
            f"Peers: {peers}.",
            _table(["Milliseconds a layer", *(result.title for result in results)], rows),
            targets_table(targets),
        ]
    )


def draw_chart(results: Sequence[Result], machine: str, path: Path) -> None:
    """One panel for each case, with a row of panels for each of the two shapes."""
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"font.size": 10, "svg.hashsalt": "kvffi"})
    figure = Figure(figsize=(11, 5.8), layout="constrained")
    panels = figure.subplots(2, len(results) // 2, sharex=True, sharey=True)
    for panel, result in zip(panels.flat, results, strict=True):
        best, peer = _by_title(result), result.fastest_peer()
        assert peer is not None
        scores = {row: best[title] for row, title in enumerate(TITLES) if title in best}
        bars = panel.barh(
            list(scores),
            [peer.seconds / score.seconds for score in scores.values()],
            color=["#a3a9b1" if s.contender.is_peer else "#1f6fc5" for s in scores.values()],
        )
        panel.bar_label(bars, [f"{milliseconds(s.seconds)} ms" for s in scores.values()], padding=3)
        panel.set_title(f"Shape {result.shape}, {WORKS[result.work].title}", loc="left")
        panel.set_yticks(range(len(TITLES)), TITLES)
        panel.tick_params(axis="y", length=0)
        panel.xaxis.set_major_formatter("{x:g}x")
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.4)
    panels[0, 0].invert_yaxis()
    figure.suptitle(f"Speed of one attention layer against the fastest peer ({machine})")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def _by_title(result: Result) -> dict[str, Score]:
    slowest_first = sorted(result.scores.values(), key=lambda score: -score.seconds)
    return {score.contender.title: score for score in slowest_first}


def _table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
