import itertools

import numpy as np
import pytest

from shardmill.output_formats.tfrecord.byte_ranges import copy_samples


@pytest.mark.parametrize("axes", list(itertools.permutations(range(4))))
def test_transposed_samples_are_copied_in_tiles(axes):
    source = np.arange(3 * 50 * 70 * 90).reshape(3, 50, 70, 90).transpose(axes)[:, ::-1]
    target = np.zeros(source.shape, np.float32)
    copy_samples(target, source)
    assert np.array_equal(target, source)
