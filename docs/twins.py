"""Draws twins.png, a sample of each twin's data: `python docs/twins.py`."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.sparse import coo_array, csgraph
from sklearn.manifold import MDS

from timetrial.workloads import families


def opened(name: str) -> Any:
    task = families.built_in()[name]
    return task.open(task.locate("~/data"))


def write(axes: Any, lines: list[str]) -> None:
    axes.text(0, 0.95, "\n".join(lines), family="monospace", size=8, va="top", parse_math=False)


def digits(axes: Any, data: Any) -> None:
    images = data.eval_train.read_fixed(range(18))["inputs"]
    axes.imshow(np.vstack([np.hstack(row) for row in images.reshape(3, 6, 28, 28, 3)]))


def slices(axes: Any, data: Any) -> None:
    batch = data.validation.read_fixed(range(4))
    axes.imshow(np.vstack([np.hstack(batch[key]) for key in ("inputs", "targets")]), cmap="gray")


def flights(axes: Any, data: Any) -> None:
    batch = data.eval_train.read_fixed(range(8))
    rows = zip(
        np.expm1(batch["inputs"][:, :4]), batch["inputs"][:, 8], batch["targets"], strict=True
    )
    lines = [
        f"{a:4.0f} {b:6.0f} {c:4.0f} {d:5.0f} {id_:9.0f} {y:5.0f}" for (a, b, c, d), id_, y in rows
    ]
    write(axes, ["hour  miles   °F humid   carrier  late", *lines])


def molecule(axes: Any, data: Any) -> None:
    graphs = data.train.read_fixed([0])["inputs"]
    atoms, count = graphs.nodes[: graphs.n_node[0], 0], graphs.n_edge[0]
    ends = graphs.senders[:count], graphs.receivers[:count]
    distances = csgraph.shortest_path(coo_array((np.ones(count), ends)).tocsr())
    places = MDS(metric="precomputed", init="classical_mds", n_init=1).fit_transform(distances)
    axes.plot(*places[np.array(ends)].transpose(2, 0, 1), color="grey", zorder=0)
    axes.scatter(*places.T, c=atoms, cmap="Dark2", vmin=5, vmax=16)


def words(axes: Any, data: Any) -> None:
    batch = data.validation.read_fixed(range(9))
    sides = (
        [data.detokenize(row[row > 2].tolist()) for row in batch[key]]
        for key in ("inputs", "targets")
    )
    write(
        axes, [f"{word.replace(' ', ''):<13}{phones}" for word, phones in zip(*sides, strict=True)]
    )


def speech(axes: Any, data: Any) -> None:
    batch = data.validation.read_fixed([0])
    axes.imshow(batch["inputs"][0][0].T, origin="lower", aspect=2.5)
    axes.text(0, -2.5, data.detokenize(batch["targets"][0][0].astype(int).tolist()), size=9)


def text(axes: Any, data: Any) -> None:
    window = data.train.read_fixed([60_000, 60_001])["inputs"].ravel()
    write(axes, textwrap.wrap(bytes(window.tolist()).decode(errors="ignore"), 38))


PANELS = {
    "mnist_resnet, mnist_vit": digits,
    "mni_unet: inputs over targets": slices,
    "flights_dlrm: 5 of 16 features": flights,
    "b3db_gnn": molecule,
    "cmudict_transformer": words,
    "digits_conformer, digits_deepspeech": speech,
    "sotu_lm": text,
}

if __name__ == "__main__":
    figure = Figure((12, 4), layout="constrained")
    grid = figure.subplots(2, 4).ravel()
    for axes in grid:
        axes.set_axis_off()
    for axes, (title, draw) in zip(grid, PANELS.items(), strict=False):
        axes.set_title(title, size=10, loc="left")
        draw(axes, opened(title.split()[0].rstrip(",:")))
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
