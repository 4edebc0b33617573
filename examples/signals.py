"""Overlapping windows of time series, with two steps in Python. The last fifth is for testing."""

import numpy as np

import shardmill


def has_large_range(sample):
    return np.ptp(sample["data"]) > 10


def split_past_and_future(sample):
    return {"past": sample["data"][:48], "future": sample["data"][48:]}


recipe = shardmill.Recipe(
    input="data/signals/*.npy",
    output="out/signals",
    tile=64,
    stride=16,
    edge="drop",
    steps=[
        shardmill.Filter(has_large_range, reason="too flat"),
        shardmill.Map(split_past_and_future),
    ],
    split={"train": 0.8, "test": 0.2},
    split_by="order",
)
