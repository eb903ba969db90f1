"""Each system imports itself, and returns a function that turns a workload into a function to call."""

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


def _graph_gradient(library, T, ops, workload):
    library.config.floatX = workload.dtype
    arrays = workload.parameters | workload.batch
    inputs = {name: T.tensor(dtype=x.dtype.name, shape=(None,) * x.ndim) for name, x in arrays.items()}
    loss = workload.loss(ops, **inputs)
    gradients = T.grad(loss, [inputs[name] for name in workload.parameters])
    return partial(library.function([*inputs.values()], [loss, *gradients]), *arrays.values())


def _graph_system(library, T, **others):
    def histories(cell, sequences, state, count=None):
        found = library.scan(cell, sequences=sequences, outputs_info=list(state), n_steps=count)[0]
        return found if isinstance(found, list) else [found]

    ops = Operations(
        T,
        scan=lambda cell, sequence, *state: histories(cell, [sequence], state)[0],
        fold=lambda cell, sequence, *state: [x[-1] for x in histories(cell, [sequence], state)],
        repeat=lambda cell, count, *state: [x[-1] for x in histories(cell, [], state, count)],
        slope=lambda f, x: T.grad(f(x).sum(), x),
        relu=lambda x: T.maximum(x, np.float32(0)),
        logsumexp=partial(T.logsumexp, axis=-1),
        gammaln=T.gammaln,
        permute=T.transpose,
        add_at=lambda x, positions, values: T.inc_subtensor(x[positions], values),
        sort_columns=partial(T.sort, axis=0),
        solve=T.linalg.solve,
        cholesky=T.linalg.cholesky,
        solve_lower=partial(T.linalg.solve_triangular, lower=True),
        logdet=lambda a: T.linalg.slogdet(a)[1],
        **others,
    )

    def build(workload, **options):
        return (_graph_step if workload.trains else _graph_gradient)(library, T, ops, workload, **options)

    return build


def symgraph():
    import symgraph as library

    T = library.tensor

    def correlate(x, filters, pad=0, stride=1, groups=1):
        options = {"border_mode": (pad, pad), "subsample": (stride, stride), "num_groups": groups}
        return T.nnet.conv2d(x, filters, filter_flip=False, **options)

    return _graph_system(
        library,
        T,
        softmax=T.nnet.softmax,
        sigmoid=T.nnet.sigmoid,
        softplus=T.nnet.softplus,
        correlate=correlate,
        max_pool=lambda x: T.signal.pool.pool_2d(x, (2, 2), ignore_border=True),
    )


def pytensor():
    import pytensor as library
    import pytensor.tensor as T

    softmax = partial(T.special.softmax, axis=-1)
    return _graph_system(
        library,
        T,
        softmax=softmax,
        sigmoid=T.sigmoid,
        softplus=T.softplus,
        correlate=_unsupported,
        max_pool=None,
    )


