import numpy as np
import pytest

from shardmill.core.hashing import hash_bytes, hash_numbers
from shardmill.engine.plan.sharding import permute_positions


@pytest.mark.parametrize("size", [1, 2, 3, 1024, 1025, 4096, 99_991])
def test_permutation_is_bijective_and_position_independent(size):
    slots = permute_positions(np.arange(size), size, 7)
    assert np.array_equal(np.sort(slots), np.arange(size))
    assert np.array_equal(
        permute_positions(np.arange(size // 2, size), size, 7), slots[size // 2 :]
    )


def test_permutation_is_uniform():
    size = 100_000
    slots = permute_positions(np.arange(size), size, 1)
    counts, _, _ = np.histogram2d(np.arange(size), slots, bins=20)
    chi_squared = ((counts - 250) ** 2 / 250).sum()
    assert 280 < chi_squared < 450  # 361 degrees of freedom, within three deviations.
    assert abs(np.corrcoef(slots[1:], slots[:-1])[0, 1]) < 0.01
    assert (permute_positions(np.arange(size), size, 2) == slots).sum() < 10


def test_hashes_match_reference_values():
    """The first outputs of SplitMix64 from seed 0, and BLAKE2b of nothing, as published."""
    assert hash_numbers(np.arange(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    assert hash_bytes([b""]).astype("<u8").tobytes().hex() == "e4a6a0577479b2b4"
