"""A comparison's results: kept as JSON, shown as a Markdown table or a chart."""

import json
from pathlib import Path
from statistics import median


def save(results: dict, path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results, indent=1))
    partial.replace(path)


def table(results: dict) -> str:
    workloads = results["workloads"]
    baselines = [name for name in _contenders(workloads) if not name.startswith("draftline")]
    header = ["Workload", "Contender", "Seconds", "Range", "Runs", "Tokens in / out", "Tokens/s"]
    rows = [[*header, *(f"x {name}" for name in baselines), "Same rows", "Tokens/step", "Floor", "Share"]]
    for name, workload in workloads.items():
        seconds = _median_seconds(workload)
        for contender, runs in workload["runs"].items():
            times, floor = [run["seconds"] for run in runs], _floor_seconds(runs)
            rows.append(
                [
                    f"{name}:{workload['rows']}",
                    contender,
                    f"{seconds[contender]:.1f}",
                    f"{min(times):.1f}-{max(times):.1f}",
                    str(len(runs)),
                    f"{workload['prompt_tokens']:,} / {median(run['tokens'] for run in runs):,.0f}",
                    f"{median(run['tokens'] / run['seconds'] for run in runs):.1f}",
                    *(f"{seconds[base] / seconds[contender]:.2f}" if base in seconds else "" for base in baselines),
                    "" if runs[-1]["same_rows"] is None else f"{runs[-1]['same_rows']}/{workload['rows']}",
                    _tokens_per_step(runs),
                    *([f"{floor:.1f}", f"{floor / seconds[contender]:.0%}"] if floor else ["", ""]),
                ]
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    return "\n".join([_caption(results), "", *lines])


def draw_chart(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    workloads = results["workloads"]
    contenders = _contenders(workloads)
    figure = Figure(figsize=(2 + 1.5 * max(len(workloads), 4), 4.2), layout="constrained")
    axes = figure.subplots()
    width = 0.84 / max(len(workload["runs"]) for workload in workloads.values())
    legend = {}
    for place, workload in enumerate(workloads.values()):
        seconds = _median_seconds(workload)
        half = width * len(seconds) / 2
        for offset, (name, value) in enumerate(seconds.items()):
            left = place - half + offset * width
            legend[name] = axes.bar(left, value, width, align="edge", color=f"C{contenders.index(name)}")
            axes.bar_label(legend[name], fmt="%.1f", fontsize=8)
            if floor := _floor_seconds(workload["runs"][name]):
                legend["floor"] = axes.hlines(floor, left, left + width, "black", "dashed")
    axes.set_xticks(range(len(workloads)), list(workloads))
    axes.set_ylabel("Seconds (lower is better)")
    axes.set_title(f"{results['model']}\n{results['machine']}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    names = sorted(legend, key=lambda name: name == "floor")
    figure.legend([legend[name] for name in names], names, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)


def _contenders(workloads: dict) -> list[str]:
    return list(dict.fromkeys(name for workload in workloads.values() for name in workload["runs"]))


def _floor_seconds(runs: list[dict]) -> float:
    return median(run.get("floor_seconds", 0) for run in runs)


def _median_seconds(workload: dict) -> dict[str, float]:
    return {name: median(run["seconds"] for run in runs) for name, runs in workload["runs"].items()}


def _tokens_per_step(runs: list[dict]) -> str:
    """Each step gives a sequence one token of its own, and its accepted drafts."""
    if not any(run["stats"].get("drafted_tokens") for run in runs):
        return ""
    return f"{median(run['tokens'] / (run['tokens'] - run['stats']['accepted_tokens']) for run in runs):.2f}"


def _caption(results: dict) -> str:
    return "\n".join(
        [
            f"{results['model']} on {results['machine']}. Medians; `x NAME` is NAME's seconds over the row's.",
            "; ".join(f"{name} {version}" for name, version in results["versions"].items()) + ".",
            *(
                f"The floor of {name} assumes {floor['gops']:.0f} billion operations a second, "
                f"{floor['pass_ms']:.1f} ms for a one-token pass, "
                + (f"{floor['read_gbps']:.0f} GB/s for the cache, " if "read_gbps" in floor else "")
                + "and no drafts."
                for name, floor in results["floors"].items()
            ),
        ]
    )
