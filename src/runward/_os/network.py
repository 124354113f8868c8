"""This host's network interfaces."""

import ipaddress
import socket
import sys
from contextlib import suppress
from functools import cache


def addresses() -> list[tuple[str, str]]:
    """Return each IPv4 address, after the name of its interface."""
    import psutil

    found = psutil.net_if_addrs().items()
    return [(name, a.address) for name, own in found for a in own if a.family == socket.AF_INET]


def address_on(interface: str) -> str | None:
    """`interface` is a name such as ib0, or a network such as 10.1.0.0/16."""
    with suppress(ValueError):
        network = ipaddress.ip_network(interface, strict=False)
        return next((a for _, a in addresses() if ipaddress.ip_address(a) in network), None)
    return next((address for name, address in addresses() if name == interface), None)


@cache
def interface_with(address: str) -> str | None:
    if address.startswith("127."):
        return "lo" if sys.platform == "linux" else "lo0"
    return next((name for name, own in addresses() if own == address), None)
