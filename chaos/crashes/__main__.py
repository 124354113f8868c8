"""`unshare --mount python -m chaos.crashes SUBJECT`: one subject's power cuts and failed calls."""

import argparse
import errno
import json
import stat
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from random import Random

from chaos.checks import Violation, require
from chaos.crashes import SUBJECTS, power, promises
from chaos.crashes.machine import Machine
from runward import runs

_NEEDS_ROOM = ("create", "mkdir", "write", "rename", "link", "flush")


class Campaign:
    def __init__(self, machine, seed):
        self._machine, self._random, self.violations = machine, Random(seed), 0
        with machine.recording() as recorded:
            require(machine.run_subject() == 0, machine.log.read_text())
        self._changes, self._operations = recorded
        self._code = self._code_in(self._changes)

    def cut_everywhere(self):
        """Check the promises in every state. Returns, for each cut, the states that were new."""
        new = {}
        for cut, how, found in self._states(self._changes):
            new.setdefault(cut, []).append((how, found))
            with self._case(self._describe(cut, how)):
                self._machine.restore(found)
                promises.check(self._machine.disk, self._code)
        return new

    def recover(self, states, most):
        """Carry the run on to its end from one state of each cut, or of `most` cuts."""
        cuts = self._sample(list(states), most)
        for cut in cuts:
            how, found = self._random.choice(states[cut])
            with self._case(f"recovering from {self._describe(cut, how)}"):
                self._machine.restore(found)
                self._finish()
        return len(cuts)

    def needless_flushes(self):
        """Return the places that flush, and those whose flushes break no promise if left out."""
        sites = sorted({change.site for change in self._changes if change.verb == "flush"})
        return sites, [site for site in sites if not self._breaks_without(site)]

    def fail_operations(self, most):
        """Fail one operation of each kind on each kind of file, with each error in turn."""
        cases = [
            (name, self._random.randint(1, count), code)
            for name, count in sorted(self._operations.items())
            for code in (errno.EIO, errno.ESTALE, errno.ENOSPC)
            if code != errno.ENOSPC or name.startswith(_NEEDS_ROOM)
        ]
        machine, cases = self._machine, self._sample(cases, most)
        for name, nth, code in cases:
            with self._case(f"{errno.errorcode[code]} at number {nth} of `{name}`"):
                with machine.recording(failing=(name, nth, code)) as recorded:
                    machine.run_subject()
                said, found = machine.log.read_text(), power.contents(recorded[0], {})
                require("/runward/" not in said, "runward's own traceback was shown")
                machine.restore(found)
                machine.log.write_text(said)
                promises.check(machine.disk, {})
                self._finish()
        return len(cases)

    def _finish(self):
        self._machine.recover()
        export = runs.get(self._machine.disk / promises.RUN).export()
        statuses = {run["status"] for run in (export, *export.get("trials", ()))}
        require(statuses == {"FINISHED"}, f"it ended {statuses}")
        promises.check(self._machine.disk, {})
        promises.check_done_once(self._machine.disk)

    def _states(self, changes, first=0):
        seen = set()
        for cut, pending in enumerate(power.unflushed(changes)):
            for how, lost in power.losses(changes, pending, cut) if cut >= first else ():
                found = power.contents(changes[: cut + 1], lost)
                if (key := hash(found)) not in seen:
                    seen.add(key)
                    yield cut, how, found

    def _breaks_without(self, site):
        first = next(at for at, change in enumerate(self._changes) if change.site == site)
        others = [change for change in self._changes if change.site != site]
        for _, _, found in self._states(others, first):
            self._machine.restore(found)
            try:
                promises.check(self._machine.disk, self._code)
            except Violation:
                return True
        return False

    def _code_in(self, changes):
        prefix = f"{promises.RUN}/code/"
        files = (each for each in power.contents(changes, {}) if stat.S_ISREG(each[1]))
        return {
            name.removeprefix(prefix): data for name, _, data in files if name.startswith(prefix)
        }

    def _sample(self, cases, most):
        return cases if most is None else self._random.sample(cases, min(most, len(cases)))

    def _describe(self, cut, how):
        change = self._changes[cut]
        return f"a cut after change {cut} ({change.verb} {change.path}) that loses {how}"

    @contextmanager
    def _case(self, what):
        try:
            yield
        except Violation as violation:
            self.violations += 1
            if self.violations <= 20:
                print(f"{what}: {violation}\n{self._machine.log.read_text()}", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos.crashes", description=__doc__)
    parser.add_argument("subject", choices=SUBJECTS)
    parser.add_argument("--recoveries", type=int, help="by default, one at every cut")
    parser.add_argument("--failures", type=int, help="by default, all")
    parser.add_argument("--seed", type=int, default=0)
    options, home = parser.parse_args(), Path(tempfile.mkdtemp(prefix="runward-crashes-"))
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", home], check=True)  # It is written a lot.
    try:
        campaign = Campaign(Machine(home, options.subject), options.seed)
        states = campaign.cut_everywhere()
        flushes, needless = ([], []) if campaign.violations else campaign.needless_flushes()
        counts = {
            "cuts": len(states),
            "states": sum(map(len, states.values())),
            "recoveries": campaign.recover(states, options.recoveries),
            "failures": campaign.fail_operations(options.failures),
            "violations": campaign.violations,
        }
    finally:
        subprocess.run(["umount", "--lazy", home], check=True)
        home.rmdir()
    print(json.dumps(counts | {"flushes": flushes, "needless": needless}))
    return int(campaign.violations > 0)


if __name__ == "__main__":
    sys.exit(main())
