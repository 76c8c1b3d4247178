"""An event loop in virtual time, on which many processes of many machines run in an order that a seed fixes.

Each callback belongs to the process that scheduled it. A process that has died gets no more callbacks, so
none of its clean-up runs, and whatever the rest of its last callback does has no effect outside it.
"""

import asyncio
import contextlib
import contextvars
import heapq
import itertools
from collections import deque

EPOCH = 1_800_000_000.0
_OWNER = contextvars.ContextVar("owner")
_LAST_GASPS = 20


class Machine:
    def __init__(self, name):
        self.name = name
        self.wall_s, self.monotonic_s = EPOCH, 1000.0
        """What its two clocks showed at virtual time 0."""


class Process:
    def __init__(self, name, machine):
        self.name, self.machine, self.alive = name, machine, True
        self.held = None
        """While it is paused, the callbacks that have fallen due."""
        self.effects_left = None
        """If set, it dies instead of having one effect more than this."""
        self.on_death = []
        self.context = contextvars.Context()
        self.context.run(_OWNER.set, self)

    def may_act(self):
        """Every edge asks before it lets the process send or store anything."""
        if self.effects_left is not None:
            self.effects_left -= 1
            if self.effects_left < 0:
                self.kill()
        return self.alive

    def kill(self):
        if self.alive:
            self.alive = False
            for act in self.on_death:
                act()


class _Handle:
    __slots__ = ("args", "callback", "context")

    def __init__(self, callback, args, context):
        self.callback, self.args, self.context = callback, args, context or contextvars.copy_context()

    def cancel(self):
        self.callback = None


class _Task(asyncio.Task):
    """A set of tasks would otherwise be in the order of their addresses."""

    def __init__(self, number, coro, **options):
        self.number = number
        super().__init__(coro, **options)

    def __hash__(self):
        return self.number


class Loop(asyncio.AbstractEventLoop):
    def __init__(self, outside):
        self.now = 0.0
        self.outside = self.current = outside
        self._ready, self._timers, self._order = deque(), [], itertools.count()
        self._coroutines, self._tasks = [], []

    def time(self):
        return self.now

    def wall(self):
        return self.current.machine.wall_s + self.now

    def monotonic(self):
        return self.current.machine.monotonic_s + self.now

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := _Handle(callback, args, context))
        return handle

    def call_at(self, when, callback, *args, context=None):
        heapq.heappush(self._timers, (when, next(self._order), handle := _Handle(callback, args, context)))
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.now + delay, callback, *args, context=context)

    def later(self, delay_s, process, callback, *args):
        """Without a process, it happens outside them all."""
        return self.call_at(self.now + delay_s, callback, *args, context=(process or self.outside).context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        task = _Task(len(self._tasks), coro, loop=self, **options)
        self._tasks.append(task)
        return task

    def keep(self, coro):
        """One that may never be started."""
        self._coroutines.append(coro)

    def spawn(self, process, coro):
        return self.create_task(coro, context=process.context.copy())

    def run_in_executor(self, executor, func, *args):
        future = self.create_future()
        self.call_later(0.001, lambda: future.done() or future.set_result(func(*args)))
        return future

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        """Only the tasks of dead processes go unheard: a Supervisor or the network hears all others."""

    def resume(self, process):
        held, process.held = process.held or (), None
        self._ready.extend(held)

    def run(self, coro):
        main, ready, timers = self.spawn(self.outside, coro), self._ready, self._timers
        asyncio._set_running_loop(self)
        try:
            while not main.done():
                if not ready:
                    when, _, handle = heapq.heappop(timers)
                    self.now = max(self.now, when)
                else:
                    handle = ready.popleft()
                owner = self.current = handle.context[_OWNER]
                if handle.callback is None or not owner.alive:
                    continue
                if owner.held is None:
                    handle.context.run(handle.callback, *handle.args)
                else:
                    owner.held.append(handle)
            return main.result()
        finally:
            self._unwind()
            asyncio._set_running_loop(None)

    def _unwind(self):
        """Left to the garbage collector, the tasks' clean-up would run in the middle of another seed."""
        self.current = Process("nobody", self.outside.machine)
        self.current.alive = False
        for coro in [task.get_coro() for task in self._tasks if not task.done()] + self._coroutines:
            with contextlib.suppress(BaseException):
                for _ in range(_LAST_GASPS):
                    coro.throw(asyncio.CancelledError())
