"""Keeping the mirrors of runs on other hosts up to date, for as long as the dashboard runs."""

import threading
import time
from contextlib import suppress

from runward._batch.transport import LockedOutError
from runward._dashboard.storage import Storage
from runward._model.errors import RunwardError
from runward._model.states import TERMINAL
from runward._remote import mirroring, sites
from runward._remote.connection import UnreachableError, connection_to
from runward._store.files import names_in

GAP_S, ENDED_GAP_S, OUTAGE_GAP_S = 2.0, 60.0, 15.0


def keep_fresh(storage: Storage) -> None:
    threading.Thread(target=_Refresher(storage).run, name="runward-mirrors", daemon=True).start()


class _Refresher:
    """Never prompts. After a refused login it leaves that host alone, until a person has been."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._due_at: dict[str, float] = {}
        self._refused_at: dict[str, float] = {}

    def run(self) -> None:
        while True:
            for name in names_in(self._storage.home):
                with suppress(RunwardError, OSError):
                    self._refresh(name)
            time.sleep(GAP_S)

    def _refresh(self, name: str) -> None:
        folder, now = self._storage.folder(name), time.monotonic()
        if (seen := folder.mirror) is None or not self._storage.holds(folder.root):
            return
        site = sites.site_at(folder)
        if seen.seen_at > self._refused_at.get(site.host, 0.0):
            self._refused_at.pop(site.host, None)
        has_ended = self._storage.open(name).status in TERMINAL
        due_at = max(self._due_at.get(site.host, 0.0), self._due_at.get(name, 0.0) * has_ended)
        if site.host in self._refused_at or now < due_at:
            return
        self._due_at[name], connection_to(site).may_prompt = now + ENDED_GAP_S, False
        try:
            mirroring.refresh(folder, site, is_whole=True)
        except UnreachableError:
            self._due_at[site.host] = now + OUTAGE_GAP_S
        except LockedOutError as error:
            self._refused_at[site.host] = time.time()
            print(f"{error}. To log in: runward status {folder.handle}", flush=True)
