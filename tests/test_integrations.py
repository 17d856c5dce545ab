"""The examples that put the layers in other libraries' stacks."""

import gzip
import os

import pytest
import torch

from tests.conftest import ROOT

EXAMPLES = ROOT / "examples"


def example(name, package):
    pytest.importorskip(package, reason=f"needs {package}: pip install '.[integrations]'")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return __import__(name)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::somcaps.datasets.SampleWarning")
def test_lightning_trains_in_bfloat16_and_its_checkpoint_holds_the_map(tmp_path, monkeypatch):
    module = example("lightning_bf16", "lightning")
    monkeypatch.chdir(tmp_path)
    model, types = module.Digits(), set()
    router, start = model.head.routing, model.head.routing.parents.clone()
    model.features[0].register_forward_hook(lambda _, inputs, output: types.add(output.dtype))
    with monkeypatch.context() as patch:
        patch.setattr(module, "Digits", lambda: model)
        trainer = module.main()

    assert trainer.callback_metrics["accuracy"] > 0.85
    assert (types, router.parents.dtype) == ({torch.bfloat16}, torch.float32)
    assert not torch.equal(router.parents, start)
    # Each of the 64 votes of each training digit moved the map once, and no test digit did.
    assert (router.win_counts.sum(), router.skipped_updates) == (64 * 4000, 0)

    trainer.save_checkpoint("digits.ckpt")
    loaded = module.Digits.load_from_checkpoint("digits.ckpt", map_location="cpu", weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_ecg_example_reads_a_table_and_both_nets_learn(tmp_path):
    ecg, labels = example("ecg", "numpy"), torch.arange(100) % 5
    waves = torch.sin((1 + labels[:, None]) * torch.linspace(0, 6, 140)) + 0.3 * torch.randn(100, 140)
    rows = [
        "\t".join(map(str, [label + 1, *wave]))
        for label, wave in zip(labels.tolist(), waves.tolist(), strict=True)
    ]
    (tmp_path / "beats.tsv.gz").write_bytes(gzip.compress("\r\n".join(rows).encode("utf-8-sig")))
    data = ecg.read(tmp_path / "beats.tsv.gz")
    torch.testing.assert_close(data, (waves[:, None], labels))
    results = ecg.run(
        [x[:60] for x in data],
        [x[60:] for x in data],
        rates=dict.fromkeys(ecg.MODELS, (1e-9, 1e-2)),
        steps=20,
        batch=16,
        seeds=1,
    )
    assert [scores[0] > 0.9 for scores in results.values()] == [True, True]  # only at the rate that learns

    (tmp_path / "short.tsv").write_text("1\t0.5\n", encoding="utf-8")
    with pytest.raises(ValueError, match=r"short\.tsv: each row must hold a label from 1 to 5 and 140"):
        ecg.read(tmp_path / "short.tsv")


@pytest.mark.parametrize(("encoding", "end"), [("latin-1", "\n"), ("utf-8-sig", "\r\n")])
def test_the_trec_example_reads_the_published_form_and_a_resaved_one(tmp_path, encoding, end):
    trec, path = example("trec", "torch"), tmp_path / "questions.label"
    path.write_bytes(f"NUM:dist How far is Malmö ?{end}{end}ABBR:exp What is NASA ?{end}".encode(encoding))
    questions, labels = trec.read(path)
    assert (questions, labels.tolist()) == (["How far is Malmö ?", "What is NASA ?"], [5, 0])
    path.write_text("NUM:dist How far ?\nWho was Galileo ?", encoding="utf-8")
    with pytest.raises(ValueError, match="line 2: expected 'COARSE:fine question', got 'Who was"):
        trec.read(path)


def test_every_trec_head_learns_and_ignores_padding():
    trec, labels = example("trec", "torch"), torch.arange(120) % 6
    tokens, mask = torch.randn(120, 5, 12), torch.arange(5) < torch.randint(1, 6, (120, 1))
    tokens[..., :6] += 4 * torch.eye(6)[labels, None]
    train, test = zip(*[x.split(90) for x in (tokens, mask, labels)], strict=True)
    results = trec.run(train, test, rates=dict.fromkeys(trec.HEADS, (1e-1,)), steps=30, seeds=1)
    assert [scores[0] > 0.9 for scores in results.values()] == [True] * 3
    for head in (build(12).eval() for build in trec.HEADS.values()):
        short = head(tokens[:, :2], mask[:, :2])
        torch.testing.assert_close(head(tokens, mask & (torch.arange(5) < 2)), short, atol=1e-4, rtol=1e-4)


def test_a_questions_tokens_do_not_depend_on_the_others():
    if os.environ.get("SOMCAPS_TEST_DOWNLOADS") != "1":
        pytest.skip("downloads a pretrained encoder: set SOMCAPS_TEST_DOWNLOADS=1")
    trec, questions = (
        example("trec", "transformers"),
        ["How far is it from Denver to Aspen ?", "Who was Galileo ?"],
    )
    (tokens, mask), (alone, _) = trec.encode(questions), trec.encode(questions[1:])
    assert mask.sum(1).tolist() == [11, 6]
    torch.testing.assert_close(tokens[1, mask[1]], alone[0], atol=1e-4, rtol=1e-4)
