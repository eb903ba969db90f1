"""`Layer`: named weights, and a `forward` that builds a graph from them. `Sequential` chains layers."""

import copy
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph import Variable, sparse
from symgraph.nn import loading, storage
from symgraph.nn.arguments import refuse_class, whole
from symgraph.nn.batches import Batch, Signature, as_batch, is_sparse
from symgraph.nn.cache import KeyValueCache
from symgraph.nn.columns import in_order, names_of
from symgraph.nn.component import Component
from symgraph.nn.context import RUNNING, Context
from symgraph.nn.parts import Key, assembled, described, mapped, parts_of
from symgraph.nn.tables import Text, shape_text, table


class Layer(Component):
    """Subclass it: make weights in `__init__` with `add_weight`, and build the graph in `forward`.

    Layers that it holds in attributes, also in lists and dicts, are part of it.
    """

    _takes_sparse: ClassVar[bool] = False
    _takes_tokens: ClassVar[bool] = False
    _fixes_length: ClassVar[bool] = False  # whether the width of its output depends on a sequence's length

    def forward(self, x: Any, context: Context) -> Any:
        """The output for `x`. Each is a variable, or a tuple or a dict of variables."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x, context)")

    def __call__(self, x: Any, context: Context | None = None, **options: Any) -> Any:
        """The layer's output for `x`: a variable, or a tuple or a dict of them. `options` go to `forward`.

        Without a context, it takes that of the layer whose `forward` calls it, or else is in inference mode.
        """
        if context is None:
            context = running[1] if (running := RUNNING.get()) else Context()
        if not isinstance(context, Context):
            raise TypeError(f"a layer takes x and a context, such as Context(training=True), not {context!r}")
        x = mapped(_as_variable, x)
        densifies = isinstance(x, sparse.SparseVariable) and not (self._takes_sparse or self._children())
        outer = RUNNING.set((self, context))
        try:
            y = self.forward(x.toarray() if densifies else x, context, **options)
        except (AttributeError, KeyError, TypeError) as error:
            if None not in parts_of(x):
                error.add_note(f"{self.name} was given {described(parts_of(x))} as its input")
            raise
        finally:
            RUNNING.reset(outer)
        y = tuple(y) if isinstance(y, tuple | list) else dict(y) if isinstance(y, Mapping) else y
        for part in parts_of(y).values() or [y]:
            if not isinstance(part, Variable):
                raise TypeError(
                    f"{type(self).__name__}.forward must return a variable, or a tuple or a dict of them, "
                    f"not {type(part).__name__}"
                )
            part.name = part.name or self.name  # errors then speak of layers
        if isinstance(y, dict) and not all(isinstance(key, str) for key in y):
            raise TypeError(f"the keys of {type(self).__name__}'s outputs must be strings, not {list(y)}")
        context.calls[self] = x, y
        return y

    def example(self, rng: np.random.Generator) -> Any:
        """A small batch that the layer accepts, for `check_layer`."""
        if children := self._children():
            return children[0].example(rng)
        shapes = [weight.type.shape for weight in self.weights.values() if weight.ndim]
        return rng.standard_normal((5, (shapes and shapes[0][0]) or 6))

    def predict(
        self,
        X: Any,
        batch_size: int = 256,
        *,
        mask: Any = None,
        mode: str | None = None,
        cache: KeyValueCache | None = None,
    ) -> Any:
        """The outputs for the rows of `X`, in inference mode. A stateful net takes them as one batch.

        With a `cache`, `X` holds the steps that follow those of the earlier calls.
        """
        data, size = self._batch_of(X, mask), whole("batch_size", batch_size)
        makeup = self._makeup()
        signature = self._inference_signature(data, makeup, cache)
        compiled = vars(self).setdefault("_predictors", {}) if cache is None else cache._predictors
        key = signature, mode or sg.config.mode
        if key not in compiled or compiled[key][0] != makeup:
            compiled[key] = makeup, *self._predictor(signature, cache, mode)
        _, run, keys = compiled[key]
        if data.rows <= size or cache is not None or self._carried_variables():
            return assembled(keys, run(*signature.arguments(data)))
        batches = (data.take(slice(start, start + size)) for start in range(0, data.rows, size))
        results = [run(*signature.arguments(batch)) for batch in batches]
        return assembled(keys, map(np.concatenate, zip(*results, strict=True)))

    def export(
        self, path: Any, example: Any, *, mask: Any = None, cache: KeyValueCache | None = None, **options: Any
    ) -> Any:
        """Write `predict` as a C library with the weights inside, by `sg.export`, which takes the `options`.

        `example` is a batch of the usual size, and `mask` its mask if calls will have one. A call may have
        any batch size, unless there is a cache or a stateful layer, and sequences of any length.
        """
        data = self._batch_of(example, mask)
        signature = self._inference_signature(data, self._walk(), cache)
        signature = signature._replace(usual_rows=max(data.rows, 1))
        with self.fresh_state():
            for state in self._carried_variables().values():  # exported state cannot change its shape
                state.set_value(np.zeros((data.rows, *state.get_value().shape[1:]), state.dtype))
                signature = signature.with_rows(data.rows)
            run, _ = self._predictor(signature, cache, None, names_outputs=True)
            return sg.export(run, path, *signature.arguments(data), **options)

    def _inference_signature(
        self, data: Batch, layers: Collection[Component], cache: KeyValueCache | None
    ) -> Signature:
        if cache is None:
            return Signature.of(data, layers)
        if not isinstance(cache, KeyValueCache):
            raise TypeError(f"cache must be a KeyValueCache, not {cache!r}")
        cache._serve(self, data.rows)
        return Signature.of(data, layers).with_rows(cache.rows)

    def _predictor(
        self, signature: Signature, cache: KeyValueCache | None, mode: str | None, names_outputs: bool = False
    ) -> tuple[sg.Function, list[Key]]:
        """A pass in inference mode, and the keys of its outputs."""
        inputs, output, context = self._graph(signature, cache=cache)
        parts = parts_of(output)
        outputs = output if names_outputs and isinstance(output, dict) else list(parts.values())
        return sg.function(inputs, outputs, mode, context.updates, on_unused_input="ignore"), list(parts)

    def _batch_of(self, X: Any, mask: Any = None) -> Batch:
        """Users' data as arrays, with the columns of frames in the order that the net was trained on."""
        if self.input_columns is not None and (names := names_of(X)) and names_of(mask) == names:
            mask = in_order("X", mask, self.input_columns)  # such as `frame.notna()`
        return as_batch(in_order("X", X, self.input_columns), mask)

    def _graph(self, signature: Signature, **options: Any) -> tuple[list[sg.In], Any, Context]:
        """The inputs for batches of this kind, and a pass over them."""
        self._name_inner_layers()
        inputs, x, mask = signature.inputs()
        context = Context(mask=mask, **options)
        return inputs, self(x, context), context

    def _listed_layers(self) -> dict[str, "Layer"]:
        """Those that a table shows: all but the chains, which do nothing of their own."""
        layers = self.named_layers().items()
        return {name: x for name, x in layers if x.weights or not isinstance(x, Sequential)}

    def summary(self, input_shape: Any = None) -> str:
        """A table of the layers and their weights and, given the shape of one item, their outputs' shapes.

        For several inputs it takes a dict or a tuple of shapes. An array of rows may stand for any shape.
        """
        shapes = {}
        if input_shape is not None:
            calls = self._graph(self._signature_for(input_shape))[2].calls
            shapes = {
                layer: ", ".join(shape_text(part.type.shape) for part in parts_of(y).values())
                for layer, (_, y) in calls.items()
            }
        rows = [
            [
                name,
                type(layer).__name__ + (" (frozen)" if layer.frozen else ""),
                *([shapes.get(layer, "")] if shapes else []),
                ", ".join(f"{key} {shape_text(x.type.shape)}" for key, x in layer.weights.items()),
                _count(layer.weights.values()),
            ]
            for name, layer in self._listed_layers().items()
        ]
        total = _count(weight for layer in self._walk() for weight in layer.weights.values())
        text = table(["layer", "kind", *(["output"] if shapes else []), "weights", "count"], rows)
        return Text(f"{text}\n{total:,} parameters, of which {_count(self.parameters):,} are trained")

    def _signature_for(self, shapes: Any) -> Signature:
        """In a net with an Embedding, a shape stands for integers, unless its axes show otherwise."""
        given: dict[Key, Any] = {None: shapes}
        if isinstance(shapes, Mapping):
            given = dict(sorted(shapes.items()))
        elif isinstance(shapes, tuple | list) and any(hasattr(x, "__len__") for x in shapes):
            given = dict(enumerate(shapes))
        has_tokens = any(layer._takes_tokens for layer in self._walk())
        examples, sizes = [], {}
        for key, shape in given.items():
            if len(getattr(shape, "shape", ())) > (key is None):
                examples.append(shape[:1])
                continue
            sizes[key] = [shape] if isinstance(shape, int) else list(shape)
            dtype = "int64" if has_tokens and (key is None or len(sizes[key]) < 2) else self.dtype
            examples.append(np.zeros((1, *(size or 1 for size in sizes[key])), dtype))
        signature = Signature.of(self._batch_of(assembled(given, examples)), self._walk())
        parts = (x._replace(shape=(None, *sizes[x.key])) if x.key in sizes else x for x in signature.parts)
        return signature._replace(parts=tuple(parts))

    def save(self, path: Any) -> None:
        """Write the architecture, weights and statistics as one safetensors file, for `nn.load`."""
        storage.contents_of(self).write(path)

    def load_weights(
        self, path: Any, strict: bool = True, layout: str | None = None, rename: loading.Rename | None = None
    ) -> loading.Unmatched:
        """Take weights and statistics from a dict, or from a safetensors file, index of shards or folder.

        `layout="torch"` reads a PyTorch `state_dict`. `rename` maps its names to ours, or to None to leave
        them out: it is a function, or a dict of parts of names. With `strict`, every variable must get a
        value and every tensor a place. The result lists the `missing` and `unused`. An error changes nothing.
        """
        return loading.load_weights(self, path, strict, layout, rename)

    def copy(self) -> Self:
        """An equal layer that shares nothing with this one."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_predictors"}

    def _input(self, x: Any, size: int, axis: int = -1, unit: str = "features") -> Any:
        """`x` in the layer's dtype, if `axis` may have that size."""
        if None not in parts_of(x):
            raise TypeError(f"{self.name} takes one input, not {described(parts_of(x))}")
        shape = (x.toarray() if isinstance(x, sparse.SparseVariable) else x).type.shape
        if not shape or shape[axis] not in (None, size):
            raise ValueError(f"{self.name} takes {size} {unit}, but its input has shape {shape_text(shape)}")
        return x if x.dtype == self.dtype else x.astype(self.dtype)

    def _require_axes(self, x: Variable, *axes: str) -> None:
        if x.ndim != len(axes):
            raise ValueError(
                f"{self.name} takes ({', '.join(axes)}), but its input has shape {shape_text(x.type.shape)}"
            )


