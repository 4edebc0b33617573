import threading

import pytest

from shardmill.core.parallel import map_in_order


@pytest.mark.parametrize("threads", [1, 3])
def test_results_are_ordered_and_prefetch_is_bounded(threads):
    started = []
    results = map_in_order(lambda n: started.append(n) or n * n, range(50), threads)
    for index, result in zip(range(50), results, strict=True):
        assert result == index * index
        assert len(started) <= index + 1 + threads


def test_single_thread_maps_on_calling_thread():
    assert set(map_in_order(lambda _: threading.get_ident(), range(5), 1)) == {
        threading.get_ident()
    }
