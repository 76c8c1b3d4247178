"""The bank's routes. Each applies a ledger rule, queues the entries, and replies once they are on disk."""

import asyncio
import secrets
import time
from typing import NamedTuple

from tycoon_bank import journal
from tycoon_bank.admission import Admission, Entrance, read_invitations
from tycoon_bank.figures import figures
from tycoon_bank.invitations import Invitation
from tycoon_bank.ledger import Payment
from tycoon_bank.pruning import Pruner
from tycoon_bank.team_routes import Teams
from tycoon_core import permissions, routes, signing, tokens
from tycoon_core.bounds import Bounds
from tycoon_core.errors import Conflict
from tycoon_core.messages import accounts
from tycoon_core.messages.accounts import PEOPLE, AccountInfo, Member
from tycoon_core.messages.settlement import Claim, Directory, DirectoryQuery, VoucherRequest
from tycoon_core.money import to_credits
from tycoon_core.service.listening import Listener
from tycoon_core.service.store import Store
from tycoon_core.service.tasks import Changes, Supervisor
from tycoon_core.service.web import Api, Call, digest
from tycoon_core.signing import Signed

_EXPIRY_SWEEP_S = 60
_EXPIRY_PAUSE_S = 0.1


class BankConfig(NamedTuple):
    """`founders` are registered if they are new: the first administrator, the broker and the first host."""

    cluster: str
    key: signing.Key
    founders: list[Member]
    entrance: Entrance
    bounds: Bounds


async def serve(config: BankConfig, store: Store, listener: Listener, tasks: Supervisor) -> None:
    stored_format = await store.open(journal.FORMAT)
    snapshot = await journal.read_snapshot(store, config.key.public)
    bank = Bank(config, store, snapshot, await read_invitations(store, config.key.public))
    if stored_format < journal.FORMAT:
        store.write("SET", "format", journal.FORMAT)
    await bank.pruner.load()
    tasks.start(store.run())
    tasks.start(bank.pruner.run())
    tasks.start(bank.expire_vouchers())
    tasks.start(bank.teams.keep_lending())
    tasks.start(bank.teams.follow_groups())
    await bank.found()
    await bank.api().serve(listener)


