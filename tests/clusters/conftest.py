"""These tests need `make install-runners`, so they run only if their files are named.

`make test-runners` does both.
"""

collect_ignore_glob = ["test_*.py"]
