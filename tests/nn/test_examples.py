import gzip
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import symgraph as sg

EXAMPLES = Path(__file__).parents[2] / "examples/nn"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run_example(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def test_xor_reaches_a_loss_below_1e_7(run):
    assert float(run("xor.py").split()[-1]) < 1e-7


def test_the_conv_net_reads_digits(run):
    assert float(run("digits.py", "--net", "conv", "--epochs", 3).split()[-1].rstrip("%")) > 93


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + np.array(array.shape, ">u4").tobytes()
        + array.astype("uint8").tobytes()
    )


def test_idx_files_are_read_under_their_usual_names(run, tmp_path):
    labels = np.arange(40) % 2
    images = idx(255 * np.eye(6)[labels].reshape(40, 2, 3))
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    (tmp_path / "TRAIN-LABELS.IDX1-UBYTE").write_bytes(idx(labels))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(images)
    (tmp_path / "raw/t10k-images-idx3-ubyte.gz").write_bytes(images)  # a browser has unpacked it
    arguments = "digits.py", "--data", tmp_path, "--rate", 0.1
    with pytest.raises(SystemExit, match="has no file with a name like"):
        run(*arguments)
    (tmp_path / "emnist-test-labels-idx1-ubyte").write_bytes(idx(labels))
    with sg.config.change_flags(mode="numpy"):
        assert run(*arguments).endswith("test accuracy 100.00%\n")
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(images[:-1] + b"\x01")
    with pytest.raises(SystemExit, match="differ: name a folder that holds one data set"):
        run(*arguments)
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(images[:-1])
    with pytest.raises(SystemExit, match=r"t10k-images.idx3-ubyte is not a whole IDX file"):
        run(*arguments)


def test_the_character_gru_learns_samples_and_resumes(run, tmp_path):
    (tmp_path / "text.txt").write_bytes(("\ufeff" + "caf\xe9 au lait\r\n" * 80).encode())
    arguments = "char_gru.py", "text.txt", "--size", 32, "--sample-every", 100, "--temperature", 0
    run(*arguments, "--epochs", 1)
    output = run(*arguments, "--epochs", 40)
    assert "caf\xe9 au lait\n" * 5 in output
    assert sorted(x.stem[-3:] for x in tmp_path.glob("runs/*/sample-*")) == ["005", "100", "200"]
    with pytest.raises(SystemExit, match="--encoding"):
        run(*arguments, "--encoding", "ascii")
