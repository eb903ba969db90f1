"""t-SNE as a scikit-learn estimator. Only `TSNE` is public; the modules here are internal."""

from typing import TYPE_CHECKING, Any

from symgraph.manifold.extra import require

if TYPE_CHECKING:
    from symgraph.manifold.estimator import TSNE

__all__ = ["TSNE"]


def __getattr__(name: str) -> Any:
    """Importing scikit-learn takes a second, and it may be absent: wait until the estimator is wanted."""
    if name != "TSNE":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("sklearn", "psutil")
    from symgraph.manifold.estimator import TSNE

    return TSNE
