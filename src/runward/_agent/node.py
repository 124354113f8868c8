"""What groups and validations need from the agent that hosts them."""

from typing import Protocol

from runward._agent.protocol import Aside
from runward._agent.servers import Servers
from runward._core.events import FromGroup, ValidationGone
from runward._store.folder import Folder


class Node(Protocol):
    servers: Servers

    def tell(self, folder: Folder, message: FromGroup | ValidationGone | Aside) -> None:
        """Pass a message to the controller."""

    def check_lease(self) -> None:
        """Returns only if the controller still holds the run."""
