"""Learn users' interests from what they chose, and recommend items from a FAISS index.

    python examples/recommend.py train purchases.csv --out shop.pt
    python examples/recommend.py top shop.pt ITEM ITEM ...      # a history, oldest first

purchases.py describes the files that it reads. FAISS and pandas come with the extra `retrieval`.
"""

import argparse
import io
import json
import math
import pickle
import random
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from purchases import note, read
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from tqdm import tqdm

from somcaps import Routed
from somcaps._extras import need
from somcaps._files import write_atomically
from somcaps.datasets import DataError
from somcaps.datasets.own import clean
from somcaps.models import MultiInterest

#: The latest items that the model sees, and the sampled items that each next item is told apart from.
HISTORY, NEGATIVES = 20, 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Recommender(nn.Module):
    """Item embeddings and a `MultiInterest`. ``items`` holds the ids, the most popular first."""

    def __init__(self, items: list[str], dim: int, num_interests: int) -> None:
        super().__init__()
        self.items, self.numbers = items, {item: number for number, item in enumerate(items)}
        self.vectors = nn.Embedding.from_pretrained(
            0.4 * normalize(torch.randn(len(items), dim)), freeze=False
        )
        self.interests = MultiInterest(dim, num_interests, min_share=0.01)

    def forward(self, histories: Tensor) -> Routed:
        """Return the interests of item numbers ``(B, L)``, in which -1 pads."""
        return self.interests(self.vectors(histories.clamp_min(0)), histories >= 0)

    def known(self, history: list[str]) -> list[int]:
        return [self.numbers[item] for item in history if item in self.numbers]

    def save(self, path: Path) -> None:
        sizes = {"dim": self.interests.dim, "num_interests": self.interests.num_interests}
        torch.save({"items": self.items, **sizes, "weights": self.state_dict()}, file := io.BytesIO())
        write_atomically(path, file.getvalue())

    @classmethod
    def load(cls, path: Path) -> "Recommender":
        file = io.BytesIO(path.read_bytes())
        try:
            stored = torch.load(file, weights_only=True)
            model = cls(stored["items"], stored["dim"], stored["num_interests"])
            model.load_state_dict(stored["weights"])
        except (pickle.UnpicklingError, EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError):
            raise ValueError(f"{path}: damaged, or not a model that `train` wrote") from None
        return model


