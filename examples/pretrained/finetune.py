"""Teach a pretrained ResNet-18 your own classes. Stop it with Ctrl-C; the same command goes on.

python examples/pretrained/finetune.py photos                  photos/cat/1.jpg, photos/dog/2.png, ...
python examples/pretrained/finetune.py photos --classify new.jpg
"""

import argparse
import zlib
from pathlib import Path

import hub
import numpy as np
import resnet

from symgraph import nn

# Of ImageNet's colours, on which the net was trained.
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}


def pictures_in(folder):
    """The pictures' paths. Each one's class is the name of the first folder on the way to it."""
    paths = (x.relative_to(folder) for x in sorted(folder.glob("*/**/*")) if x.suffix.lower() in SUFFIXES)
    return [x for x in paths if not any(part.startswith(".") for part in x.parts)]


def pixels_of(path, size):
    """The picture's central square, upright, as (size, size, 3) bytes."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16"):  # converting to RGB would clip it
                image = Image.fromarray((np.asarray(image) >> 8).astype("uint8"))
            return np.asarray(ImageOps.fit(image.convert("RGB"), (size, size)))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def as_input(pixels):
    return ((pixels.astype("float32") / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2)


def split(labels):
    """The rows to train on, and a fifth of each class to validate on."""
    rng = np.random.default_rng(0)
    by_class = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    held = np.concatenate([rows[: len(rows) // 5] for rows in by_class])
    return np.setdiff1d(np.arange(len(labels)), held), held


def train(options, paths, run_dir):
    classes, labels = np.unique([path.parts[0] for path in paths], return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"{options.folder} needs a folder of pictures for each of two or more classes")
    pixels = np.stack([pixels_of(options.folder / path, options.size) for path in paths])
    trained, held = split(labels)

    def batches(rows):
        parts = np.array_split(rows, -(-len(rows) // options.batch_size))  # of nearly equal sizes
        return ((as_input(pixels[part]), classes[labels[part]]) for part in parts)

    net = resnet.load(hub.folder_of(options.model), len(classes))
    net.classes = classes.tolist()
    if options.last_layer:
        net.freeze().fc.unfreeze()
    trainer = nn.Trainer(net, "cross_entropy", nn.AdamW(options.rate), run_dir, keep_checkpoints=1)
    history = trainer.fit(
        lambda epoch: batches(np.random.default_rng(epoch).permutation(trained)),
        validation=(lambda epoch: batches(held)) if len(held) else None,
        epochs=options.epochs,
        resume=True,
    )
    net.save(run_dir / "net.safetensors")
    if len(held) and history.validation_accuracy:
        print(f"validation accuracy {history.validation_accuracy[-1]:.1%} on {len(held)} pictures")
    print(f"the net is in {run_dir / 'net.safetensors'}")
    return net


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="with a folder of pictures for each class")
    parser.add_argument(
        "--classify", type=Path, nargs="+", default=[], metavar="PICTURE", help="after training"
    )
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a name on the Hub, or a folder")
    parser.add_argument("--epochs", type=int, default=5, help="in all, counting those of earlier runs")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--size", type=int, default=224, help="of the pictures, in pixels")
    parser.add_argument("--last-layer", action="store_true", help="train only that, which is quicker")
    parser.add_argument(
        "--run-dir", type=Path, help="by default a folder in runs/ for these pictures and options"
    )
    options = parser.parse_args()
    if min(options.batch_size, options.size) < 1:
        parser.error("--batch-size and --size must be at least 1")

    paths = pictures_in(options.folder)
    job = options.folder.resolve(), paths, options.model, options.size, options.batch_size, options.last_layer
    run_dir = options.run_dir or Path("runs", f"finetune-{zlib.crc32(repr(job).encode()):08x}")
    net = train(options, paths, run_dir)
    for path in options.classify:
        (logits,) = net.predict(as_input(pixels_of(path, options.size)[None]))
        print(hub.printable(f"{path}: {net.classes[logits.argmax()]}"))


if __name__ == "__main__":
    hub.run(main)
