"""Models from physics, geometry and imaging: a loss and its gradient."""

import numpy as np

from benchmarks.workload import DIVIDE, EXP, LOG, TANH, doubles, gaussian, gradient_of, rng


def bundle(cameras=50, landmarks=8000, sightings=30_000):
    """Reprojection errors, in float64. A camera is a rotation vector, a place, a focal length and a lens."""

    def loss(ops, poses, places, camera, landmark, pixels):
        def dot(a, b):
            return (a * b).sum(axis=1, keepdims=True)

        pose = poses[camera]
        ray, angle = places[landmark] - pose[:, 3:6], ops.sqrt(dot(pose[:, :3], pose[:, :3]))
        axis = pose[:, :3] / angle
        (a, b, c), (x, y, z) = ([vector[:, k] for k in range(3)] for vector in (axis, ray))
        across, along = ops.stack([b * z - c * y, c * x - a * z, a * y - b * x], 1), axis * dot(axis, ray)
        turned = along + ops.cos(angle) * (ray - along) + ops.sin(angle) * across
        flat = turned[:, :2] / (20 + turned[:, 2:])
        square = dot(flat, flat)
        stretch = pose[:, 6:7] * (1 + square * (pose[:, 7:8] + square * pose[:, 8:]))
        return ((stretch * flat - pixels) ** 2).sum()

    data = {
        "camera": rng.randint(cameras, size=sightings),
        "landmark": rng.randint(landmarks, size=sightings),
    }
    data["pixels"] = doubles(1, sightings, 2)
    parameters = {"poses": doubles(1, cameras, 9), "places": doubles(1, landmarks, 3)}
    return gradient_of(loss, sightings * (130 + 2 * EXP + 3 * DIVIDE), parameters, data)


def ode(steps=1000, dt=0.01):
    """Lotka and Volterra's equations by the classical Runge-Kutta method, in float64."""

    def loss(ops, rates, start, census):
        def change(y):
            meetings = y[0] * y[1]
            return ops.stack([rates[0] * y[0] - rates[1] * meetings, rates[2] * meetings - rates[3] * y[1]])

        def advance(_, y):
            slopes = [change(y)]
            for share in (0.5, 0.5, 1):
                slopes.append(change(y + share * dt * slopes[-1]))
            return [y + dt * (slopes[0] + slopes[3] + 2 * (slopes[1] + slopes[2])) / 6]

        return ops.sum((ops.scan(advance, census, start) - census) ** 2)

    parameters = {"rates": np.array([1.5, 1, 1, 3]), "start": np.ones(2)}
    data = {"census": doubles(1, steps, 2)}
    return gradient_of(loss, 110 * steps, parameters, data, loops=True, is_tiny=True)


def waves(side=200, steps=60):
    """The speed of a wave at each place of a periodic grid, from its final state."""

    def loss(ops, medium, start, seen):
        def advance(now, before):
            around = sum(ops.roll(now, shift, axis) for axis in (0, 1) for shift in (1, -1))
            return [2 * now - before + ops.sigmoid(medium) / 5 * (around - 4 * now), now]

        return ((ops.repeat(advance, steps, start, start)[0] - seen) ** 2).mean()

    data = {name: gaussian(1, side, side) for name in ("start", "seen")}
    return gradient_of(loss, 15 * steps * side * side, {"medium": gaussian(1, side, side)}, data, loops=True)


def physics_net(n=2000, width=32):
    """A net's error in Burgers' equation, which takes its second derivative. The columns are x and t."""

    def loss(ops, first, second, third, readout, points):
        def u(h):
            for weights in (first, second, third):
                h = ops.tanh(h @ weights)
            return h @ readout

        slopes = ops.slope(u, points)
        bending = ops.slope(lambda at: ops.slope(u, at)[:, 0], points)[:, 0]
        return ((slopes[:, 1] + u(points) * slopes[:, 0] - bending / 100) ** 2).mean()

    parameters = {"first": gaussian(1, 2, width), "readout": gaussian(0.2, width)}
    parameters |= {name: gaussian(0.2, width, width) for name in ("second", "third")}
    return gradient_of(
        loss, n * width * (24 * width + 3 * (TANH + 25)), parameters, {"points": gaussian(1, n, 2)}
    )


def atoms(side=10):
    """The Lennard-Jones and Coulomb energy of a shaken lattice, with a cut-off, in float64."""
    n = side**3

    def loss(ops, places, charges, identity):
        square = ((places[:, None] - places) ** 2).sum(axis=2) + identity
        sixth = 1 / square**3
        pairs = 4 * (sixth**2 - sixth) + charges[:, None] * charges / ops.sqrt(square)
        return ops.where((square < 16) & (identity == 0), pairs, 0.0).sum() / 2

    places = 1.2 * np.array(list(np.ndindex(side, side, side))) + doubles(0.05, n, 3)
    data = {"charges": doubles(0.5, n), "identity": np.eye(n)}
    return gradient_of(loss, n * n * (28 + 2 * DIVIDE), {"places": places}, data)


def elastic_sheet(side=150):
    """The neo-Hookean energy of a mesh of triangles, in float64."""

    def loss(ops, places, corners, rest):
        points = places[corners]
        stretch = (points[:, 1:] - points[:, :1]).mT @ rest
        log_area = ops.log(stretch[:, 0, 0] * stretch[:, 1, 1] - stretch[:, 0, 1] * stretch[:, 1, 0])
        return ((stretch**2).sum(axis=(1, 2)) / 2 - 1 - log_area + 2 * log_area**2).sum()

    grid = np.array(list(np.ndindex(side, side)), float)
    first = np.arange(side * side).reshape(side, side)[:-1, :-1].reshape(-1, 1)
    corners = np.concatenate([first + np.array(shape) for shape in ([0, 1, side], [1, side + 1, side])])
    data = {
        "corners": corners,
        "rest": np.linalg.inv((grid[corners[:, 1:]] - grid[corners[:, :1]]).mT).copy(),
    }
    places = grid + doubles(0.05, *grid.shape)
    return gradient_of(loss, len(corners) * (45 + LOG + DIVIDE), {"places": places}, data)


def total_variation(side=512):
    """Denoising a colour image."""

    def loss(ops, image, noisy):
        down, across = image[1:, :-1] - image[:-1, :-1], image[:-1, 1:] - image[:-1, :-1]
        return ((image - noisy) ** 2).sum() + 0.3 * ops.sqrt((down**2 + across**2).sum(axis=2) + 1e-4).sum()

    image, noisy = gaussian(1, 2, side, side, 3)
    return gradient_of(loss, side * side * (36 + 2 * DIVIDE), {"image": image}, {"noisy": noisy})


def sinkhorn(n=300, m=250, rounds=20):
    """The entropic transport cost between two clouds, differentiated through its iterations."""

    def loss(ops, moving, fixed, start):
        affinity = -((moving[:, None] - fixed) ** 2).sum(axis=2) / 0.5

        def balance(f):
            return [-ops.logsumexp(affinity - ops.logsumexp(affinity.T + f))]

        (f,) = ops.repeat(balance, rounds, start)
        return -(ops.softmax(affinity.T + f) * affinity.T).sum() / m

    data = {"fixed": gaussian(1, m, 2), "start": np.zeros(n, "float32")}
    return gradient_of(loss, 2 * rounds * n * m * (EXP + 6), {"moving": gaussian(1, n, 2)}, data, loops=True)
