"""The novelty benchmark keeps its classes apart, tunes each score alike, and runs on made-up images."""

import pytest
import torch

from somcaps.datasets import Dataset, Split

pytest.importorskip("sklearn")

from benchmarks import _runs, novelty


def made_up(seed):
    """Return noise whose first pixel is the label."""
    images = torch.randint(256, (360, 1, 12, 12), generator=torch.Generator().manual_seed(seed)).byte()
    images[:, 0, 0, 0] = labels = torch.arange(360) % 10
    train, test = Split(images[:300], labels[:300]), Split(images[300:], labels[300:])
    return Dataset("made up", train, test, tuple("0123456789"), "", is_sample=False, canonical=False)


def test_no_image_or_novel_class_is_in_two_groups():
    classes = torch.tensor([7, 2, 9, 0, 4, 5, 1, 8, 3, 6])
    groups = novelty.groups(made_up(0), made_up(1), classes)
    found = [set(split.images[:, 0, 0, 0].tolist()) for split in groups.values()]
    known = {7, 2, 9, 0, 4, 5}
    assert found == [known, known, {1, 8}, known, {3, 6}, set(range(10))]
    assert classes[groups["train"].labels].tolist() == groups["train"].images[:, 0, 0, 0].tolist()
    images = torch.cat([split.images for split in groups.values()])
    assert len(images.unique(dim=0)) == len(images)


def test_each_class_is_new_once():
    new = torch.cat([novelty.order(fold)[-2:] for fold in range(novelty.FOLDS)])
    assert sorted(new.tolist()) == list(range(10))


def test_each_score_has_as_many_tries():
    assert {len(each.settings) for name, each in novelty.methods().items() if "not tuned" not in name} == {6}


@pytest.mark.parametrize("name", list(novelty.methods())[:3])
@pytest.mark.filterwarnings("ignore:The column")
def test_each_score_is_high_for_what_is_novel(name, monkeypatch):
    monkeypatch.setattr(novelty, "LATTICE", (2, 2))
    noise = 0.1 * torch.randn(6, 60, 3, generator=torch.Generator().manual_seed(0))
    seen = dict(zip(("train", "validation", "test"), noise[:3] + torch.tensor([5, 0, 0]), strict=True))
    seen |= {"validation, novel": noise[3] + 1, "new classes": noise[4] + 1, "other data": seen["test"]}
    found = novelty.judge(novelty.methods()[name], seen, 0)
    assert (found["new classes"], found["other data"]) == (100, 50)


@pytest.mark.slow
def test_it_runs_and_resumes(tmp_path, monkeypatch):
    few = {name: each._replace(settings=each.settings[:1]) for name, each in novelty.methods().items()}
    for name, value in {"FOLDS": 2, "STEPS": 2, "LATTICE": (2, 2), "methods": lambda: few}.items():
        monkeypatch.setattr(novelty, name, value)
    arguments = made_up(0), made_up(1), tmp_path / "runs.jsonl"
    text = novelty.run_all(*arguments)
    assert len(_runs.kept(arguments[2])) == 4
    assert text.count("±") == 4 * len(few)

    monkeypatch.setattr(novelty, "measure", lambda *args: pytest.fail("measured again"))
    assert novelty.run_all(*arguments) == text
