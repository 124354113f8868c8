"""An ssh ProxyCommand to the test's sshd, with a delay each way. It counts the bytes that it sends.

The delay, in seconds for a round trip, is read from a file for each piece, so it can be changed.
"""

import os
import queue
import socket
import sys
import threading
import time
from pathlib import Path

DELAY, SENT = map(Path, sys.argv[1:3])
link = socket.create_connection(("127.0.0.1", int(sys.argv[3])))
link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def relay(read, write):
    pieces = queue.SimpleQueue()

    def deliver():
        for due, data in iter(pieces.get, None):
            time.sleep(max(0, due - time.monotonic()))
            write(data)
        os._exit(0)

    threading.Thread(target=deliver).start()
    while data := read():
        pieces.put((time.monotonic() + float(DELAY.read_text()) / 2, data))
    pieces.put(None)


def send(data):
    link.sendall(data)
    with SENT.open("a") as file:
        print(len(data), file=file)


threading.Thread(target=relay, args=(lambda: os.read(0, 1 << 16), send)).start()
relay(lambda: link.recv(1 << 16), open(1, "wb", buffering=0).write)  # noqa: SIM115
