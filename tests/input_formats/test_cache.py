from shardmill.input_formats.cache import BoundedCache


def test_oldest_entries_are_evicted_by_size():
    cache = BoundedCache(5, len)
    for key, value in [("a", "xxx"), ("a", "xx"), ("b", "xx"), ("c", "x")]:
        cache.put_value(key, value)
    assert cache.get_or_compute("a", lambda: "unused") == "xx"
    assert cache.get_or_compute("d", lambda: "xx") == "xx"
    assert [cache.get_value(key) for key in "abcd"] == [None, "xx", "x", "xx"]
    cache.put_value("e", "oversized")
    assert [cache.get_value(key) for key in "bcde"] == [None, None, None, "oversized"]
