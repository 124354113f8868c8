"""A whole backend in one module: each allocation is a new agent on this machine, made to fit."""

import asyncio
import os
import subprocess
from contextlib import asynccontextmanager

import msgspec

from runward._backends.agent_process import loss_of, reap, start_agent
from runward._backends.base import Backend, Nodes
from runward._core.pool.messages import Gone
from runward._core.pool.policy import PoolPolicy
from runward._protocol.controller import AgentConfig, FromAgent
from runward._protocol.framing import Parser, frame


class Toy(Backend):
    policy = PoolPolicy(is_shared=True, colocates_validations=False, max_allocations=3)

    @asynccontextmanager
    async def acquire(self, request):
        lease, token = self._lease, os.urandom(8).hex()
        cpus = max(2, request.need.workers)
        config = AgentConfig(str(lease.folder.root), str(lease.fence), cpus=cpus)
        process, link = start_agent(config, token, os.environ, subprocess.DEVNULL)
        reader, writer = await asyncio.open_connection(sock=link)
        try:
            yield ToyNodes(process, token, reader, writer)
        finally:
            writer.write_eof()
            reap(process, token)
            writer.close()


class ToyNodes(Nodes):
    def __init__(self, process, token, reader, writer):
        self._process, self._token, self._reader, self._writer = process, token, reader, writer

    def send(self, message):
        self._writer.write(frame(message))

    async def events(self):
        parser = Parser(msgspec.msgpack.Decoder(FromAgent))
        while data := await self._reader.read(1 << 16):
            yield parser.feed(data)
        code = reap(self._process, self._token)
        yield [Gone(loss_of("the agent", code, b"") if code else None)]

    def release(self):
        self._writer.write_eof()

    def cancel(self):
        self._process.kill()