def _as_variable(x: Any) -> Any:
    if is_sparse(x):
        return sparse.as_sparse_variable(x)
    return T.as_tensor_variable(x) if isinstance(x, np.ndarray | list) else x


def _count(weights: Iterable[Any]) -> int:
    return sum(math.prod(weight.type.shape) for weight in weights)


class Sequential(Layer):
    """Layers, each applied to the output of the one before. `seed` fixes their first weights and draws."""

    _is_chain = True

    def __init__(
        self,
        layers: Iterable[Layer],
        seed: int | None = None,
        *,
        name: str | None = None,
        frozen: bool = False,
    ) -> None:
        if not isinstance(layers, Iterable) or isinstance(seed, Layer):
            raise TypeError("Sequential takes a list of layers: write Sequential([a, b])")
        super().__init__(name=name, frozen=frozen, seed=seed)
        self.layers = tuple(layers)
        for position, layer in enumerate(self.layers):
            refuse_class(f"item {position} of a Sequential", layer)
            if not isinstance(layer, Layer):
                raise TypeError(f"item {position} of a Sequential must be a layer, not {layer!r}")
        if type(self) is Sequential:  # `layers` may have been an iterator, or a list that changes later
            self._arguments = (list(self.layers),), {"seed": seed, "name": name}

    def forward(self, x: Any, context: Context) -> Any:
        for layer in self.layers:
            x = layer(x, context)
        return x

    def _first_layer(self) -> Component:
        return self.layers[0]._first_layer() if self.layers else self

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __getitem__(self, key: int | str | slice) -> Any:
        """A layer by its position or name, or a slice of them as a net that shares their weights."""
        if isinstance(key, slice):
            return Sequential(self.layers[key])
        if not isinstance(key, str):
            return self.layers[key]
        if key not in (layers := self.named_layers()):
            raise KeyError(f"there is no layer {key!r}, only {', '.join(list(layers)[1:])}")
        return layers[key]


def load(path: Any) -> Any:
    """The net in a file that `save` wrote, or in a checkpoint."""
    return storage.Contents.read(path).build()
