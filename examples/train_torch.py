"""Converts a synthetic table and trains a torch model on it: python examples/train_torch.py"""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch

import shardmill


def create_dataset(directory: Path) -> Path:
    """Rows of 8 measurements on very different scales, and a target that depends on them."""
    random = np.random.default_rng(0)
    hidden = random.normal(size=(20_000, 8)).astype(np.float32)
    with h5py.File(directory / "table.h5", "w") as file:
        file["x"] = hidden * 10 ** np.arange(8, dtype=np.float32)
        file["y"] = np.abs(hidden).mean(axis=1, keepdims=True)
    output = directory / "records"
    shardmill.convert(
        shardmill.Recipe(input=directory / "table.h5", sample="row", normalize="x:0", output=output)
    )
    return output


def train_model(records: Path) -> None:
    torch.manual_seed(0)
    batches = shardmill.open(records).torch(256, as_tuple=("x", "y"), shuffle=0)
    loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=2)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for epoch in range(3):
        batches.set_epoch(epoch)
        losses = []
        for x, y in loader:
            loss = torch.nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        train_model(create_dataset(Path(directory)))
