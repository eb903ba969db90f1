"""Finding a model's files, and running an example's `main`."""

import sys
import unicodedata
from pathlib import Path

from symgraph import nn


def folder_of(model, *files):
    """`model` is a folder, or a name on the Hugging Face Hub, whose client downloads the files once."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    weights = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]
    return Path(snapshot_download(str(model), allow_patterns=[*weights, "config.json", *files]))


def tokenizer_in(folder, longest=None):
    """With `longest`, it cuts a text at that many tokens, and pads the texts of a batch to one length."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    if hasattr(tokenizer, "compile"):
        if longest:
            tokenizer.truncation, tokenizer.padding = tokenizers.Truncation(longest), tokenizers.Padding()
        return tokenizer.compile()
    if longest:  # before release 1.0, which transformers does not take yet
        tokenizer.enable_truncation(longest)
        tokenizer.enable_padding()
    return tokenizer


def printable(text):
    """A control character in a model's or a file's text must not steer the terminal."""
    return "".join("?" if unicodedata.category(x) == "Cc" and x not in "\n\t" else x for x in text)


def run(main):
    try:
        main()
    except ModuleNotFoundError as error:
        sys.exit(f'error: {error}; in the checkout, run pip install ".[pretrained]"')
    except (OSError, LookupError, ValueError, nn.DivergedError) as error:
        sys.exit(f"error: {error}")
