"""What users do, through the client's own session, and what they are told."""

import asyncio
import contextlib
import itertools

from faults.auditor import Listing, Submission, Transfer
from faults.world import GIB, key_of
from tycoon.async_transport import AsyncTransport
from tycoon_core import routes, tokens
from tycoon_core.errors import TycoonError
from tycoon_core.messages.accounts import NewAccount, TransferRequest
from tycoon_core.messages.jobs import JobQuery, JobsQuery
from tycoon_core.messages.specs import BidRequest, JobSpec

PEOPLE = ("ada", "bob", "cyd")
_MICROS = 1_000_000


def _micros(credits):
    return None if credits is None else round(credits * _MICROS)


class Users:
    def __init__(self, world):
        self._world, self._random, self._evidence = world, world.random, world.evidence
        self._sessions = {name: world.session(name) for name in ("root", *PEOPLE)}
        self._transport, self._numbers = AsyncTransport(), itertools.count(1)

    async def call(self, name, audience, route, message=None, **options):
        return await self._transport.run(self._sessions[name].call(audience, route, message, **options))

    async def _once(self, record, name, audience, route, message, key):
        """Some users give up at once, and some ask again with the same key until they get an answer."""
        patience_s, doubt = self._random.choice((0, 3, 30)), False
        for _ in range(self._random.choice((1, 1, 3))):
            try:
                reply = await self.call(name, audience, route, message, key=key, patience_s=patience_s)
            except TycoonError as error:
                doubt |= error.code == "outcome_unknown" or key in self._world.network.doubtful_keys
                record.answer = "unknown" if doubt else "refused"
                self._world.note(f"{name} is told of {key}: {error}")
            else:
                record.answer = "acknowledged"
                return reply
        return None

    async def open_accounts(self, balances):
        for name, balance in zip(PEOPLE, balances, strict=True):
            account = NewAccount(name=name, public_key=key_of(name).public, balance=balance)
            await self.call("root", tokens.BANK, routes.OPEN_ACCOUNT, account, patience_s=60)

    async def transfer(self, sender, to, credits):
        transfer = Transfer(sender, f"t{next(self._numbers)}", to, _micros(credits))
        self._evidence.transfers.append(transfer)
        request = TransferRequest(to, credits)
        await self._once(transfer, sender, tokens.BANK, routes.TRANSFER, request, transfer.key)

    async def submit(self, owner, runs, *, after=(), **options):
        """`runs` holds the seconds and the exit code of each run in turn."""
        name = f"j{next(self._numbers)}"
        command = [name, *(f"{seconds}:{code}" for seconds, code in runs)]
        spec = JobSpec(name=name, command=command, after=[each.id for each in after], **options)
        job = Submission(
            name,
            owner,
            tasks=int(spec.array.partition("-")[2]) if spec.array else spec.nodes,
            retries=spec.retries,
            bid_micros=_micros(spec.bid),
            budget_micros=_micros(spec.budget),
            may_be_preempted=bool(spec.mem_bytes and (spec.preemptible or spec.budget)),
            after=tuple(each.name for each in after),
        )
        self._evidence.submissions.append(job)
        self._world.note(f"{owner} submits {name}: {runs} {options}")
        if info := await self._once(job, owner, tokens.BROKER, routes.SUBMIT, spec, name):
            job.id = info.id
        return job

    async def bid(self, job, credits=None, *, budget=None, host=None):
        if credits and job.bid_micros is not None:
            job.bid_micros = max(job.bid_micros, _micros(credits))
        if budget:
            job.budget_micros = max(job.budget_micros, _micros(budget))
        audience = tokens.host_principal(host) if host else tokens.BROKER
        with contextlib.suppress(TycoonError):
            request = BidRequest(bid=credits, budget=budget)
            return await self.call(job.owner, audience, routes.BID, request, timeout_s=4, id=job.id)

    async def cancel(self, job):
        job.cancel = job.cancel or "unknown"
        with contextlib.suppress(TycoonError):
            await self.call(job.owner, tokens.BROKER, routes.CANCEL, patience_s=3, id=job.id)
            job.cancel = "acknowledged"

    async def wait(self, job, wait_s=30):
        with contextlib.suppress(TycoonError):
            query = JobQuery(wait_s)
            info = await self.call(job.owner, tokens.BROKER, routes.JOB, query, patience_s=10, id=job.id)
            job.seen_ended = job.seen_ended or (info.state if info.finished else None)
            return info

    async def listings(self):
        query = JobsQuery(everyone=True, finished=1000)
        return list(map(_listing, await self.call("root", tokens.BROKER, routes.JOBS, query, patience_s=60)))

    async def act(self, random):
        """One thing that a user might do."""
        name = random.choice(PEOPLE)
        if random.random() < 0.4:
            to = random.choice([other for other in PEOPLE if other != name])
            await self.transfer(name, to, random.choice((0.000001, 1, 4.5, 30)))
            return
        runs = [(round(random.uniform(0.1, 2.2) ** 2, 2), random.choice((0, 0, 0, 3))) for _ in range(3)]
        options = self._options(random)
        if "array" in options and random.random() < 0.5:  # Mostly brief enough for batches.
            options["array"] = f"1-{random.randint(10, 40)}"
            runs = [(0.01, 0)] * random.randint(5, 30) + runs[:1]
        job = await self.submit(name, runs, **options)
        if job.id:
            await asyncio.gather(self._meddle(job, random), self.wait(job))

    def _options(self, random):
        options = {}
        if random.random() < 0.85:
            options["bid"] = random.choice((600, 3600, 20_000))
        if random.random() < 0.35:
            options["budget"] = random.choice((0.2, 2, 15))
        if random.random() < 0.5:
            options["retries"] = random.choice((1, 2))
        if random.random() < 0.3:
            options |= {"mem_bytes": 3 * GIB, "preemptible": random.random() < 0.3, "time_s": 60}
        if (shape := random.random()) < 0.25:
            options |= {"array": f"1-{random.randint(2, 4)}", "throttle": random.choice((None, None, 2))}
        elif shape < 0.37:
            options["nodes"] = 2
        elif shape < 0.7:
            options["cpus"] = max(host.cores for host in self._world.hosts.values())
        if random.random() < 0.15 and (known := [job for job in self._evidence.submissions if job.id]):
            options["after"] = [random.choice(known)]
        if random.random() < 0.1:
            options["share"] = 0.6
        return options

    async def _meddle(self, job, random):
        for _ in range(random.randrange(3)):
            await asyncio.sleep(random.random() ** 2 * 5)
            if (choice := random.random()) < 0.25:
                await self.cancel(job)
            elif choice < 0.4 and job.budget_micros:
                await self.bid(job, budget=round(job.budget_micros / _MICROS + 1, 6))
            else:
                host = random.choice((None, None, *self._world.hosts))
                await self.bid(job, random.choice((300, 3600, 10_000)), host=host)


def _listing(info):
    states = ("pending", "running", "succeeded", "failed", "cancelled")
    tasks = info.tasks and {state: getattr(info.tasks, state) for state in states}
    return Listing(info.id, info.name, info.state, _micros(info.spent), info.reason, info.exit_code, tasks)