class Bank:
    def __init__(
        self, config: BankConfig, store: Store, snapshot: journal.Snapshot, invitations: list[Invitation]
    ) -> None:
        self._config = config
        self._store = store
        self._ledger = snapshot.ledger
        self._journal = journal.Journal(store, config.key, snapshot)
        self._directory_version = self._journal.length
        self._directory_changes = Changes()
        self.pruner = Pruner(store, config.key, self._journal, config.bounds.keep_journal_s)
        self.teams = Teams(store, self._journal, self._publish)
        self._economy = self.teams.economy
        founders = {member.name for member in config.founders}
        self._admission = Admission(
            config.entrance, config.key, founders, store, self._ledger, invitations, self._record_member
        )

    def api(self) -> Api:
        api = Api(tokens.BANK, self._config.cluster, self._authenticate)
        api.add(routes.ACCOUNTS, self._accounts, ("admin",))
        api.add(routes.OPEN_ACCOUNT, self._open_account, ("admin",))
        api.add(routes.ACCOUNT, self._account, PEOPLE)
        api.add(routes.CHANGE_ACCOUNT, self._change_account, ("admin",))
        api.add(routes.STATEMENT, self._statement, PEOPLE)
        api.add(routes.TRANSFER, self._transfer, PEOPLE)
        api.add(routes.TRANSFER_MANY, self._transfer_many, PEOPLE)
        api.add(routes.AUDIT, self._audit, PEOPLE)
        api.add(routes.DIRECTORY, self._directory, ("broker",))
        api.add(routes.VOUCHER, self._voucher, ("broker",))
        api.add(routes.CLAIM, self._claim, ("host",))
        api.add(routes.OWNERS, self._owners, PEOPLE)
        api.add(routes.SET_OWNER, self._set_owner, ("admin",))
        self._admission.add_to(api)
        self.teams.add_to(api)
        api.monitor.watch_store(self._store.check_writable)
        api.monitor.figures.append(lambda: figures(self._journal))
        return api

    async def found(self) -> None:
        for member in self._config.founders:
            if member.name in self._ledger.members:
                continue
            if member.role == "admin":
                first = accounts.NewAccount(
                    name=member.name, public_key=member.public_key, unix_user=member.unix_user, admin=True
                )
                self._ledger.open_account(first, time.time())
            else:
                self._ledger.enrol(member, time.time())
            self._record_member()
        await self._store.commit()

    async def expire_vouchers(self) -> None:
        more_are_due = False
        while True:
            await asyncio.sleep(_EXPIRY_PAUSE_S if more_are_due else _EXPIRY_SWEEP_S)
            more_are_due = self._ledger.expire_vouchers(time.time())
            self._journal.save()

    async def _authenticate(self, token: str) -> Member:
        return tokens.authenticate(
            token, self._config.cluster, tokens.BANK, self._ledger.members, time.time()
        )

    def _record_member(self) -> None:
        """Working out the teams afresh takes time for every account, and no host is in one."""
        if any(entry.terms and entry.terms[0].role in PEOPLE for entry in self._ledger.entries):
            self.teams.follow_accounts()
        self._publish()

    def _publish(self) -> None:
        self._journal.save()
        self._directory_version = self._journal.length
        self._directory_changes.notify()

    def _people(self) -> list[str]:
        return sorted(name for name, member in self._ledger.members.items() if member.role in PEOPLE)

    def _visible_account(self, call: Call) -> str:
        permissions.check_may_see_account(call.caller, name := call.http.match_info["name"])
        return name

    async def _accounts(self, call: Call, _: None) -> list[AccountInfo]:
        now = time.time()
        infos = [self._economy.info(name, now) for name in self._people()]
        await self._store.commit()
        return infos

    async def _account(self, call: Call, _: None) -> AccountInfo:
        return await self._info(self._visible_account(call))

    async def _info(self, name: str) -> AccountInfo:
        info = self._economy.info(name, time.time())
        await self._store.commit()
        return info

    async def _open_account(self, call: Call, request: accounts.NewAccount) -> AccountInfo:
        def decide() -> AccountInfo:
            now = time.time()
            self._ledger.open_account(request, now)
            self._record_member()
            return self._economy.info(request.name, now)

        info = await self._store.once(call.key, digest(request), decide, AccountInfo)
        if not self._economy.plan.groups and not self._economy.strangers():
            return info
        await self.teams.groups_known()  # They may give it a team, and another income.
        return await self._info(request.name)

    async def _change_account(self, call: Call, change: accounts.AccountChange) -> AccountInfo:
        self._store.check_writable()
        name = call.http.match_info["name"]
        disempowers = change.admin is False or change.public_key is not None
        if disempowers:
            self._admission.check_not_founder(name)
        self._ledger.change_account(name, change, time.time())
        self._record_member()
        if disempowers:
            self._admission.withdraw_those_by(name)
        await self.teams.groups_known()
        return await self._account(call, None)

    async def _owners(self, call: Call, _: None) -> dict[str, str]:
        owners = {host.partition(":")[2]: owner for host, owner in self._ledger.owners().items()}
        await self._store.commit()
        return owners

    async def _set_owner(self, call: Call, ownership: accounts.Ownership) -> accounts.Ownership:
        self._store.check_writable()
        host = tokens.host_principal(call.http.match_info["name"])
        self._ledger.set_owner(host, ownership.owner, time.time())
        self._journal.save()
        await self._store.commit()
        return ownership

    async def _statement(self, call: Call, query: accounts.StatementQuery) -> accounts.Statement:
        info = await self._account(call, None)
        return await self._journal.statements.read(self._ledger, info, query.limit, time.time())

    async def _transfer(self, call: Call, request: accounts.TransferRequest) -> accounts.TransferInfo:
        sender, key = call.caller.name, call.key
        to, micros, transfer_id = request.to, request.micros, key or _new_id(sender)

        def decide() -> accounts.TransferInfo:
            self._ledger.transfer(sender, to, micros, transfer_id, request.memo, time.time())
            self._journal.save()
            entry, receipt = self._journal.length, self._journal.receipt("transfer")
            return accounts.TransferInfo(transfer_id, sender, to, to_credits(micros), entry, receipt)

        return await self._store.once(key, digest(request), decide, accounts.TransferInfo)

    async def _transfer_many(self, call: Call, request: accounts.BatchRequest) -> accounts.BatchInfo:
        sender, key = call.caller.name, call.key
        batch_id = key or _new_id(sender)

        def decide() -> accounts.BatchInfo:
            payments = [  # No key has a space in it, so no single transfer has such an id.
                Payment(each.to, each.micros, f"{batch_id} {index}", each.memo)
                for index, each in enumerate(request.transfers)
            ]
            self._ledger.transfer_all(sender, payments, time.time())
            self._journal.save()
            transfers = [
                accounts.BatchedTransfer(each.reference, each.to, to_credits(each.micros), entry)
                for entry, each in enumerate(payments, self._journal.length - len(payments) + 1)
            ]
            return accounts.BatchInfo(batch_id, sender, transfers, self._journal.batch_receipt(len(payments)))

        return await self._store.once(key, digest(request), decide, accounts.BatchInfo)

    async def _audit(self, call: Call, _: None) -> accounts.AuditReport:
        return await self.pruner.audit()

    async def _directory(self, call: Call, query: DirectoryQuery) -> Directory:
        await self._directory_changes.until(lambda: self._directory_version != query.version, query.wait_s)
        now = time.time()
        standings = {name: self._ledger.standing(name, now) for name in self._people()}
        plan, members = self._economy.plan, list(self._ledger.members.values())
        closed = [name for name, account in self._ledger.accounts.items() if account.closed]
        directory = Directory(
            self._directory_version, members, standings, plan.policy.teams, plan.rights, closed
        )
        await self._store.commit()
        return directory

    async def _voucher(self, call: Call, request: VoucherRequest) -> Signed:
        def decide() -> Signed:
            voucher = self._ledger.issue_voucher(request, time.time())
            self._journal.save()
            return self._config.key.sign(voucher)

        # The amount is left out: a repeat gets the first voucher, whatever the broker would hold by now.
        holder = f"{request.account} {request.host}".encode()
        return await self._store.once(f"{call.caller.name}/{request.id}", holder, decide, Signed)

    async def _claim(self, call: Call, signed: Signed) -> Signed:
        claim = signing.verify(signed, Claim, call.caller.public_key)
        self._store.check_writable()
        try:
            self._ledger.settle(call.caller.name, claim, time.time())
            self._journal.save()
            return self._journal.receipt("claim")
        except Conflict:  # A leader that has been replaced would call its successor's vouchers closed.
            await self._store.check_leads()
            raise
        finally:
            # "Already paid" lets a host forget its claim, so that too is said only of what is on disk.
            await self._store.commit()


def _new_id(sender: str) -> str:
    return f"{sender}/{secrets.token_hex(16)}"
