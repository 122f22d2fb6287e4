"""Keeps the comparisons' rows in speed.json, and writes their tables and chart."""

import json
import platform
import re
import statistics
from importlib.metadata import version
from pathlib import Path

from benchmarks import ollama_server, prompts
from benchmarks.rounds import ENOUGH, TOLERANCE, is_narrow
from benchmarks.workloads import WORKLOADS
from langchain_localllm import __version__
from langchain_localllm._engines import hardware

DOCS = Path(__file__).parents[1] / "docs"
_PACKAGES = {
    "llama-server": ("langchain-openai", "llama-cpp-python"),
    "Ollama": ("langchain-ollama", "llama-cpp-python"),
    "langchain-community": ("langchain-community", "llama-cpp-python"),
    "langchain-huggingface": ("langchain-huggingface", "transformers", "torch"),
}


def load(folder):
    """Return each table's rows. Delete speed.json to drop them all."""
    file = folder / "speed.json"
    stored = json.loads(file.read_bytes()) if file.exists() else {}
    return {table: stored.get(table, []) for table in _TABLES}


def add(folder, table, rows, prompt_set, model):
    """Save rows. They replace earlier ones, and their peer's from another setup."""
    results = load(folder)
    for row in rows:
        new = {**row, "prompts": prompt_set, "model": Path(model).name, "setup": setup(row["peer"])}
        results[table] = [*(old for old in results[table] if not _replaces(new, old)), new]
    results[table].sort(key=_position)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "speed.json").write_text(json.dumps(results, indent=1) + "\n")
    _fill_page(folder / "speed.md", results)


def finish(folder):
    """Print the tables and draw the chart."""
    results = load(folder)
    for table, rows in results.items():
        if rows:
            print(_TABLES[table](rows), end="\n\n")
    if results["comparison"]:
        chart(results["comparison"], folder / "speed.svg")


def _replaces(new, old):
    is_same_work = all(new.get(key) == old.get(key) for key in ("workload", "prompts"))
    return new["peer"] == old["peer"] and (is_same_work or new["setup"] != old["setup"])


def _position(row):
    workload = list(WORKLOADS).index(row["workload"]) if "workload" in row else 0
    return list(_PACKAGES).index(row["peer"]), workload, prompts.NAMES.index(row["prompts"])


def _fill_page(page, results):
    if not page.exists():
        return

    def block(match):
        rows = results[match[2]]
        return f"{match[1]}{_TABLES[match[2]](rows) if rows else 'Not measured yet.'}\n"

    pattern = rf"(?s)(<!-- generated: ({'|'.join(_TABLES)}) -->\n).*?(?=<!-- end -->)"
    page.write_text(re.sub(pattern, block, page.read_text("utf-8")), "utf-8")


def setup(peer):
    """Return the versions and the machine that a peer's figures hold for."""
    versions = [ollama_server.version()] if peer == "Ollama" else []
    versions += [f"{name} {version(name)}" for name in _PACKAGES[peer]]
    return f"{', '.join(versions)}, langchain-localllm {__version__}; {machine()}"


def machine():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = named[1] if named else platform.processor()
    return f"{hardware.performance_cores()} cores of {cpu}, {hardware.find_gpu() or 'no'} GPU"


def comparison_table(rows):
    heads = "Peer", "Workload", "Prompts", "Their time / ours", "Rounds", "Seconds"
    lines = [
        (
            *(row["peer"], row["workload"], row["prompts"], _figure(row["ratios"])),
            len(row["ratios"]),
            f"{row['their_seconds']:.1f} / {row['our_seconds']:.1f}",
            *(f"{row['text']:.2f}", row["setting"]),
        )
        for row in rows
    ]
    return _markdown((*heads, "Their text / ours", "Their setting"), lines, rows)


def conversations_table(rows):
    heads = "Prompts", "Side", "Their time / ours", "Seconds", "Of those, first reads of tools"
    lines = [
        (
            f"{row['prompts']}: {row['conversations']} conversations",
            *(name, figure, f"{side['seconds']:.0f}", f"{side['reading_seconds']:.0f}"),
            f"{side['right_turns']} of {side['turns']}",
            side["replies"],
            f"{side['characters']:,}",
        )
        for row in rows
        for name, figure, side in (
            (f"{row['peer']}, {row['setting']}", _figure(row["ratios"]), row["theirs"]),
            ("Ours", "", row["ours"]),
        )
    ]
    return _markdown((*heads, "Right turns", "Replies", "Characters written"), lines, rows)


_TABLES = {"conversations": conversations_table, "comparison": comparison_table}


def _figure(ratios):
    text = f"**{statistics.median(ratios):.2f}**"
    if len(ratios) > 1:
        text += f" ({min(ratios):.2f} to {max(ratios):.2f})"
    if len(ratios) < ENOUGH:
        return f"{text}, too few rounds for a range"
    return text if is_narrow(ratios) else f"{text}, range over {TOLERANCE:.0%}"


def _markdown(heads, lines, rows):
    """Return a table, followed by each peer's models and setup."""
    text = [f"| {' | '.join(map(str, cells))} |" for cells in (heads, *lines)]
    text.insert(1, "|---" * len(heads) + "|")
    text.append("")
    for peer, facts in {row["peer"]: row["setup"] for row in rows}.items():
        models = " and ".join(dict.fromkeys(row["model"] for row in rows if row["peer"] == peer))
        text.append(f"- {peer}: {models}; {facts}.")
    return "\n".join(text)


def chart(rows, path):
    import matplotlib
    from matplotlib.figure import Figure

    peers = list(dict.fromkeys(row["peer"] for row in rows))
    figure = Figure(figsize=(9, 4), layout="constrained")
    panels = figure.subplots(1, len(peers), sharey=True, squeeze=False)[0]
    legend = {}
    for panel, peer in zip(panels, peers, strict=True):
        own = [row for row in rows if row["peer"] == peer]
        for row in own:
            _, workload, prompt_set = _position(row)
            place, colour = workload + 0.4 * prompt_set - 0.2, ("#3b78a8", "#d9913b")[prompt_set]
            bars = panel.barh(place, statistics.median(row["ratios"]), 0.4, color=colour)
            panel.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
            legend[f"{row['prompts']} prompts"] = bars
        longest = max(1, *(statistics.median(row["ratios"]) for row in own))
        panel.axvline(1, color="#555555", linewidth=0.8)
        panel.set_title(peer, fontsize=10)
        panel.set(xlim=(0, longest * 1.25), xlabel="their time / ours")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(WORKLOADS)), list(WORKLOADS))
    panels[0].set_ylim(len(WORKLOADS) - 0.5, -0.5)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    finish(DOCS)
