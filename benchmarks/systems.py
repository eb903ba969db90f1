"""Each system imports itself, and returns a function that turns a workload into a callable step."""

from contextlib import suppress
from functools import partial

import numpy as np

from benchmarks.workload import Operations


class Unsupported(Exception):
    """This system cannot run this workload."""


def _unsupported(*arguments):
    raise Unsupported


def _graph_step(library, T, ops, workload, symbolic=False):
    library.config.floatX = workload.dtype
    parameters = {name: library.shared(value) for name, value in workload.parameters.items()}
    fixed = {name: library.shared(value) for name, value in workload.fixed.items()}
    inputs = {
        name: T.tensor(dtype=x.dtype.name, shape=(None,) * x.ndim) for name, x in workload.batch.items()
    }
    loss, updates = workload.loss(ops, **parameters, **fixed, **inputs), []
    for (name, parameter), gradient in zip(
        parameters.items(), T.grad(loss, [*parameters.values()]), strict=True
    ):
        slots = [library.shared(np.zeros_like(workload.parameters[name])) for _ in range(workload.slots)]
        values = [T.cast(value, workload.dtype) for value in workload.update(ops, parameter, gradient, slots)]
        updates += zip([parameter, *slots], values, strict=True)
    step = library.function([*inputs.values()], loss, updates=updates)
    if symbolic:  # as a user's sizes become so: by a call on other sizes, which is then undone
        state = {x: x.get_value() for x, _ in updates}
        with suppress(ValueError):  # the shortened arrays need not fit each other
            step(*(x[1:] for x in workload.batch.values()))
        for x, value in state.items():
            x.set_value(value)
    return partial(step, *workload.batch.values())


def _graph_operations(library, T, **others):
    def scan(cell, sequence, start):
        return library.scan(cell, sequences=[sequence], outputs_info=[start])[0]

    return Operations(
        T,
        scan=scan,
        relu=lambda x: T.maximum(x, np.float32(0)),
        logsumexp=partial(T.logsumexp, axis=-1),
        swap_last=lambda x: x.transpose(0, 2, 1),
        **others,
    )


def symgraph():
    import symgraph as library

    T = library.tensor
    ops = _graph_operations(
        library,
        T,
        softmax=T.nnet.softmax,
        sigmoid=T.nnet.sigmoid,
        softplus=T.nnet.softplus,
        correlate=lambda x, filters: T.nnet.conv2d(x, filters, filter_flip=False),
        max_pool=lambda x: T.signal.pool.pool_2d(x, (2, 2), ignore_border=True),
    )
    return partial(_graph_step, library, T, ops)


def pytensor():
    import pytensor as library
    import pytensor.tensor as T

    softmax = partial(T.special.softmax, axis=-1)
    ops = _graph_operations(
        library,
        T,
        softmax=softmax,
        sigmoid=T.sigmoid,
        softplus=T.softplus,
        correlate=_unsupported,
        max_pool=None,
    )
    return partial(_graph_step, library, T, ops)


