"""Multi-interest retrieval beside its peers. It needs the extra `rechub`.

    python -m benchmarks.interests quality --data DIR   # goes on from benchmarks/results/interests.json
    python -m benchmarks.interests speed
    python -m benchmarks.interests report               # writes docs/interests.md's table, and README.md's

DIR holds Beauty.txt and Toys_and_Games.txt, gzipped or not: Amazon reviews by McAuley et al., as prepared in
https://github.com/RUCAIBox/CIKM2020-S3Rec (the folder data/).
"""

import argparse
import json
from pathlib import Path

import torch

from benchmarks._measure import RESULTS, ROOT, replace_block, save
from benchmarks.interests import data, quality, report, speed
from benchmarks.interests.encoders import METHODS

SPEED = RESULTS / "interests-speed.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["quality", "speed", "report"])
    parser.add_argument("--data", type=Path, metavar="DIR")
    parser.add_argument("--sets", nargs="+", choices=data.DATA_SETS, default=data.DATA_SETS)
    methods = [quality.POPULARITY, *METHODS]
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods, metavar="METHOD")
    parser.add_argument(
        "--results", type=Path, default=RESULTS / "interests.json", help="of the quality runs"
    )
    parser.add_argument("--cache", type=Path, default=Path("runs/interests"), help="keeps item embeddings")
    arguments = parser.parse_args()
    if arguments.command == "quality":
        if arguments.data is None:
            parser.error("quality needs --data DIR")
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        for name in arguments.sets:
            try:
                loaded = data.load(arguments.data, name)
            except OSError as error:
                parser.error(str(error))
            study = quality.Study(name, loaded, arguments.results, arguments.cache)
            for method in arguments.methods:
                study.run(method)
    elif arguments.command == "speed":
        save(SPEED, speed.run())
    else:
        tables = report.quality_tables(quality.read(arguments.results))
        tables["speed"] = report.speed_table(json.loads(SPEED.read_text(encoding="utf-8"))["ms"])
        for name, text in tables.items():
            page = "docs/interests.md" if name == "recall-at-20" else "benchmarks/interests/README.md"
            replace_block(ROOT / page, name, text)


if __name__ == "__main__":
    main()
