import re
import subprocess

import psutil


def list_listening_hosts(*pids):
    """Returns the local hosts of the TCP sockets on which `pids` and their descendants listen."""
    descendants = {child.pid for pid in pids for child in psutil.Process(pid).children(True)}
    output = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout
    return {
        # gRPC listens on an IPv4 address through an IPv6 socket.
        line.split()[3].rpartition(":")[0].strip("[]").removeprefix("::ffff:")
        for line in output.splitlines()
        if {*pids, *descendants} & set(map(int, re.findall(r"pid=(\d+)", line)))
    }
