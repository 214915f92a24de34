"""The demo: it trains as eager PyTorch does, and says what is wrong with a text or a model."""

import pytest
import torch
import transformers

from examples import corpus, demo

TEXT = "A naïve step overflows.\nA scaled step does not.\n"


def test_training_follows_eager():
    ours, eager = demo.compare(demo.parse(["--steps", "10", "--batch-size", "2", "--length", "32", "--dtype", "bf16"]))
    assert eager.held_out_loss < 4.5  # It starts near log(256) = 5.5.
    assert ours.training_loss == pytest.approx(eager.training_loss, rel=0.01)
    assert ours.held_out_loss == pytest.approx(eager.held_out_loss, rel=0.01)


def test_the_report_compares_the_runs():
    report = demo.report(demo.Run("ampc", 3, 3000, 1, 2.02, 2.97), demo.Run("eager fp32", 1, 1200, 0, 2, 3))
    assert "2.50 times the speed of eager fp32" in report
    assert "training loss differs by +1.00%, its held-out loss by -1.00%" in report


def test_held_out_text_is_not_trained_on():
    batches = corpus.make_batches(torch.arange(200), steps=500, rows=4, length=10)
    assert batches.training.shape == (500, 4, 10)
    assert batches.training.unique().tolist() == list(range(180))
    assert batches.held_out.flatten().tolist() == list(range(180, 200))


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert corpus.read_text(path) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*notes.txt: No such file"),
        (b"", "notes.txt has no text"),
        (b" \r\n", "notes.txt has no text"),
        (TEXT.encode(), "too short: it has 49 tokens, and --length 128 needs 256"),
        (TEXT.encode("latin-1"), r"notes.txt is not UTF-8 text \(see byte 4\)"),
        (TEXT.encode("utf-16"), "notes.txt is not UTF-8 text"),
        (b"\x7fELF\0\0", "notes.txt is not UTF-8 text"),
    ],
)
def test_a_bad_text_is_named(tmp_path, content, message):
    path = tmp_path / "notes.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        demo.main(["--text", str(path)])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.BertConfig(), "takes a GPT-2 checkpoint, and .* is a bert"),
        (transformers.GPT2Config(n_positions=8), "--length is 64, but .* takes 8 at most"),
        (transformers.GPT2Config(), "cannot load the model"),
    ],
)
def test_a_bad_model_is_named(tmp_path, config, message):
    config.save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match=message):
        demo.main(["--model", str(tmp_path)])
