"""Handles on jobs: a client's own methods, with the job's id filled in."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from tycoon_core.messages.inputs import PATIENCE_S
from tycoon_core.messages.jobs import JobInfo

if TYPE_CHECKING:
    from tycoon.client import AsyncClient, Client
    from tycoon.job_input import JobInput

P = ParamSpec("P")
T = TypeVar("T")


class _Handle:
    def __init__(self, info: JobInfo) -> None:
        self.id = info.id
        self.first_info = info
        """The job as it stood when this handle was made. `show()` fetches it afresh."""

    def _bind(self, method: Callable[Concatenate[int, P], T]) -> Callable[P, T]:
        return partial(method, self.id)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.first_info.name!r}>"


class Job(_Handle):
    def __init__(self, client: "Client", info: JobInfo) -> None:
        super().__init__(info)
        self.show = self._bind(client.show)
        self.set_bid = self._bind(client.set_bid)
        self.wait = self._bind(client.wait)
        self.cancel = self._bind(client.cancel)
        self.logs = self._bind(client.logs)
        self.output = self._bind(client.output)
        self.why = self._bind(client.why)
        self.tasks = self._bind(client.tasks)
        self.rerun = self._bind(client.rerun)
        self.outlook = self._bind(client.outlook)
        self.steer = self._bind(client.steer)
        self.send_input = self._bind(client.send_input)

    def stdin(self, patience_s: float = PATIENCE_S) -> "JobInput":
        """The writing end, for a job that was submitted with `stdin="pipe"` or `pty`."""
        from tycoon.job_input import JobInput  # Most jobs do without.

        return JobInput(self.send_input, patience_s)


class AsyncJob(_Handle):
    def __init__(self, client: "AsyncClient", info: JobInfo) -> None:
        super().__init__(info)
        self.show = self._bind(client.show)
        self.set_bid = self._bind(client.set_bid)
        self.wait = self._bind(client.wait)
        self.cancel = self._bind(client.cancel)
        self.logs = self._bind(client.logs)
        self.output = self._bind(client.output)
        self.why = self._bind(client.why)
        self.tasks = self._bind(client.tasks)
        self.rerun = self._bind(client.rerun)
        self.outlook = self._bind(client.outlook)
        self.steer = self._bind(client.steer)
        self.send_input = self._bind(client.send_input)
