"""Every method of both clients. A job's handle only calls these."""

import asyncio
import inspect
from collections.abc import Iterator
from functools import partial

from tycoon import AsyncClient, Client, Executor
from tycoon.bidding import HoldShare
from tycoon_core.messages.inputs import Input
from width.timing import timed


def given(*arguments, **options):
    return arguments, options


ARGUMENTS = {
    **dict.fromkeys(
        ["token", "jobs", "hosts", "scheduler", "quote", "balance", "arrears", "statement", "audit"],
        lambda _: given(),
    ),
    **dict.fromkeys(
        ["accounts", "invite_host", "invitations", "owners", "teams", "policy", "export_teams", "usage"],
        lambda _: given(),
    ),
    **dict.fromkeys(["job", "show", "output", "logs"], lambda scene: given(scene.job)),
    **dict.fromkeys(["why", "outlook"], lambda scene: given(scene.waiting)),
    **dict.fromkeys(["host", "prices"], lambda scene: given(scene.head)),
    **dict.fromkeys(["add_account", "invite", "add_team"], lambda scene: given(scene.new_name)),
    **dict.fromkeys(["revoke", "close_account"], lambda scene: given(scene.new_account)),
    **dict.fromkeys(["remove_team", "stop_team"], lambda scene: given(scene.new_team)),
    **dict.fromkeys(["team", "start_team"], lambda scene: given(scene.team)),
    "submit": lambda _: given(["true"], require="kind", bid=100),
    "events": lambda _: given(follow=False),
    "set_bid": lambda scene: given(scene.job, 5),
    "wait": lambda scene: given(scene.ended),
    "steer": lambda scene: given(scene.ended, HoldShare(1)),
    "cancel": lambda scene: given(scene.new_job),
    "send_input": lambda scene: given(scene.job, Input(patience_s=3600)),
    "tasks": lambda scene: given(scene.array),
    "rerun": lambda scene: given(scene.new_failed_array),
    "change_host": lambda scene: given("node0", labels={"shelf": scene.new_name}),
    "drain": lambda _: given("node2"),
    "transfer": lambda scene: given(scene.other, 0.01),
    "transfer_many": lambda scene: given([(scene.other, 0.01)] * 100),
    "change_account": lambda scene: given(scene.other, income=100),
    "withdraw_invitation": lambda scene: given(scene.new_invitation),
    "revoke_host": lambda scene: given(scene.new_host),
    "set_owner": lambda scene: given("node1", scene.other),
    "change_team": lambda scene: given(scene.new_team, weight=2),
    "apply_teams": lambda scene: given(scene.teams_file, dry_run=True, force=True),
}
LEFT_OUT = {
    "Client.close": "it only closes sockets",
    "AsyncClient.close": "it only closes sockets",
    "AsyncClient.audit": "the bank does all the work, which three other rows time",
}


def _methods(kind):
    return [name for name in dir(kind) if name[0] != "_" and f"{kind.__name__}.{name}" not in LEFT_OUT]


def missing():
    return sorted({*_methods(Client), *_methods(AsyncClient)} - ARGUMENTS.keys())


def _read_through(result):
    return list(result) if isinstance(result, Iterator) else result


async def _awaited(result):
    if inspect.isasyncgen(result):
        return [each async for each in result]
    return await result if inspect.isawaitable(result) else result


def cases(scene):
    def once(client, finish, name):
        arguments, options = ARGUMENTS[name](scene)
        return timed(lambda: finish(getattr(client, name)(*arguments, **options)))

    def first_result():
        with Executor(1, client=scene.market, require=scene.on_head["require"]) as pool:
            return timed(lambda: pool.submit(abs, -1).result())

    yield "Executor, from nothing to a first result", first_result
    for name in _methods(Client):
        yield f"Client.{name}", partial(once, scene.market, _read_through, name)
    with asyncio.Runner() as loop:
        client = AsyncClient(home=scene.cluster.home, account=scene.account)
        try:
            for name in _methods(AsyncClient):
                yield (
                    f"AsyncClient.{name}",
                    partial(once, client, lambda each: loop.run(_awaited(each)), name),
                )
        finally:
            loop.run(client.close())
