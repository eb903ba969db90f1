"""Find the lines of a text that are nearest in meaning to a query, with MiniLM.

python examples/pretrained/search.py "how do I repeat something"      in a few sentences about Python
python examples/pretrained/search.py "a query" "another" --lines notes.txt
"""

import argparse
import sys
from pathlib import Path

import bert
import hub
import numpy as np

SENTENCES = [
    "A for loop runs its body once for each item of a sequence.",
    "An exception interrupts the program until a handler catches it.",
    "A dictionary looks values up by their keys.",
    "The open function gives access to a file on disk.",
    "A class describes the data and the methods of its objects.",
    "Threads let several tasks make progress at the same time.",
]
LONGEST = 256  # tokens; the model's authors cut a text there


def embedded(folder, texts, batch_size=32):
    """A unit vector for each text. Texts of like length share a batch, so that it has little padding."""
    net = bert.load(folder)
    tokenizer = hub.tokenizer_in(folder, longest=min(LONGEST, net.positions.length))
    order = np.argsort([len(text) for text in texts])
    vectors = np.empty((len(texts), net.words.size), "float32")
    for start in range(0, len(texts), batch_size):
        rows = order[start : start + batch_size]
        batch = tokenizer.encode_batch([texts[row] for row in rows])
        vectors[rows] = net.predict([x.ids for x in batch], mask=[x.attention_mask for x in batch])
    return vectors


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("queries", nargs="+")
    parser.add_argument("--lines", type=Path, help="a UTF-8 file with a sentence or a paragraph on each line")
    parser.add_argument("--top", type=int, default=3, help="how many lines to show")
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name on the Hub, or a folder"
    )
    options = parser.parse_args()
    sys.stdout.reconfigure(errors="replace")

    lines = options.lines.read_text("utf-8-sig").splitlines() if options.lines else SENTENCES
    if not (lines := [line.strip() for line in lines if line.strip()]):
        raise ValueError(f"{options.lines} has no text")
    vectors = embedded(hub.folder_of(options.model, "tokenizer.json"), lines + options.queries)
    for query, vector in zip(options.queries, vectors[len(lines) :], strict=True):
        print(query)
        similarities = vectors[: len(lines)] @ vector
        for row in np.argsort(-similarities)[: options.top]:
            print(f"  {similarities[row]:5.2f}  {hub.printable(lines[row])}")


if __name__ == "__main__":
    hub.run(main)
