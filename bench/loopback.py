"""Running a peer where it can reach nothing but itself.

By default Ray listens on every interface, finds its own address by way of a public one, and asks
cloud metadata services where it is. torchrun listens on every interface too. So both are started
only in a network namespace that has loopback alone. Making one takes root, util-linux and iproute2,
and a few milliseconds, which count towards the peer's time.
"""

import os
import subprocess
from functools import cache

PREFIX = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "loopback")


@cache
def obstacle():
    """Why no namespace can be made here, or None if one can."""
    try:
        tried = subprocess.run([*PREFIX, "true"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (tried.stderr.strip() or f"exit {tried.returncode}") if tried.returncode else None


def environment(home):
    """Ray's settings for staying on 127.0.0.1 and reporting nothing. `home` is made here."""
    home.mkdir()
    # Told its provider by this file, Ray does not ask the metadata services.
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    return {
        "HOME": str(home),
        "PYENV_ROOT": os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this means 127.0.0.1.
        "GLOO_SOCKET_IFNAME": "lo",
    }
