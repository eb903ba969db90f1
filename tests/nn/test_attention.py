import numpy as np
import pytest
from numpy.testing import assert_allclose

import symgraph as sg
from symgraph import nn


def language_model():
    twice = nn.MultiHeadAttention(4, 2, causal=True)
    return nn.Sequential([nn.Embedding(9, 4), nn.PositionEmbedding(8, 4), twice, twice], seed=0)


def test_padded_prompts_go_on_as_each_would_alone_and_no_length_compiles_anew(rng):
    net, cache, tokens = language_model(), nn.KeyValueCache(8, rows=2), rng.integers(9, size=(2, 8))
    mask = np.arange(8) >= np.array([[0], [2]])
    found = [net.predict(tokens[:, :3], mask=mask[:, :3], cache=cache, mode="numpy")]
    found += [net.predict(tokens[:, part], cache=cache) for part in ([3], [4, 5], [6])]
    with pytest.raises(ValueError, match="the cache is full: it has room for 8 steps"):
        net.predict(tokens[:, :2], cache=cache)
    found = np.concatenate([*found, net.predict(tokens[:, 7:], cache=cache)], axis=1)
    for row, present in enumerate(mask):
        assert_allclose(found[row, present], net.predict([tokens[row, present]], mode="numpy")[0], atol=1e-5)
    assert cache.length == 8
    cache.reset()
    assert_allclose(
        net.predict(tokens[:, :5], cache=cache), net.predict(tokens, mode="numpy")[:, :5], atol=1e-5
    )
    assert sum(run.stats.variants for _, run, _ in cache._predictors.values() if run.mode != "numpy") == 1


def test_a_cache_is_refused_where_it_would_give_other_numbers():
    x, cache = np.ones((1, 2, 4)), nn.KeyValueCache(8)
    mixers = (
        nn.MultiHeadAttention(4, 2),
        nn.Conv1D(4, 4, 2),
        nn.GRU(4, 4),
        nn.GroupNorm(2, 4),
        nn.GlobalAvgPool1D(),
    )
    with sg.config.change_flags(mode="numpy"):
        for layer in mixers:
            with pytest.raises(ValueError, match="needs the whole sequence"):
                layer.predict(x, cache=nn.KeyValueCache(8))
        first, second = (nn.MultiHeadAttention(4, 2, causal=True) for _ in range(2))
        with pytest.raises(ValueError, match="rows=1, but X has 2 rows"):
            first.predict(np.ones((2, 2, 4)), cache=cache)
        second.predict(x, cache=cache)
        cache.reset()
        with pytest.raises(ValueError, match="the cache serves"):
            first.predict(x, cache=cache)


def test_a_sequence_beyond_the_position_table_is_refused():
    with pytest.raises(IndexError, match="at most 8 steps"):
        language_model().predict(np.zeros((1, 9), int), mode="numpy")


def test_the_check_takes_a_layer_with_two_inputs():
    nn.check_layer(nn.MultiHeadAttention(2, 1, memory_size=3), mode="numpy")

    class Leaky(nn.Layer):
        def forward(self, x, context):
            return {"sum": x["a"] + x["b"], "wrong": sg.gradient.grad_scale(x["b"], 2)}

    with pytest.raises(AssertionError, match=r"the gradient in the input\['b'\]"):
        nn.check_layer(Leaky(), {"a": np.ones((2, 3)), "b": np.ones((2, 3))}, mode="numpy")


def test_masks_for_each_query_and_each_head(rng):
    layer, x = nn.MultiHeadAttention(4, 2, seed=0), rng.normal(size=(2, 3, 4))
    causal, earlier = nn.MultiHeadAttention(4, 2, causal=True, seed=0), np.tri(3, dtype=bool)
    with sg.config.change_flags(mode="numpy"):
        for mask in (earlier[None], np.broadcast_to(earlier, (2, 2, 3, 3))):
            assert_allclose(layer(x, mask=mask).eval(), causal.predict(x), atol=1e-6)
    with pytest.raises(TypeError, match="booleans or integers"):
        layer(x, mask=np.ones((2, 3)))