def fit(histories: list[list[str]], *, dim: int = 64, num_interests: int = 4, epochs: int = 4) -> Recommender:
    """Train a model in which each item is predicted by those before it, with a sampled softmax."""
    counts = Counter(item for history in histories for item in history)
    model = Recommender(sorted(counts, key=lambda item: (-counts[item], item)), dim, num_interests).to(DEVICE)
    chosen = torch.tensor([number for history in histories for number in model.known(history)])
    before = torch.tensor([min(at, HISTORY) for history in histories for at in range(len(history))])
    lessons = before.nonzero()[:, 0]
    if len(lessons) == 0:
        raise ValueError("no user has two items, so there is nothing to learn from")
    batches = math.ceil(len(lessons) / min(1024, max(32, len(lessons) // 50)))
    rates = {model.vectors.weight: 0.01, model.interests.age_bias: 0.02, model.interests.votes.weight: 1e-3}
    optimizer = torch.optim.Adam([{"params": [x], "lr": rate} for x, rate in rates.items()], fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda at: min(1, 2 - 2 * at / (epochs * batches))
    )
    with tqdm(total=epochs * batches, desc="training", unit="step") as bar:
        for _ in range(epochs):
            # Histories of like length share a batch, which then needs little padding.
            parts = lessons[(before[lessons] + torch.rand(len(lessons))).argsort()].tensor_split(batches)
            for part in (parts[at] for at in torch.randperm(batches)):
                back = torch.arange(int(before[part].max()), 0, -1)
                past = chosen[part[:, None] - back].masked_fill(back > before[part, None], -1)
                routed, target = model(past.to(DEVICE)), chosen[part, None].to(DEVICE)
                others = torch.randperm(len(counts))[:NEGATIVES].to(DEVICE)
                right = model.interests.score(routed, model.vectors(target))
                wrong = model.interests.score(routed, model.vectors(others))
                logits = torch.cat([right, wrong.masked_fill(others == target, -math.inf)], 1)
                loss = cross_entropy(logits, torch.zeros_like(target[:, 0]))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
                bar.update()
    return model.cpu()


def empty_index(description: str, dim: int, nprobe: int | None) -> Any:
    faiss = need("faiss", "retrieval", "serving", ValueError)
    try:
        index = faiss.index_factory(dim, description, faiss.METRIC_INNER_PRODUCT)
    except RuntimeError:
        raise ValueError(f"FAISS cannot build the index {description!r}; try Flat or HNSW32") from None
    if (lists := faiss.try_extract_index_ivf(index)) is not None:
        lists.nprobe = nprobe or 1
    elif nprobe:
        raise ValueError(f"--nprobe needs an IVF index, such as IVF256,Flat, got {description!r}")
    return index


class Server:
    """Finds the best items that are not in a history. Without a known item, those are the most popular.

    Args:
        index: A description for ``faiss.index_factory``. "Flat" searches exactly; "HNSW32" scales further.
        nprobe: How many lists an IVF index searches.
    """

    def __init__(self, model: Recommender, index: str = "Flat", nprobe: int | None = None) -> None:
        self.model, self.vectors = model, normalize(model.vectors.weight.detach())
        self.index = empty_index(index, self.vectors.shape[1], nprobe)
        try:
            self.index.train(self.vectors.numpy())
            self.index.add(self.vectors.numpy())
        except RuntimeError as error:
            raise ValueError(f"FAISS cannot build the index {index!r}: {error}") from None

    def popular(self, seen: list[int], count: int) -> list[int]:
        first = torch.arange(min(count + len(seen), len(self.vectors)))
        return first[~torch.isin(first, torch.tensor(seen))][:count].tolist()

    @torch.no_grad()
    def top(self, seen: list[int], count: int, *, exact: bool = False) -> list[int]:
        """Rank by the mixture what the index finds for each interest or, if ``exact``, all items."""
        if not seen:
            return self.popular(seen, count)
        routed = self.model(torch.tensor([seen[-HISTORY:]]))
        if exact:
            found = torch.arange(len(self.vectors))
        else:
            # Twice as many as are wanted, since an item that suits two interests may lead neither's list.
            depth = min(2 * count + len(seen), len(self.vectors))
            queries = routed.capsules[routed.scores > 0]
            found = torch.from_numpy(self.index.search(queries.numpy(), depth)[1]).unique()
        found = found[~torch.isin(found, torch.tensor([-1, *seen]))]  # -1 fills a list that came short
        scores = self.model.interests.score(routed, self.vectors[found])[0]
        return found[scores.topk(min(count, len(found))).indices].tolist()


def evaluate(server: Server, histories: list[list[str]], count: int) -> dict[str, float]:
    """Return, in per cent, how well the first 80% of each history finds the new items in the rest."""
    rows = []
    for history in tqdm(histories, desc="scoring", unit="user", leave=False):
        cut = int(0.8 * len(history))
        seen, wanted = server.model.known(history[:cut]), set(history[cut:]) - set(history[:cut])
        if seen and wanted and (exact := server.top(seen, count, exact=True)):
            lists = server.top(seen, count), exact, server.popular(seen, count)
            hits = [len(wanted & {server.model.items[at] for at in found}) / len(wanted) for found in lists]
            rows.append([*hits, len(set(lists[0]) & set(exact)) / len(exact)])
    names = [f"recall at {count}, {way}" for way in ("FAISS", "exact scoring", "popularity")]
    names.append(f"share of the exact top {count} that FAISS finds")
    return {name: 100 * sum(x) / len(x) for name, x in zip(names, zip(*rows, strict=True), strict=False)}


def train_command(arguments: argparse.Namespace) -> None:
    empty_index(arguments.index, arguments.dim, arguments.nprobe)  # a mistake shows before the training
    out = arguments.out
    if not out.parent.is_dir() or out.is_dir() or out.resolve() == arguments.path.resolve():
        raise ValueError(f"--out must name a file other than the data, in a folder that exists, got {out}")
    users = read(arguments.path, arguments.user, arguments.item, arguments.time, arguments.time_format)
    histories = [users[user] for user in sorted(users) if users[user]]
    choices, items = sum(map(len, histories)), len({item for history in histories for item in history})
    print(f"{len(histories):,} users chose {items:,} items {choices:,} times.")
    torch.manual_seed(arguments.seed)
    random.Random(arguments.seed).shuffle(histories)
    held = min(len(histories) // 10, arguments.hold_out)
    model = fit(
        histories[held:], dim=arguments.dim, num_interests=arguments.interests, epochs=arguments.epochs
    )
    model.save(out)
    print(f"Saved {out}. {held:,} users were held out of training.")
    server = Server(model, arguments.index, arguments.nprobe)
    for name, value in evaluate(server, histories[:held], arguments.count).items():
        print(f"{value:5.1f}%  {name}")


def top_command(arguments: argparse.Namespace) -> None:
    model = Recommender.load(arguments.model)
    history = [clean(item) for item in arguments.items]
    seen, interests = model.known(history), []
    if seen:
        recent = torch.tensor([seen[-HISTORY:]])
        homes = model.interests.assignments(model.vectors(recent))[0].argmax(1)
        for k, share in sorted(enumerate(model(recent).scores[0].tolist()), key=lambda pair: -pair[1]):
            if share > 0:
                items = [model.items[at] for at in recent[0, homes == k]]
                interests.append({"share": round(share, 2), "items": items})
    else:
        note("The history has no known item, so these are the most popular.")
    top = [
        model.items[at] for at in Server(model, arguments.index, arguments.nprobe).top(seen, arguments.count)
    ]
    unknown = [item for item in history if item not in model.numbers]
    print(json.dumps({"top": top, "interests": interests, "unknown": unknown}, ensure_ascii=False))


def at_least(minimum: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, got {text}")
        return int(text)

    return number


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser("train", help="learn from a file, and score held-out users")
    train.add_argument("path", type=Path, help="a table of user, item and time, or a line for each user")
    train.add_argument("--out", type=Path, default=Path("recommender.pt"), help="default: recommender.pt")
    for role in ("user", "item", "time"):
        train.add_argument(f"--{role}", metavar="COLUMN", help="its name, or its number from 1")
    train.add_argument("--time-format", help="as for strptime, such as '%%d/%%m/%%Y %%H:%%M'")
    for name, default in {"interests": 4, "dim": 64, "epochs": 4}.items():
        train.add_argument(f"--{name}", type=at_least(1), default=default, help=f"default: {default}")
    train.add_argument("--hold-out", type=at_least(0), default=2000, help="the most users to score (2000)")
    train.add_argument("--seed", type=at_least(0), default=0, help="for the split and the training (0)")
    top = commands.add_parser("top", help="print a history's best items and its interests, as JSON")
    top.add_argument("model", type=Path)
    top.add_argument("items", nargs="*", metavar="ITEM")
    for command in (train, top):
        command.add_argument("--count", type=at_least(1), default=20, help="items to recommend (20)")
        command.add_argument("--index", default="Flat", help="for faiss.index_factory, such as HNSW32 (Flat)")
        command.add_argument("--nprobe", type=at_least(1), help="the lists that an IVF index searches (1)")
    arguments, rest = parser.parse_known_args(argv)
    if rest and (arguments.command == "train" or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # items that follow an option
        arguments.items += rest
    if "IVF" in arguments.index and not arguments.nprobe:
        note(
            "An IVF index searches one of its lists, and misses items in the others; --nprobe searches more."
        )
    try:
        (train_command if arguments.command == "train" else top_command)(arguments)
    except (DataError, OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
    main()
