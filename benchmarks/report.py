"""The comparison's table and chart."""

import json
import platform
import re
import statistics
from importlib.metadata import version
from pathlib import Path

from benchmarks.workloads import WORKLOADS
from langchain_localllm._engines import hardware

DOCS = Path(__file__).parents[1] / "docs"
_VERSIONS = {
    "langchain-community": ("langchain-community", "llama-cpp-python"),
    "llama-server": ("langchain-openai", "llama-cpp-python"),
    "langchain-huggingface": ("langchain-huggingface", "transformers", "torch"),
}


def load(folder):
    """Earlier results, which stay for the engines and workloads that are not run again."""
    file = folder / "speed.json"
    return json.loads(file.read_bytes()) if file.exists() else {}


def add(results, found):
    for peer, workloads in found.items():
        versions = ", ".join(f"{name} {version(name)}" for name in _VERSIONS[peer])
        setting = {"versions": versions, "machine": machine()}
        earlier = results.get(peer, {})
        kept = earlier["workloads"] if setting.items() <= earlier.items() else {}
        results[peer] = {**setting, "workloads": kept | workloads}


def machine():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = named[1] if named else platform.processor()
    return f"{hardware.performance_cores()} cores of {cpu}, {hardware.find_gpu() or 'no'} GPU"


def table(results):
    lines = [
        "| Peer | Workload | Their time / ours | Seconds | Their text / ours | Their setting |"
    ]
    lines.append("|---" * 6 + "|")
    for peer, result in results.items():
        for name in filter(result["workloads"].get, WORKLOADS):
            row = result["workloads"][name]
            seconds = f"{row['peer']:.1f} / {row['ours']:.1f}"
            cells = peer, name, _ratio(row), seconds, f"{row['text']:.2f}", row["settings"]
            lines.append(f"| {' | '.join(cells)} |")
    lines.append("")
    for peer, result in results.items():
        rows = result["workloads"].values()
        models = " and ".join(dict.fromkeys(row["model"] for row in rows))
        rounds = min(len(row["ratios"]) for row in rows)
        facts = f"{models}; {result['versions']}; {result['machine']}"
        lines.append(f"- {peer}: {facts}; rounds: {rounds} or more.")
    return "\n".join(lines)


def _ratio(row):
    ratios = row["ratios"]
    return f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"


def chart(results, path):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, (peer, result) in zip(panels, results.items(), strict=True):
        rows = [result["workloads"].get(name) for name in WORKLOADS]
        medians = [statistics.median(row["ratios"]) if row else 0 for row in rows]
        bars = panel.barh(list(WORKLOADS), medians, color="#3b78a8")
        panel.bar_label(bars, [f"{m:.2f}" if m else "not timed" for m in medians], padding=3)
        panel.axvline(1, color="#555555", linewidth=0.8)
        panel.set(title=peer, xlim=(0, max(medians) * 1.25), xlabel="their time / ours")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None})


def write(results, folder):
    print(table(results))
    chart(results, folder / "speed.svg")
    if (page := folder / "speed.md").exists():
        between = r"(?s)(?<=<!-- generated: comparison -->\n).*?(?=<!-- end -->)"
        text = re.sub(between, lambda _: table(results) + "\n", page.read_text("utf-8"))
        page.write_text(text, "utf-8")
