"""Models from machine learning: a loss and its gradient, in float32 unless said."""

import numpy as np

from benchmarks.workload import EXP, TANH, doubles, gaussian, gradient_of, labels, rng


def _weights(**shapes):
    return {name: gaussian(shape[0] ** -0.5, *shape) for name, shape in shapes.items()}


def _filters(**shapes):
    return {name: gaussian(np.prod(shape[1:]) ** -0.5, *shape) for name, shape in shapes.items()}


def transformer(batch=8, length=128, width=128, heads=4, words=256, layers=2):
    """A causal language model with tied embeddings."""

    def loss(ops, table, places, tokens, following, mask, gain, bias, **weights):
        def normalised(h):
            return ops.layer_norm(h, gain, bias, width)

        h = table[tokens] + places
        for n in range(layers):
            split = (normalised(h) @ weights[f"in{n}"]).reshape((batch, length, 3, heads, width // heads))
            q, k, v = (ops.permute(split[:, :, part], (0, 2, 1, 3)) for part in range(3))
            mixed = ops.permute(ops.attention(q, k, v, width // heads, mask), (0, 2, 1, 3))
            h = h + mixed.reshape((batch, length, width)) @ weights[f"out{n}"]
            h = h + ops.gelu(normalised(h) @ weights[f"up{n}"]) @ weights[f"down{n}"]
        return ops.cross_entropy(normalised(h).reshape((-1, width)) @ table.T, following) / (batch * length)

    shapes = {
        "in": (width, 3 * width),
        "out": (width, width),
        "up": (width, 4 * width),
        "down": (4 * width, width),
    }
    parameters = _weights(**{f"{name}{n}": shape for n in range(layers) for name, shape in shapes.items()})
    parameters |= {"table": gaussian(0.05, words, width), "places": gaussian(0.05, length, width)}
    data = {"tokens": rng.randint(words, size=(batch, length)), "following": labels(words, batch * length)}
    data["mask"] = np.where(np.tri(length, dtype=bool), 0, -1e9).astype("float32")
    data |= {"gain": np.ones(width, "float32"), "bias": np.zeros(width, "float32")}
    layer = 36 * width * width + 6 * length * width + heads * length * EXP + 4 * width * (TANH + 12)
    return gradient_of(loss, batch * length * (layers * layer + 3 * width * words), parameters, data)


def resnet(batch=32, side=32):
    """A stem and two residual blocks with batch normalisation. The second halves the image."""

    def loss(ops, stem, a1, a2, b1, b2, shortcut, head, images, classes):
        h = ops.relu(ops.batch_norm(ops.correlate(images, stem, 1)))
        for first, second, stride in ((a1, a2, 1), (b1, b2, 2)):
            inner = ops.relu(ops.batch_norm(ops.correlate(h, first, 1, stride)))
            kept = h if stride == 1 else ops.batch_norm(ops.correlate(h, shortcut, 0, stride))
            h = ops.relu(kept + ops.batch_norm(ops.correlate(inner, second, 1)))
        return ops.cross_entropy(h.mean(axis=(2, 3)) @ head, classes) / batch

    parameters = _filters(stem=(32, 3, 3, 3), a1=(32, 32, 3, 3), a2=(32, 32, 3, 3))
    parameters |= _filters(b1=(64, 32, 3, 3), b2=(64, 64, 3, 3), shortcut=(64, 32, 1, 1))
    pixel = 2 * 32 * 27 + 6 * 32 * 32 * 9 + 3 * (64 * 32 * 10 + 64 * 64 * 9) / 4
    data = {"images": gaussian(1, batch, 3, side, side), "classes": labels(10, batch)}
    return gradient_of(loss, batch * side * side * pixel, parameters | _weights(head=(64, 10)), data)


def depthwise(batch=16, side=28, narrow=24, wide=96):
    """MobileNet's block: widen, filter each channel alone, and narrow."""

    def loss(ops, widen, spatial, project, images):
        h = ops.relu(ops.correlate(images, widen))
        h = ops.relu(ops.correlate(h, spatial, 1, groups=wide))
        return ((ops.correlate(h, project) - images) ** 2).mean()

    parameters = _filters(widen=(wide, narrow, 1, 1), spatial=(wide, 1, 3, 3), project=(narrow, wide, 1, 1))
    operations = batch * side * side * wide * (5 * narrow + 27 + 4)
    return gradient_of(loss, operations, parameters, {"images": gaussian(1, batch, narrow, side, side)})


def lstm(length=35, batch=20, features=100, width=256):
    def loss(ops, W, U, x, start):
        return (ops.lstm(x, start, W, U, width) ** 2).mean()

    operations = length * batch * width * (8 * features + 12 * width + 5 * TANH + 20)
    data = {"x": gaussian(1, length, batch, features), "start": gaussian(1, batch, width)}
    parameters = _weights(W=(features, 4 * width), U=(width, 4 * width))
    return gradient_of(loss, operations, parameters, data, loops=True)


def messages(nodes=10_000, edges=100_000, width=32):
    """Two rounds of gated messages along a graph's edges."""

    def loss(ops, first, second, h, senders, receivers):
        for weights in (first, second):
            h = h @ weights
            sent = h[senders]
            gate = ops.sigmoid((sent * h[receivers]).sum(axis=1, keepdims=True))
            h = ops.tanh(0.1 * ops.add_at(ops.zeros_like(h), receivers, gate * sent))
        return (h**2).mean()

    data = {name: rng.randint(nodes, size=edges) for name in ("senders", "receivers")}
    data["h"] = gaussian(1, nodes, width)
    operations = nodes * width * (5 * width + 2 * TANH) + 2 * edges * width * 6
    return gradient_of(loss, operations, _weights(first=(width, width), second=(width, width)), data)


def big_products(n=1024):
    """Two large linear layers, in float64."""

    def loss(ops, first, second, x):
        return (ops.tanh(x @ first @ second) ** 2).mean()

    parameters = {name: doubles(n**-0.5, n, n) for name in ("first", "second")}
    return gradient_of(loss, 5 * n**3, parameters, {"x": doubles(1, n, n)})


def kernel_sums(n=4000):
    """Regression on Gaussian bumps in three dimensions."""

    def loss(ops, centres, heights, x, y):
        bumps = ops.exp(-((x[:, None] - centres) ** 2).sum(axis=2))
        return ((bumps @ heights - y) ** 2).mean()

    parameters = {"centres": gaussian(1, n, 3), "heights": gaussian(0.01, n)}
    return gradient_of(loss, n * n * (13 + EXP), parameters, {"x": gaussian(1, n, 3), "y": gaussian(1, n)})


def sliced_transport(n=4000, d=8, lines=50):
    """The sliced Wasserstein distance between two clouds."""

    def loss(ops, moving, fixed, directions):
        return ((ops.sort_columns(moving @ directions) - ops.sort_columns(fixed @ directions)) ** 2).mean()

    data = {"fixed": gaussian(1, n, d), "directions": gaussian(1, d, lines)}
    return gradient_of(loss, n * lines * (3 * d + 4 * np.log2(n)), {"moving": gaussian(1, n, d)}, data)


def autoencoder(batch=100, pixels=784, hidden=400, latent=20):
    """A variational autoencoder's bound, for given noise."""

    def loss(ops, encode, to_mean, to_spread, decode, to_pixels, x, noise):
        h = ops.relu(x @ encode)
        mean, log_variance = h @ to_mean, h @ to_spread
        logits = ops.relu((mean + ops.exp(log_variance / 2) * noise) @ decode) @ to_pixels
        divergence = (mean**2 + ops.exp(log_variance) - log_variance - 1).sum() / 2
        return ((ops.softplus(logits) - x * logits).sum() + divergence) / batch

    parameters = _weights(encode=(pixels, hidden), to_mean=(hidden, latent), to_spread=(hidden, latent))
    parameters |= _weights(decode=(latent, hidden), to_pixels=(hidden, pixels))
    data = {"x": rng.random((batch, pixels)).astype("float32"), "noise": gaussian(1, batch, latent)}
    return gradient_of(
        loss, batch * (hidden * (5 * pixels + 9 * latent) + pixels * 3 * EXP), parameters, data
    )


def contrastive(batch=1000, features=96, width=48):
    """The symmetric InfoNCE loss between two views of each item."""

    def loss(ops, left, right, log_scale, x, y):
        def unit(z):
            return z / ops.sqrt((z**2).sum(axis=1, keepdims=True))

        scores = ops.exp(log_scale) * (unit(x @ left) @ unit(y @ right).T)
        return (ops.logsumexp(scores) + ops.logsumexp(scores.T) - 2 * scores.diagonal()).mean()

    parameters = _weights(left=(features, width), right=(features, width))
    parameters["log_scale"] = np.array(2, "float32")
    operations = batch * (4 * features * width + batch * (3 * width + 2 * EXP + 8))
    return gradient_of(loss, operations, parameters, {name: gaussian(1, batch, features) for name in "xy"})


def coupling_flow(n=4096, half=3, hidden=24, layers=4):
    """The likelihood under a normalising flow of affine couplings."""

    def loss(ops, x, **weights):
        kept, moved, log_volume = x[:, :half], x[:, half:], 0
        for k in range(layers):
            both = ops.tanh(kept @ weights[f"in{k}"]) @ weights[f"out{k}"]
            log_scale = ops.tanh(both[:, :half])
            kept, moved = moved * ops.exp(log_scale) + both[:, half:], kept
            log_volume = log_volume + log_scale.sum(axis=1)
        return ((ops.concatenate([kept, moved], 1) ** 2).sum(axis=1) / 2 - log_volume).mean()

    shapes = {"in": (half, hidden), "out": (hidden, 2 * half)}
    parameters = _weights(**{f"{name}{k}": shape for k in range(layers) for name, shape in shapes.items()})
    operations = n * layers * (hidden * (9 * half + TANH + 2) + half * (TANH + EXP + 6))
    return gradient_of(loss, operations, parameters, {"x": gaussian(1, n, 2 * half)})


def recommender(people=6000, films=4000, ratings=200_000, rank=12):
    """Matrix factorisation with biases, over the ratings that are known."""

    def loss(ops, tastes, traits, moods, merits, who, what, stars):
        guess = (tastes[who] * traits[what]).sum(axis=1) + moods[who] + merits[what]
        return ((guess - stars) ** 2).sum() + 0.1 * ((tastes**2).sum() + (traits**2).sum())

    parameters = {"tastes": gaussian(0.3, people, rank), "traits": gaussian(0.3, films, rank)}
    parameters |= {"moods": gaussian(0.3, people), "merits": gaussian(0.3, films)}
    data = {"who": rng.randint(people, size=ratings), "what": rng.randint(films, size=ratings)}
    return gradient_of(loss, ratings * (3 * rank + 6), parameters, data | {"stars": gaussian(1, ratings)})


def denoiser(batch=4, side=96):
    """Three convolutions with few channels, on large grey images."""

    def loss(ops, wide, middle, last, noisy, clean):
        h = ops.relu(ops.correlate(ops.relu(ops.correlate(noisy, wide, 3)), middle, 1))
        return ops.abs(noisy + ops.correlate(h, last, 2) - clean).mean()

    parameters = _filters(wide=(12, 1, 7, 7), middle=(12, 12, 3, 3), last=(1, 12, 5, 5))
    data = {name: gaussian(1, batch, 1, side, side) for name in ("noisy", "clean")}
    return gradient_of(loss, batch * side * side * 12 * (2 * 49 + 3 * 108 + 3 * 25), parameters, data)


def tensor_factors(sides=(90, 70, 50), rank=10):
    """A canonical polyadic decomposition of a tensor with missing entries."""

    def loss(ops, a, b, c, seen, is_known):
        return (is_known * (ops.einsum("ir,jr,kr->ijk", a, b, c) - seen) ** 2).sum()

    parameters = {name: gaussian(0.5, side, rank) for name, side in zip("abc", sides, strict=True)}
    data = {"seen": gaussian(1, *sides), "is_known": (rng.random(sides) < 0.7).astype("float32")}
    return gradient_of(loss, np.prod(sides) * (3 * rank + 4), parameters, data)