def jax():
    from jax import config, jit, lax, nn, tree, value_and_grad
    from jax import numpy as jnp

    ops = Operations(
        jnp,
        softplus=nn.softplus,
        logsumexp=partial(nn.logsumexp, axis=-1),
        swap_last=jnp.matrix_transpose,
        softmax=nn.softmax,
        sigmoid=nn.sigmoid,
        relu=nn.relu,
        scan=lambda cell, sequence, start: lax.scan(lambda h, x: (cell(x, h),) * 2, start, sequence)[1],
        correlate=lambda x, filters: lax.conv(x, filters, (1, 1), "VALID"),
        # Faster on a CPU than reduce_window.
        max_pool=lambda x: x.reshape(*x.shape[:2], x.shape[2] // 2, 2, -1, 2).max(axis=(3, 5)),
    )

    def build(workload):
        config.update("jax_enable_x64", workload.dtype == "float64")

        @partial(jit, donate_argnums=0)
        def advance(state, data):
            values = {name: items[0] for name, items in state.items()}
            loss, gradients = value_and_grad(lambda values: workload.loss(ops, **values, **data))(values)
            return {k: workload.update(ops, values[k], gradients[k], state[k][1:]) for k in state}, loss

        start = {name: [x] + [np.zeros_like(x)] * workload.slots for name, x in workload.parameters.items()}
        state, data = tree.map(jnp.array, (start, workload.batch | workload.fixed))

        def step():
            nonlocal state
            state, loss = advance(state, data)
            return loss.block_until_ready()

        return step

    return build


def _torch_operations(**others):
    import torch
    from torch.nn import functional

    def scan(cell, sequence, state):
        return torch.stack([state := cell(x, state) for x in sequence])

    torch.set_flush_denormal(True)
    return Operations(
        torch,
        softplus=functional.softplus,
        logsumexp=partial(torch.logsumexp, dim=-1),
        swap_last=lambda x: x.mT,
        softmax=partial(torch.softmax, dim=-1),
        sigmoid=torch.sigmoid,
        relu=torch.relu,
        scan=scan,
        correlate=functional.conv2d,
        max_pool=partial(functional.max_pool2d, kernel_size=2),
        **others,
    )


def _torch(compiles):
    import torch

    ops = _torch_operations()

    def build(workload):
        if compiles and "start" in workload.batch:
            raise Unsupported  # it unrolls the recurrence, and compiles for minutes
        parameters = {name: torch.tensor(x, requires_grad=True) for name, x in workload.parameters.items()}
        data = {name: torch.tensor(x) for name, x in (workload.batch | workload.fixed).items()}
        state = [[x, *(torch.zeros_like(x) for _ in range(workload.slots))] for x in parameters.values()]

        def forward():
            return workload.loss(ops, **parameters, **data)

        def apply(gradients):
            for items, gradient in zip(state, gradients, strict=True):
                for item, value in zip(
                    items, workload.update(ops, items[0], gradient, items[1:]), strict=True
                ):
                    item.copy_(value)

        if compiles:
            forward, apply = torch.compile(forward), torch.compile(apply)

        def step():
            loss = forward()
            gradients = torch.autograd.grad(loss, [*parameters.values()])
            with torch.no_grad():
                apply(gradients)
            return loss.detach()

        return step

    return build


def _torch_idioms():
    """PyTorch's own layers, sparse gradients and fused optimisers, in place of the formulas."""
    import torch
    from torch.nn import functional

    def gru(x, start, W, U, b, width):
        weights = [W.T, U.T, b, torch.zeros_like(b)]
        return torch.gru(x, start[None], weights, True, 1, 0.0, True, False, False)[0]

    def attention(q, k, v, width):
        return functional.scaled_dot_product_attention(q[None], k[None], v[None])[0]

    ops = _torch_operations(
        gru=gru,
        cross_entropy=partial(functional.cross_entropy, reduction="sum"),
        layer_norm=lambda x, gain, bias, width: functional.layer_norm(x, [width], gain, bias),
        attention=attention,
        rows=lambda table, positions: functional.embedding(positions, table, sparse=True),
    )

    def build(workload):
        parameters = {name: torch.tensor(x, requires_grad=True) for name, x in workload.parameters.items()}
        data = {name: torch.tensor(x) for name, x in (workload.batch | workload.fixed).items()}
        if workload.rate:
            momentum = workload.momentum
            optimiser = torch.optim.SGD(parameters.values(), workload.rate, momentum, fused=momentum > 0)
        else:
            optimiser = torch.optim.Adam(parameters.values(), eps=1e-6, fused=True)
            for x in parameters.values():  # a late step, since the formula has no bias correction
                slots = {name: torch.zeros_like(x) for name in ("exp_avg", "exp_avg_sq")}
                optimiser.state[x] = slots | {"step": torch.tensor(1e6)}

        def step():
            optimiser.zero_grad()
            loss = workload.loss(ops, **parameters, **data)
            loss.backward()
            optimiser.step()
            return loss.detach()

        return step

    return build


SYSTEMS = {
    "symgraph": symgraph,
    "JAX": jax,
    "PyTorch": partial(_torch, compiles=False),
    "PyTorch idioms": _torch_idioms,
    "torch.compile": partial(_torch, compiles=True),
    "PyTensor": pytensor,
}
