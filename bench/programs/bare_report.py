"""The least that a report could cost: its JSON written to a socket, and its file made durable."""

import json
import os
import socket
import time

import probe
from workloads import PAYLOAD, metrics

config = probe.config()
ours, theirs = socket.socketpair()
if os.fork() == 0:
    ours.close()
    while theirs.recv(1 << 16):
        pass
    os._exit(0)

started = time.perf_counter()
for step in range(config["reports"]):
    ours.sendall(json.dumps(metrics(step)).encode() + b"\n")
probe.note(report_s=(time.perf_counter() - started) / config["reports"])

started = time.perf_counter()
for step in range(config["checkpoints"]):
    with open("partial", "wb", buffering=0) as file:
        file.write(PAYLOAD)
        os.fsync(file.fileno())
    os.rename("partial", f"whole-{step}")
probe.note(checkpoint_s=(time.perf_counter() - started) / config["checkpoints"])
