"""python -m benchmarks.charts RESULTS.jsonl... [--into FOLDER]: bar charts for the docs, from `--json` results."""

import argparse
import json
from html import escape
from pathlib import Path

from benchmarks.harness import US, figure

DRAWN = {
    "slurm": ("submission", "resubmission"),
    "htcondor": ("submission",),
    "kubernetes": ("creation", "watch"),
}
WIDTH, LABELS, BARS, ROW, TOP = 600, 220, 310, 24, 34
# An image cannot know its page's colour, so it brings its own ground.
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 } .title { font-weight: 600 } line { stroke: #1f2328 }
.ground { fill: #f6f8fa } .ours { fill: #0969da } .theirs { fill: #9aa4af }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } line { stroke: #e6edf3 }
  .ground { fill: #161b22 } .ours { fill: #4493f8 } .theirs { fill: #656c76 }
}
"""


def chart(table):
    """A bar is a median, and its line the range."""
    rows, title = table["rows"], escape(f"{table['title']} ({table['unit']}; less is better)")
    scale, height = BARS / max(row["most"] for row in rows.values()), TOP + ROW * len(rows) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {height}" role="img">',
        f"<title>{title}</title>\n<style>{_STYLE}</style>",
        f'<rect class="ground" width="{WIDTH}" height="{height}" rx="6"/>',
        f'<text class="title" x="12" y="22">{title}</text>',
    ]
    for position, (name, row) in enumerate(rows.items()):
        y, kind = TOP + ROW * position, "ours" if name.startswith(US) else "theirs"
        median, least, most = (round(scale * row[key], 1) for key in ("median", "least", "most"))
        parts += [
            f'<g transform="translate({LABELS} {y})"><text x="-8" y="14" text-anchor="end">{escape(name)}</text>',
            f'<rect class="{kind}" width="{max(median, 1)}" height="18"/>',
            f'<line x1="{least}" x2="{most}" y1="9" y2="9"/>',
            f'<text x="{most + 6:.1f}" y="14">{figure(row["median"])}</text></g>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.charts")
    parser.add_argument("results", nargs="+", type=argparse.FileType())
    parser.add_argument("--into", type=Path, default=Path(__file__).parents[1] / "docs/charts")
    arguments = parser.parse_args()
    arguments.into.mkdir(parents=True, exist_ok=True)
    for result in (json.loads(line) for file in arguments.results for line in file):
        for key in DRAWN.get(name := result["benchmark"], ()):
            if table := result["tables"].get(key):
                (path := arguments.into / f"{name}-{key}.svg").write_text(chart(table))
                print(path)


if __name__ == "__main__":
    main()
