"""The benchmark of interests ranks and counts rightly, treats its peers fairly, and runs on made-up users."""

import math

import numpy as np
import pytest
import torch

from benchmarks.interests import data, encoders, quality, report, training
from tests.contract.support import assert_near


def test_recall_and_ndcg_pass_over_the_history_and_the_padding():
    # Low numbers rank first. The user has seen 1 to 8, so 9 leads the list and 40 is 32nd.
    found = training.measure(lambda batch: -torch.arange(70.0)[None], [[*range(1, 9), 9, 40]])
    ideal = 1 + 1 / math.log2(3)
    assert found[0].tolist() == pytest.approx([0.5, 1 / ideal, 1, (1 + 1 / math.log2(33)) / ideal])


def test_a_shared_account_keeps_each_users_items_in_order():
    [account] = data.share_accounts([[3, 1, 2]], [[2, 1, 2, 3]], np.random.default_rng(0))
    assert ([x for x in account if x <= 3], [x for x in account if x > 3]) == ([3, 1, 2], [5, 4, 5, 6])


@pytest.mark.parametrize("mixture", [False, True])
def test_the_quick_loss_is_cross_entropy(mixture):
    queries, target, others = (torch.randn(*x, 5).double().requires_grad_() for x in [(3, 4), (3,), (7,)])
    shares = torch.rand(3, 4).double().softmax(1) if mixture else None
    logits = queries @ torch.cat([target[:, None], others.expand(3, -1, -1)], 1).mT
    if mixture:
        logits = (logits + shares.log()[..., None]).logsumexp(1)
    else:
        logits = logits[torch.arange(3), logits[..., 0].argmax(1)]
    pair = (
        training.losses(shares, queries, target, others, torch.ones(7).double()),
        -logits.log_softmax(1)[:, 0],
    )
    assert_near(*[(loss, torch.autograd.grad(loss.sum(), [queries, target, others])) for loss in pair])


def test_each_method_has_as_many_tries():
    assert {len(method.tries) for method in encoders.METHODS.values()} == {3}


def test_comirec_dr_is_initialised_and_our_quick_form_of_it_is_the_packages():
    pytest.importorskip("torch_rechub")
    quick, packaged = encoders.Rechub("ComiRec-DR", 1, ours=False), encoders.rechub_layer("ComiRec-DR")
    assert (packaged.w - torch.eye(encoders.DIM).repeat(encoders.QUERIES, 1)).abs().max() < 0.5
    packaged.w.data.copy_(quick.layer.w)
    history = torch.randn(2, data.HISTORY, encoders.DIM)
    assert_near(quick.capsules(history), packaged(history.flip(1), torch.ones(2, data.HISTORY)), 1e-4)


def test_a_study_beats_popularity_resumes_and_fills_the_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(quality, "STEPS", 3), monkeypatch.setattr(quality, "TUNING_STEPS", 1)
    monkeypatch.setattr(training, "PAIR_EPOCHS", 15)
    users = [(1 + 10 * (user % 8) + torch.randperm(10)[:5]).tolist() for user in range(100)]
    study = quality.Study(
        "toys", data.Data(81, users[:60], users[60:80], users[80:]), tmp_path / "r", tmp_path
    )
    methods = [quality.POPULARITY, encoders.MEAN, encoders.OURS]
    for method in methods:
        study.run(method, (0, 1))
    results = quality.read(study.path)
    popular, _, ours = (results["toys"][method]["test"]["0"]["recall@20"] for method in methods)
    assert ours > popular + 30
    monkeypatch.setattr(quality, "train", None)
    study.run(encoders.OURS, (0, 1))
    assert quality.read(study.path) == results
    tables = report.quality_tables(results)
    assert [line.split(" | ")[0][2:] for line in tables["recall-at-50"].splitlines()[2:]] == methods


def test_a_lead_is_taken_user_by_user():
    ours, other = ({"test": {"0": {"users": quality.pack(torch.tensor(x))}}} for x in ([1, 0.5], [0.5, 0.5]))
    assert report.lead(ours, other) == "+25.00 (-24.00 to 74.00)"
