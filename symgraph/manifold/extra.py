"""The libraries of the `tsne` extra, and what to say when one is absent."""

from importlib.util import find_spec

_DISTRIBUTIONS = {"sklearn": "scikit-learn"}


def require(*modules: str) -> None:
    if missing := [_DISTRIBUTIONS.get(name, name) for name in modules if find_spec(name) is None]:
        raise ImportError(
            f"t-SNE needs {', '.join(missing)}. To install symgraph's tsne extra, run this in a clone of "
            'its repository:\n  pip install ".[tsne]"'
        )
