"""Draws the charts from the tables beside them: `python docs/charts.py`. It needs matplotlib."""

from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parent


def rows(page: str, width: int) -> list[list[str]]:
    lines = (DOCS / f"{page}.md").read_text(encoding="utf-8").splitlines()
    found = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return [row for row in found if len(row) == width]


def accuracy() -> None:
    points: dict[tuple[float, int], list[list[str]]] = {}
    for row in rows("schemes", 3):
        row[0] = row[0].replace(", ", " with ")
        if row[2].endswith("dB"):
            points.setdefault((round(float(row[1]), 1), round(float(row[2][:-3]))), []).append(row)
    figure, axes = pyplot.subplots(figsize=(7, 5.5), layout="constrained")
    for number, together in enumerate(sorted(points.values(), key=lambda rows: rows[0][2])):
        place = float(together[0][1]), float(together[0][2][:-3])
        left = place[0] < 8.2 and (place[0] > 7 or number % 2 == 1)
        axes.scatter(*place, color="tab:blue", s=18)
        axes.annotate(
            ", ".join(row[0] for row in together), place, (-6 if left else 6, 0), fontsize=8,
            textcoords="offset points", ha="right" if left else "left", va="center",
        )  # fmt: skip
    axes.set(xlabel="Bits for each value, scales included", ylabel="SQNR (dB)", xlim=(3, 9))
    figure.savefig(DOCS / "accuracy.svg", metadata={"Date": None})


def speed() -> None:
    found = [
        row for row in rows("performance", 5) if "quantize " in row[0] and row[2].endswith("x")
    ]
    figure, axes = pyplot.subplots(figsize=(7, 5.5), layout="constrained")
    for column, shift, label in ((2, -0.2, "eager"), (3, 0.2, "compiled")):
        ratios = [float(row[column][:-1]) for row in found]
        axes.barh([n + shift for n in range(len(found))], ratios, 0.4, label=label)
    axes.set_yticks(range(len(found)), [row[0] for row in found])
    axes.set(xlabel="Times as fast as torchao", xscale="log")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "docs"})
    accuracy()
    speed()
