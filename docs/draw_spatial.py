"""Draw the pictures of spatial.md and print its table. Run `python -m docs.draw_spatial` from the root."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tests.spatial import zone_plate

IMAGES = Path(__file__).with_name("images")


def draw_coordinates() -> None:
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    rows, columns = np.indices((3, 5))
    axes.imshow((rows + columns) % 2, cmap="gray", vmin=-12, vmax=1)
    axes.plot(columns, rows, "k.")
    axes.set(xticks=[-0.5, *range(5), 4.5], yticks=[-0.5, *range(3), 2.5])
    axes.set(xlabel="x, in pixels: points[..., 0]", ylabel="y, in pixels: points[..., 1]")
    for ruler, size in ((axes.secondary_xaxis("top"), 5), (axes.secondary_yaxis("right"), 3)):
        ruler.set_ticks([-0.5, (size - 1) / 2, size - 0.5], ["-1", "0", "1"])
        ruler.tick_params(colors="gray")
    axes.set_title("ops.grid_sample's units, with align_corners=False", color="gray", fontsize=10)

    def label(x: float, y: float, text: str, colour: str) -> None:
        axes.plot(x, y, "o", color=colour)
        axes.text(x, y + 0.12, text, color=colour, ha="center", va="top")

    label(0, 0, "(0, 0)\nfirst pixel", "black")
    label(3, 0, "(3, 0) reads\nimage[..., 0, 3]", "black")
    label(1, 2, "output pixel p = (1, 2)", "tab:blue")
    label(3.5, 1.25, "reads at\ngrid[p] = (3.5, 1.25)", "tab:red")
    axes.annotate("", (3.5, 1.25), (1, 2), arrowprops={"arrowstyle": "->", "color": "tab:blue", "lw": 1.5})
    axes.text(2, 1.57, "flow[p] = (2.5, -0.75)", color="tab:blue", rotation=16.7, ha="center", va="center")
    figure.savefig(IMAGES / "coordinates.png", dpi=90)


def show(axes: Axes, image: np.ndarray, title: str) -> None:
    axes.imshow(image, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axes.set(title=title, xticks=[], yticks=[])


def draw_zone_plate() -> None:
    figure = Figure(figsize=(7.5, 5.3), layout="constrained")
    rows = dict(zip(["4x", "perspective"], figure.subplots(2, 3)))
    mild = zone_plate.centred(np.diag([1.5, 1.5, 1]), (326, 326))
    oblong = zone_plate.centred(np.diag([8, 2, 1]), (244, 60))
    for name, warp in (zone_plate.WARPS | {"1.5x": mild, "8x by 2x": oblong}).items():
        linear, smooth, reference = zone_plate.compare(*warp)
        before, after = zone_plate.error(linear, reference), zone_plate.error(smooth, reference)
        print(f"| {name} | {before:.3f} | {after:.3f} | {after / before:.2f} |")
        if name in rows:
            show(rows[name][0], linear, f"linear: {before:.3f}")
            show(rows[name][1], smooth, f"antialias=True: {after:.3f}")
            show(rows[name][2], reference, "reference")
            rows[name][0].set_ylabel(name)
    figure.savefig(IMAGES / "zone_plate.png", dpi=80)


if __name__ == "__main__":
    draw_coordinates()
    draw_zone_plate()
