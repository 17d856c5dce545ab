"""A map's clusters beside five of scikit-learn's methods, on labelled tables. See clusters.md.

    python -m benchmarks.clusters --tables FOLDER --cells CSV

Writes results/clusters.json and the tables of clusters.md, and fails if a target is missed.
"""

import argparse
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.cluster import HDBSCAN, AgglomerativeClustering, KMeans, SpectralClustering
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import scale

from benchmarks._measure import RESULTS, ROOT, replace_block, save, table
from somcaps.maps import SelfOrganizingMap

SEEDS = range(3)
#: The least that each line of the summary may show for the map.
TARGETS = {"mean, real tables": 0.6, "mean, shapes": 0.82, "most behind k-means": -0.15, "cells, worst": 0.95}
Row = dict[str, Any]


def tables(folder: Path) -> Iterator[Row]:
    """Every method sees standardised columns, and all but HDBSCAN are told the number of classes."""
    paths = sorted(folder.glob("*.csv*"))
    if not paths:
        raise SystemExit(f"{folder} holds no CSV files; benchmarks/clusters.md describes them")
    for path, seed in product(paths, SEEDS):
        rows = pd.read_csv(path)
        truth = rows.pop("label")
        count = truth.nunique()
        methods = {
            "somcaps": SelfOrganizingMap(n_clusters=count, random_state=seed),
            "k-means": KMeans(count, n_init=10, random_state=seed),
            "Ward": AgglomerativeClustering(count),
            "mixture": GaussianMixture(count, random_state=seed),
            "spectral": SpectralClustering(count, affinity="nearest_neighbors", random_state=seed),
            "HDBSCAN": HDBSCAN(),
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of graphs that fall into parts
            found = {name: method.fit_predict(scale(rows)) for name, method in methods.items()}
        scores = {name: round(adjusted_rand_score(truth, labels), 4) for name, labels in found.items()}
        yield {"table": path.name.partition(".")[0], "seed": seed, **scores}


def cells(path: Path) -> Iterator[Row]:
    """One map is cut into 6 to 10 clusters, and the gated cells are scored."""
    markers = pd.read_csv(path)
    gates = markers.pop("gate")
    gated = np.flatnonzero(gates != "Unlabeled")
    for far, standardize, seed in product((0, 30), (False, True), SEEDS):
        rows = np.r_[markers, np.random.default_rng(seed).normal(0, 40, (far, markers.shape[1]))]
        som = SelfOrganizingMap(standardize=standardize, random_state=seed).fit(rows)
        name = "cells" + ", standardised" * standardize + f", with {far} far rows" * (far > 0)
        for count in range(6, 11):
            peer = KMeans(count, n_init=10, random_state=seed).fit(scale(rows) if standardize else rows)
            found = {"somcaps": som.recut(count).labels_, "k-means": peer.labels_}
            scores = {key: round(adjusted_rand_score(gates[gated], x[gated]), 4) for key, x in found.items()}
            yield {"table": name, "seed": seed, "count": count, **scores}


def markdown(scores: pd.DataFrame) -> str:
    lines = [[str(name), *(f"{round(x, 2) + 0:.2f}" for x in row)] for name, row in scores.iterrows()]
    return table(["", *scores.columns], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag in ("--tables", "--cells"):
        parser.add_argument(flag, type=Path, required=True)
    args = parser.parse_args()
    results = {"tables": list(tables(args.tables)), "cells": list(cells(args.cells))}
    save(RESULTS / "clusters.json", results)

    each = pd.DataFrame(results["tables"]).drop(columns="seed").groupby("table").median()
    worst = pd.DataFrame(results["cells"]).drop(columns=["seed", "count"]).groupby("table").min()
    summary = pd.DataFrame(
        {
            "mean, real tables": each.filter(like="real_", axis=0).mean(),
            "mean, shapes": each.filter(like="shape_", axis=0).mean(),
            "most behind k-means": each.sub(each["k-means"], axis=0).min(),
        }
    ).T
    replace_block(ROOT / "docs" / "maps.md", "clusters", markdown(summary))
    replace_block(ROOT / "benchmarks" / "clusters.md", "tables", markdown(each))
    replace_block(ROOT / "benchmarks" / "clusters.md", "cells", markdown(worst))
    found = {**summary["somcaps"], "cells, worst": worst["somcaps"].min()}
    for name, least in TARGETS.items():
        print(f"{name}: {found[name]:.3f}, against a target of {least}")
    raise SystemExit(any(found[name] < least for name, least in TARGETS.items()))


if __name__ == "__main__":
    main()
