"""The examples of pretrained models, on tiny ones from `record_tiny_models.py`. Nothing is downloaded."""

import importlib
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import symgraph as sg
from symgraph import nn

MODELS = Path(__file__).parents[1] / "fixtures" / "tiny_models"
IDS, PRESENT = [[1, 5, 2, 7, 3], [4, 6, 0, 0, 0]], [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]]
WORDS = ["end", "a", "b", "c", "d", "e", "f", "g"]


def pictures():
    return np.sin(np.arange(2 * 3 * 40 * 33, dtype="float32") / 7).reshape(2, 3, 40, 33)


@pytest.fixture
def example(monkeypatch):
    """Imports one. The NumPy mode runs it, as other tests compile the same layers."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "pretrained")
    with sg.config.change_flags(mode="numpy"):
        yield importlib.import_module


@pytest.fixture
def run(example, monkeypatch, capsys, tmp_path):
    def run_example(name, model, *arguments):
        folder = shutil.copytree(MODELS / model, tmp_path / model, dirs_exist_ok=True)
        if model != "resnet":
            tokenizers = pytest.importorskip("tokenizers")
            tokenizer = tokenizers.Tokenizer(
                tokenizers.models.WordLevel(dict(zip(WORDS, range(8), strict=True)))
            )
            tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
            tokenizer.save(str(folder / "tokenizer.json"))
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--model", model])
        example("hub").run(example(name).main)
        return capsys.readouterr().out

    return run_example


@pytest.mark.parametrize("name", ["resnet", "bert", "gpt2"])
def test_each_model_gives_its_references_outputs(name, example, tmp_path):
    example(name).load(MODELS / name).save(tmp_path / "net")
    x, mask = pictures() if name == "resnet" else IDS, PRESENT if name == "bert" else None
    expected = nn.read_tensors(MODELS / "outputs.safetensors")[name]
    assert_allclose(nn.load(tmp_path / "net").predict(x, mask=mask), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("short", [0, 24], ids=["a whole prompt", "token by token"])
def test_generating_takes_the_likeliest_tokens_until_the_positions_end(short, run, example, monkeypatch):
    monkeypatch.setattr(example("generate"), "SHORT", short)
    tokens = [WORDS.index(word) for word in run("generate", "gpt2", "a e b", "--temperature", 0).split()]
    likeliest = example("gpt2").load(MODELS / "gpt2").predict([tokens[:-1]])[0].argmax(axis=1)
    assert len(tokens) == 9 and tokens == [1, 5, 2, *likeliest[2:]]
    with pytest.raises(SystemExit, match="the prompt has 9 tokens"):
        run("generate", "gpt2", "a " * 9)


def test_searching_finds_a_line_by_itself(run, tmp_path):
    (tmp_path / "lines.txt").write_text("a b c d\n\nf g\ne\n")
    lines = run("search", "bert", "f g", "--lines", "lines.txt").splitlines()
    assert lines[:2] == ["f g", "   1.00  f g"] and len(lines) == 4
    with pytest.raises(SystemExit, match="does not hold a BERT model"):
        run("search", "gpt2", "f g")


def test_only_control_characters_are_hidden(example):
    assert example("hub").printable("a\xa0b\u200d\x1b[0m\x9b\n") == "a\xa0b\u200d?[0m?\n"


def test_fine_tuning_learns_two_colours_and_resumes(run, example, tmp_path):
    image = pytest.importorskip("PIL.Image")
    for colour in ("red", "blue"):
        (tmp_path / "photos" / colour).mkdir(parents=True)
        for n in range(5):
            image.new("RGB", (20 + n, 20), colour).save(tmp_path / "photos" / colour / f"{n}.PNG")
    (tmp_path / "photos/red/._0.png").write_text("a file of macOS's")
    arguments = "finetune", "resnet", "photos", "--size", 16, "--last-layer", "--rate", 0.3
    run(*arguments, "--epochs", 1)
    output = run(*arguments, "--epochs", 12, "--classify", "photos/red/0.PNG")
    assert "accuracy 100.0% on 2 pictures" in output and output.endswith(": red\n")
    (saved,) = tmp_path.glob("runs/*/net.safetensors")
    net, before = nn.load(saved), example("resnet").load(MODELS / "resnet")
    assert net.classes == ["blue", "red"] and (net.conv1.W.get_value() == before.conv1.W.get_value()).all()
    (tmp_path / "photos/blue").rename(tmp_path / "photos/teal")  # which now sorts second
    with pytest.raises(SystemExit, match="the net's classes are 'blue', 'red'"):
        run(*arguments, "--epochs", 13, "--run-dir", saved.parent)
    (tmp_path / "photos/red/9.png").write_text("no picture")
    with pytest.raises(SystemExit, match=r"cannot read .*9.png"):
        run(*arguments)
