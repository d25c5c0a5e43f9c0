"""Measures loads, saves and steps against other ways to do them. docs/performance.md describes the method."""

import argparse
import gc
import os
import tempfile
from pathlib import Path

import cases
import experts
import network
import storage
import torch
import torch._dynamo  # optimizers import it on first use, and that is no part of a resume
from cases import OURS, STOCK, Settings, Table
from harness import MIB

CASES = {
    case.__name__: case for case in (cases.weights, cases.resume, cases.small, cases.save, cases.step, cases.scale)
}
CASES |= {
    case.__name__: case for case in (network.replicas, network.link, storage.limited, storage.s3, experts.experts)
}


def show(table: Table) -> None:
    title, size, samples = table
    print(f"\n### {title}" + (f" ({size / MIB:,.0f} MiB)" if size else ""))
    print("\n| | seconds | x the first | extra MiB, worst rank | sent, in files |\n|---|---|---|---|---|")
    first = next(iter(samples.values()))
    for name, sample in samples.items():
        rest = f"{sample.extra_mib:,.0f} | {sample.sent_bytes / size:.2f}" if size else " | "
        print(f"| {name} | {sample.seconds:.3f} | {sample.seconds / first.seconds:.2f} | {rest} |", flush=True)


def draw(tables: list[Table], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [(title.split(" (")[0], found) for title, size, found in tables if size and STOCK in found][::-1]
    curves = {title.split(",")[0]: found for title, _, found in tables if title.endswith(storage.S3_TITLE)}
    figure = Figure(figsize=(11 if curves else 8, max(3.0, 0.9 + 0.42 * len(rows))), layout="constrained")
    axes, *others = figure.subplots(1, 1 + bool(curves), squeeze=False, width_ratios=[3, 2][: 1 + bool(curves)])[0]
    ratios = [found[STOCK].seconds / found[OURS].seconds for _, found in rows]
    bars = axes.barh([title for title, _ in rows], ratios, color="#3b6fb6")
    axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("times as fast as stock ModelParallelStrategy")
    for by_hosts in others:
        for label, found in curves.items():
            by_hosts.plot(
                [int(name.split()[0]) for name in found], [s.seconds for s in found.values()], "o-", label=label
            )
        by_hosts.set(
            title=storage.S3_TITLE, xlabel="hosts", ylabel="seconds", xticks=storage.HOST_COUNTS, ylim=(0, None)
        )
        by_hosts.legend(frameon=False)
    for each in figure.axes:
        each.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--folder", help="where the files go; it needs 12 GiB, on a real disk")
    parser.add_argument("--chart", type=Path, help="draw the ratios into this image")
    parser.add_argument("--tiny", action="store_true", help="use toy sizes, to check that the benchmark runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    torch.set_num_threads(1)  # a process with a thread pool cannot be forked safely
    print(f"torch {torch.__version__}, {os.cpu_count()} cores, {arguments.device}, median of {arguments.repeats}")
    if arguments.tiny:  # nothing is measured, so the ranks need not collect garbage among all imports
        gc.freeze()
    tables = []
    for name in arguments.cases:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            for table in CASES[name](Settings(folder, arguments.repeats, arguments.device, arguments.tiny)):
                show(table)
                tables.append(table)
    if arguments.chart:
        draw(tables, arguments.chart)


if __name__ == "__main__":
    main()
