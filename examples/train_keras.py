"""Converts synthetic images and trains a Keras model on them: python examples/train_keras.py"""

import tempfile
from pathlib import Path

import numpy as np

import shardmill


def create_dataset(directory: Path) -> Path:
    """Noisy 16x16 images with a bright row. The label says which quarter it is in."""
    random = np.random.default_rng(0)
    label = np.sort(random.integers(0, 4, 2000))
    image = random.integers(0, 100, (2000, 16, 16), np.uint8)
    image[np.arange(2000), 4 * label + random.integers(0, 4, 2000)] += 100
    np.savez(directory / "bars.npz", image=image, label=label)
    recipe = shardmill.Recipe(
        input=directory / "bars.npz",
        sample="row",
        split={"train": 0.8, "test": 0.2},
        normalize="image",
        output=directory / "records",
    )
    shardmill.convert(recipe)
    return directory / "records"


def train_model(records: Path) -> None:
    import keras

    keras.utils.set_random_seed(0)
    pair = ("image", "label")
    training = shardmill.open(records, "train").tf(64, as_tuple=pair, shuffle=0)
    testing = shardmill.open(records, "test").tf(64, as_tuple=pair)
    model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(4, "softmax")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    history = model.fit(training, epochs=3, validation_data=testing, shuffle=False, verbose=0)
    for epoch, loss in enumerate(history.history["val_loss"]):
        print(f"epoch {epoch}: test loss {loss:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        train_model(create_dataset(Path(directory)))
