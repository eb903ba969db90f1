"""Saying that something of Theano's is not here."""


class UnsupportedError(NotImplementedError):
    """The program uses a part of Theano that symgraph does not provide."""


class UnsupportedAttribute(UnsupportedError, AttributeError):
    """So that `hasattr` still answers."""


class UnsupportedImport(UnsupportedError, ImportError):
    """So that a program's own fallback for a missing module still runs."""


def unsupported(what: str, kind: type[UnsupportedError] = UnsupportedError) -> UnsupportedError:
    return kind(f'{what} is not supported by symgraph; see "Coming from Theano", docs/theano.md')
