"""The mailbox on storage that fails for a moment."""

import asyncio
import errno
import os
import resource

import pytest

from runward._backends.batch.mailbox_client import MailboxClient
from runward._core.pool.messages import AgentsLeaving
from runward._os.tasks import Wakeup
from runward._protocol.controller import Dismiss, FromAgent, Lines, ToAgent
from runward._protocol.mailbox import Mailbox
from runward._store.follower import FileFollower

NEWS = [FromAgent(ticket, ".", AgentsLeaving()) for ticket in range(3)]


def test_a_write_that_is_cut_short_is_completed_by_the_next(tmp_path):
    mailbox = Mailbox(tmp_path)
    writer, limits = mailbox.news.writer(1), resource.getrlimit(resource.RLIMIT_FSIZE)
    writer.send(NEWS[:1])
    resource.setrlimit(resource.RLIMIT_FSIZE, (writer.path.stat().st_size + 10, limits[1]))
    try:
        writer.send(NEWS[1:2])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert writer.is_behind
    assert mailbox.news.read() == NEWS[:1]
    writer.send(NEWS[2:])
    assert mailbox.news.read() == NEWS[1:]


def test_an_order_that_can_t_be_written_goes_out_with_the_next_look(tmp_path):
    mailbox = Mailbox(tmp_path / "not yet")
    client = MailboxClient(mailbox, 1, Wakeup())
    client.send(order := ToAgent(0, ".", Dismiss()))
    mailbox.folder.mkdir()
    client.collect()
    assert mailbox.orders.read() == [order]


@pytest.mark.parametrize("failing_read", range(3))
def test_no_news_is_lost_to_a_failed_read_even_at_the_job_s_end(
    tmp_path, monkeypatch, failing_read
):
    mailbox, read, reads = Mailbox(tmp_path), FileFollower.read_lines, iter(range(99))
    mailbox.news.writer(1).send(NEWS[:1])
    mailbox.news.writer(2).send(NEWS[1:])
    mailbox.asides.writer(2).send([])

    def read_lines(*arguments, **options):
        if next(reads) == failing_read:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return read(*arguments, **options)

    monkeypatch.setattr(FileFollower, "read_lines", read_lines)
    assert asyncio.run(MailboxClient(mailbox, 1, Wakeup()).collect_last()) == NEWS


def test_a_torn_line_of_console_output_is_passed_over(tmp_path):
    mailbox, lines = Mailbox(tmp_path), FromAgent(1, ".", Lines("rank 0", False, ["hello"]))
    mailbox.asides.writer(1).send([lines])
    whole = mailbox.asides.path(1).read_bytes()
    mailbox.asides.path(1).write_bytes(whole[:20] + whole + whole)
    assert mailbox.asides.read() == [lines]
