"""The code blocks of the README and the docs."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]

_FENCE = re.compile(
    r"^(?: *<!-- not run: (?P<excuse>.+) -->\n)? *```(?P<language>.*)\n(?P<text>(?:.*\n)*?) *```$",
    re.MULTILINE,
)


class Block(NamedTuple):
    language: str
    text: str
    excuse: str | None
    """Why it is not run."""

    @property
    def file(self):
        """The name that the reader is to save it under, if its first line gives one."""
        named = re.match(r"# (\w+\.py)\n", self.text)
        return named and named[1]

    def as_shell(self):
        if self.file:
            return self._replace(language="sh", text=f"cat >{self.file} <<'END'\n{self.text}END\n")
        return self


class Page:
    def __init__(self, path):
        self.path, self.name = path, str(path.relative_to(ROOT)).removeprefix("docs/")
        self.blocks = [
            Block(found["language"], textwrap.dedent(found["text"]), found["excuse"])
            for found in _FENCE.finditer(path.read_text())
        ]

    def texts(self, language):
        """Those of the blocks that are to be run."""
        blocks = map(Block.as_shell, self.blocks)
        return [b.text for b in blocks if b.language == language and not b.excuse]


PAGES = [Page(path) for path in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")))]