def jax():
    from jax import block_until_ready, config, grad, jit, lax, nn, scipy, tree, value_and_grad
    from jax import numpy as jnp

    def loop(cell, sequence, *start):
        def step(state, item):
            state = cell(item, *state)
            return state, state[0]

        return lax.scan(step, list(start), sequence)

    def correlate(x, filters, pad=0, stride=1, groups=1):
        return lax.conv_general_dilated(
            x, filters, [stride] * 2, [(pad, pad)] * 2, feature_group_count=groups
        )

    ops = Operations(
        jnp,
        scan=lambda *arguments: loop(*arguments)[1],
        fold=lambda *arguments: loop(*arguments)[0],
        repeat=lambda cell, count, *state: lax.fori_loop(0, count, lambda _, x: cell(*x), list(state)),
        slope=lambda f, x: grad(lambda x: f(x).sum())(x),
        softplus=nn.softplus,
        logsumexp=partial(nn.logsumexp, axis=-1),
        softmax=nn.softmax,
        sigmoid=nn.sigmoid,
        relu=nn.relu,
        gammaln=scipy.special.gammaln,
        permute=jnp.transpose,
        add_at=lambda x, positions, values: x.at[positions].add(values),
        sort_columns=partial(jnp.sort, axis=0),
        solve=jnp.linalg.solve,
        cholesky=jnp.linalg.cholesky,
        solve_lower=partial(scipy.linalg.solve_triangular, lower=True),
        logdet=lambda a: jnp.linalg.slogdet(a)[1],
        correlate=correlate,
        # Faster on a CPU than reduce_window.
        max_pool=lambda x: x.reshape(*x.shape[:2], x.shape[2] // 2, 2, -1, 2).max(axis=(3, 5)),
    )

    def build(workload):
        config.update("jax_enable_x64", workload.dtype == "float64")
        both = value_and_grad(lambda values, data: workload.loss(ops, **values, **data))
        data = tree.map(jnp.array, workload.batch | workload.fixed)

        @jit
        def evaluate(values, data):
            loss, gradients = both(values, data)
            return [loss, *(gradients[name] for name in workload.parameters)]

        if not workload.trains:
            values = tree.map(jnp.array, workload.parameters)
            return lambda: block_until_ready(evaluate(values, data))

        @partial(jit, donate_argnums=0)
        def advance(state, data):
            loss, gradients = both({name: items[0] for name, items in state.items()}, data)
            return {k: workload.update(ops, state[k][0], gradients[k], state[k][1:]) for k in state}, loss

        start = {name: [x] + [np.zeros_like(x)] * workload.slots for name, x in workload.parameters.items()}
        state = tree.map(jnp.array, start)

        def step():
            nonlocal state
            state, loss = advance(state, data)
            return loss.block_until_ready()

        return step

    return build


def _states(cell, sequence, state):
    return [state := cell(item, *state) for item in sequence]


def _torch_operations(**others):
    import torch
    from torch.nn import functional

    def slope(f, x):
        return torch.func.grad(lambda x: f(x).sum())(x)

    def correlate(x, filters, pad=0, stride=1, groups=1):
        return functional.conv2d(x, filters, stride=stride, padding=pad, groups=groups)

    torch.set_flush_denormal(True)
    return Operations(
        torch,
        scan=lambda cell, sequence, *state: torch.stack([x[0] for x in _states(cell, sequence, state)]),
        fold=lambda cell, sequence, *state: _states(cell, sequence, state)[-1],
        repeat=lambda cell, count, *state: _states(lambda _, *x: cell(*x), range(count), state)[-1],
        slope=slope,
        softplus=functional.softplus,
        logsumexp=partial(torch.logsumexp, dim=-1),
        softmax=partial(torch.softmax, dim=-1),
        sigmoid=torch.sigmoid,
        relu=torch.relu,
        gammaln=torch.lgamma,
        permute=torch.permute,
        add_at=lambda x, positions, values: x.index_add(0, positions, values),
        sort_columns=lambda x: x.sort(dim=0).values,
        solve=torch.linalg.solve,
        cholesky=torch.linalg.cholesky,
        solve_lower=partial(torch.linalg.solve_triangular, upper=False),
        logdet=lambda a: torch.linalg.slogdet(a)[1],
        correlate=correlate,
        max_pool=partial(functional.max_pool2d, kernel_size=2),
        **others,
    )


def _torch(compiles):
    import torch

    ops = _torch_operations()

    def build(workload):
        if compiles and workload.loops:
            raise Unsupported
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
            torch.compiler.reset()  # or it would take this workload for the last one at new sizes
            forward, apply = torch.compile(forward), torch.compile(apply)

        def step():
            loss = forward()
            gradients = torch.autograd.grad(loss, [*parameters.values()])
            if not workload.trains:
                return [loss.detach(), *gradients]
            with torch.no_grad():
                apply(gradients)
            return loss.detach()

        return step

    return build


def _torch_idioms():
    """PyTorch's own layers, sparse gradients, fused optimisers and channels last."""
    import torch
    from torch.nn import functional

    def gru(x, start, W, U, b, width):
        weights = [W.T, U.T, b, torch.zeros_like(b)]
        return torch.gru(x, start[None], weights, True, 1, 0.0, True, False, False)[0]

    def lstm(x, start, W, U, width):
        return torch.lstm(x, [start[None]] * 2, [W.T, U.T], False, 1, 0.0, True, False, False)[0]

    def attention(q, k, v, width, mask=None):
        q, k, v = (x if x.ndim == 4 else x[None] for x in (q, k, v))
        return functional.scaled_dot_product_attention(q, k, v, mask).squeeze(0)

    def tensor(array):
        x = torch.tensor(array)
        return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x

    ops = _torch_operations(
        gru=gru,
        lstm=lstm,
        batch_norm=lambda x: functional.batch_norm(x, None, None, training=True),
        gelu=partial(functional.gelu, approximate="tanh"),
        cross_entropy=partial(functional.cross_entropy, reduction="sum"),
        layer_norm=lambda x, gain, bias, width: functional.layer_norm(x, [width], gain, bias),
        attention=attention,
        rows=lambda table, positions: functional.embedding(positions, table, sparse=True),
    )

    def build(workload):
        parameters = {name: tensor(x).requires_grad_() for name, x in workload.parameters.items()}
        data = {name: tensor(x) for name, x in (workload.batch | workload.fixed).items()}

        def evaluate():
            loss = workload.loss(ops, **parameters, **data)
            return [loss.detach(), *torch.autograd.grad(loss, [*parameters.values()])]

        if not workload.trains:
            return evaluate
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


def casadi():
    import casadi as ca

    def states(cell, sequence, state):
        return _states(cell, ca.horzsplit(sequence.T), state)

    ops = Operations(
        ca,
        scan=lambda cell, sequence, *state: ca.horzcat(*(x[0] for x in states(cell, sequence, state))).T,
        fold=lambda cell, sequence, *state: states(cell, sequence, state)[-1],
        sum=lambda x: ca.sum1(ca.vec(x)),
        stack=ca.vcat,
        solve=ca.solve,
        logdet=lambda a: ca.log(ca.det(a)),
    )

    def build(workload):
        if not workload.is_tiny:
            raise Unsupported
        free = {name: ca.SX.sym(name, *x.shape) for name, x in workload.parameters.items()}
        loss = workload.loss(ops, **free, **{name: ca.SX(ca.DM(x)) for name, x in workload.batch.items()})
        outputs = [loss, *(ca.gradient(loss, x) for x in free.values())]
        buffer, run = ca.Function("f", [*free.values()], outputs).buffer()
        arguments = [x.ravel("F") for x in workload.parameters.values()]
        results = [np.zeros(()), *(np.zeros(x.shape, order="F") for x in workload.parameters.values())]
        for bind, arrays in ((buffer.set_arg, arguments), (buffer.set_res, results)):
            for position, array in enumerate(arrays):
                bind(position, memoryview(array.ravel("F")))

        def call(alive=(buffer, arguments)):
            run()
            return results

        return call

    return build


SYSTEMS = {
    "symgraph": symgraph,
    "JAX": jax,
    "PyTorch": partial(_torch, compiles=False),
    "PyTorch idioms": _torch_idioms,
    "torch.compile": partial(_torch, compiles=True),
    "PyTensor": pytensor,
    "CasADi": casadi,
}
