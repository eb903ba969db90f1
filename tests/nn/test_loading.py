"""`load_weights` on foreign files and on parts of ours. `test_torch_layers.py` has the layouts."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

from symgraph import nn
from symgraph.nn.storage import values_of

W = np.arange(6, dtype="float32").reshape(3, 2) - 2.5
STATE = {"0.weight": W, "0.bias": np.ones(3), "2.weight": W.T.astype("float16", order="C")}


def new_net():
    return nn.Sequential([nn.Dense(2, 3), nn.Dropout(), nn.Dense(3, 2, bias=False, name="head")], seed=0)


def write_raw(path, dtype, shape, data):
    header = json.dumps({"weight": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return path


def write_shards(folder, **places):
    folder.mkdir(exist_ok=True)
    save_file({"0.weight": W}, folder / "a.safetensors")
    save_file({name: STATE[name] for name in ("0.bias", "2.weight")}, folder / "b.safetensors")
    listed = {"0.weight": "a.safetensors", "0.bias": "b.safetensors", "2.weight": "b.safetensors"} | places
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    return folder


def assert_refused(net, match, *arguments, **options):
    before = values_of(net.variables())
    with pytest.raises(ValueError, match=match):
        net.load_weights(*arguments, **options)
    np.testing.assert_equal(values_of(net.variables()), before)


def test_a_file_an_index_and_their_folders_fill_the_net(tmp_path):
    save_file(STATE, tmp_path / "any.safetensors")
    shards = write_shards(tmp_path / "shards")
    for path in (tmp_path / "any.safetensors", tmp_path, shards, shards / "model.safetensors.index.json"):
        net = new_net()
        assert net.load_weights(str(path), layout="torch") == ([], [])
        assert_array_equal(net[0].W.get_value(), W.T, strict=True)
        assert_array_equal(net[2].W.get_value(), W, strict=True)


def test_bfloat16_is_read_exactly(tmp_path):
    bits = np.array([0x3F80, 0xC020, 0x0001, 0x7F80], "<u2")
    layer = nn.Embedding(2, 2)
    layer.load_weights(write_raw(tmp_path / "w", "BF16", [2, 2], bits.tobytes()), layout="torch")
    assert layer.W.get_value().tolist() == [[1, -2.5], [2.0**-133, np.inf]]


@pytest.mark.parametrize(
    "rename",
    [
        {"model.fc": "layers.2", "model": "", "running": None},
        {"model.fc.weight": "layers.2.W", "model.": "layers.", "model.fc.running": None},
        {"model.fc": "head", "model.0": "dense_1", "model.fc.running": None},
        lambda name: None if "running" in name else name[6:].replace("fc", "2"),
    ],
)
def test_renaming(rename):
    net = new_net()
    tensors = {"model.0.weight": W, "model.fc.weight": W.T, "model.fc.running": W, "model.fc2.weight": W}
    left = net.load_weights(tensors, strict=False, layout="torch", rename=rename)
    assert (left.missing, left.unused) == (["layers.0.b"], ["model.fc2.weight"])
    assert_array_equal(net[2].W.get_value(), W)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (
            {"2.weight": W},
            {"strict": False},
            r"2.weight in the dict has the shape \(3, 2\), but for layers.2.W",
        ),
        ({"2.weight": W.T.astype("int8")}, {}, "is int8, but layers.2.W is float32"),
        ({"head.weight": W.T}, {}, "2.weight and head.weight in the dict would each fill layers.2.W"),
        ({"extra": W}, {}, "no place for extra"),
        ({}, {"rename": {"bias": None}}, "it lacks layers.0.b"),
        ({}, {"layout": None, "strict": False}, 'pass layout="torch"'),
        ({}, {"layout": "keras"}, "layout must be"),
    ],
)
def test_a_misfit_changes_nothing(changes, options, message):
    assert_refused(new_net(), message, STATE | changes, **{"layout": "torch"} | options)


def test_half_of_an_lstms_bias_is_refused():
    assert_refused(nn.LSTM(1, 1), "a sum of 2", {"bias_ih_l0": np.ones(4)}, strict=False, layout="torch")


@pytest.mark.parametrize(
    "shard", ["../a.safetensors", "..\\a.safetensors", "C:a.safetensors", "..", "", 3, None]
)
def test_a_shard_must_be_in_the_folder_of_its_index(shard, tmp_path):
    save_file({"0.weight": W}, tmp_path / "a.safetensors")
    shard = str(tmp_path / "a.safetensors") if shard is None else shard
    folder = write_shards(tmp_path / "model", **{"0.weight": shard})
    assert_refused(new_net(), "not a file in its own folder", folder, layout="torch")


def test_damaged_files_get_a_clear_error(tmp_path):
    net, folder = new_net(), write_shards(tmp_path, extra="a.safetensors")
    assert_refused(net, "says that a.safetensors holds extra", folder, layout="torch")
    whole = (folder / "b.safetensors").read_bytes()
    for data in (whole[:-1], whole[:20], b"", b"PK\x03\x04" + whole):
        (write_shards(folder) / "b.safetensors").write_bytes(data)
        assert_refused(
            net, "b.safetensors is truncated, or is not a safetensors file", folder, layout="torch"
        )
    for text in ("{", "[]", '{"weight_map": 1}'):
        (folder / "model.safetensors.index.json").write_text(text)
        assert_refused(net, "is not an index of shards", folder)
    (folder / "model.safetensors.index.json").unlink()
    assert_refused(net, "holds a.safetensors, b.safetensors: name one", folder)
    assert_refused(net, "F8_E4M3", write_raw(tmp_path / "w", "F8_E4M3", [1], b"\0"))
    (tmp_path / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match="holds no safetensors file"):
        net.load_weights(tmp_path / "empty")


def test_a_part_of_our_own_file_keeps_the_columns_but_not_the_classes(tmp_path):
    saved = new_net()
    saved.input_columns, saved.classes = ["a", "b"], ["no", "yes"]
    saved.save(tmp_path / "net")
    net = nn.Sequential([nn.Dense(2, 3), nn.Dropout(), nn.Dense(3, 5)])
    assert net.load_weights(tmp_path / "net", strict=False, rename={"layers.2": None}).unused == []
    assert_array_equal(net[0].W.get_value(), saved[0].W.get_value())
    assert (list(net.input_columns), net.classes) == (["a", "b"], None)
    net = nn.Sequential([nn.Dense(2, 3), nn.Dropout()])
    assert net.load_weights(tmp_path / "net", rename={"layers.2": None}) == ([], [])
    assert net.classes is None
    assert_refused(net, "not in the layout", tmp_path / "net", layout="torch")


@pytest.mark.parametrize(
    ("value", "problem"), [(np.nan, "holds NaN"), (1e300, "too large for W, of float32")]
)
def test_a_number_that_no_weight_can_hold_changes_nothing(value, problem):
    net = nn.Dense(2, 1)
    with pytest.raises(ValueError, match=problem):
        net.load_weights({"bias": np.ones(1), "weight": np.array([[1, value]])}, layout="torch")
    assert net.b.get_value() == 0
