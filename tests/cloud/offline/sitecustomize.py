"""On PYTHONPATH, this ends a process before it can look up or reach a host other than loopback."""

import os
import socket
import sys

_LOOPBACK = (None, "127.0.0.1", "::1", "localhost")


def _watch(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and arguments[0].family != socket.AF_UNIX:
        host = arguments[1][0]
    else:
        return
    if host not in _LOOPBACK:
        print(f"The process was about to reach {host}.", file=sys.stderr, flush=True)
        os._exit(99)


sys.addaudithook(_watch)
