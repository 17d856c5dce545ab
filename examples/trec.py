"""Sort questions with tied votes on a frozen text encoder, and compare them with heads without capsules.

    python examples/trec.py train_5500.label TREC_10.label

The questions were labelled by Li and Roth (2002): https://cogcomp.seas.upenn.edu/Data/QA/QC/
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from tuning import compare

from somcaps import CapsuleLayer, PerSampleSOMRouting, ScoreScale, TiedVotes

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSES, DIM = ("ABBR", "DESC", "ENTY", "HUM", "LOC", "NUM"), 16


def read(path: Path) -> tuple[list[str], Tensor]:
    """Return the questions and coarse labels of a file whose lines start with ``COARSE:fine``."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = path.read_text(encoding="latin-1")  # as published
    questions, labels = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if words := line.split(maxsplit=1):
            coarse = words[0].partition(":")[0]
            if coarse not in CLASSES or len(words) < 2:
                raise ValueError(f"{path}, line {number}: expected 'COARSE:fine question', got {line[:40]!r}")
            questions.append(words[1].strip())
            labels.append(CLASSES.index(coarse))
    if not questions:
        raise ValueError(f"{path}: holds no questions")
    return questions, torch.tensor(labels)


@torch.no_grad()
def encode(questions: list[str], name: str = ENCODER) -> tuple[Tensor, Tensor]:
    """Return the tokens ``(N, T, width)``, and a mask ``(N, T)`` that is False on padding."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    batch = tokenizer(questions, padding=True, truncation=True, max_length=24, return_tensors="pt")
    mask = batch["attention_mask"].bool()
    tokens, lengths = torch.zeros(*mask.shape, model.config.hidden_size), mask.sum(1)
    for size in lengths.unique():  # questions of one length need no padding
        same = lengths == size
        tokens[same, :size] = model(**{key: x[same, :size] for key, x in batch.items()}).last_hidden_state
    return tokens, mask


class CapsuleHead(nn.Module):
    """Each token is a child. Words move about, so all of them vote by the same matrices."""

    def __init__(self, width: int) -> None:
        super().__init__()
        routing = PerSampleSOMRouting(len(CLASSES), DIM, reduction="mean")
        self.capsules, self.scale = CapsuleLayer(TiedVotes(width, len(CLASSES), DIM), routing), ScoreScale()

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.scale(self.capsules(tokens, mask).scores)


class MeanHead(nn.Linear):
    def __init__(self, width: int) -> None:
        super().__init__(width, len(CLASSES))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return super().forward((mask[:, None].float() @ tokens)[:, 0] / mask.sum(1, keepdim=True))


class AttentionHead(nn.Module):
    """Attention pooling and one hidden layer, with about as many weights as the capsules."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = len(CLASSES) * DIM
        self.query = nn.Linear(width, 1)
        self.layers = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, len(CLASSES)))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        attention = self.query(tokens).masked_fill(~mask[..., None], -torch.inf).softmax(1)
        return self.layers((attention.mT @ tokens)[:, 0])


HEADS = {"tied votes, SOM": CapsuleHead, "linear on the mean": MeanHead, "attention pooling": AttentionHead}
# Four rates each, around that head's best on validation.
RATES = dict.fromkeys(HEADS, (1e-2, 3e-2, 1e-1, 3e-1)) | {"tied votes, SOM": (1e-3, 3e-3, 1e-2, 3e-2)}


def run(train: list[Tensor], test: list[Tensor], **settings: object) -> dict[str, list[float]]:
    heads = {name: partial(head, train[0].shape[2]) for name, head in HEADS.items()}
    usual = {"rates": RATES, "steps": 600, "batch": 64, "seeds": 3}
    return compare(heads, train, test, **usual | settings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--encoder", default=ENCODER, help="a name on the Hugging Face Hub, or a folder")
    arguments = parser.parse_args()
    try:
        splits = read(arguments.train), read(arguments.test)
        train, test = ([*encode(questions, arguments.encoder), labels] for questions, labels in splits)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print("Test accuracy:")
    run(train, test)
