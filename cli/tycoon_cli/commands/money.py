"""balance, transfer, statement, currency and audit: the bank."""

import argparse
import contextlib
import sys

import msgspec

from tycoon import Client, Unavailable
from tycoon_cli import arguments, display, exits, status_line, transfer_file
from tycoon_core.messages.accounts import AccountInfo, StatementLine
from tycoon_core.money import format_credits
from tycoon_core.text import printable


def print_balance(account: AccountInfo, arrears: float = 0) -> None:
    held = f", of which {format_credits(account.held)} are set aside at hosts" if account.held else ""
    income, cap = format_credits(account.income), format_credits(account.savings_cap)
    display.print_fields(
        {
            "Account": f"{account.name} ({'closed' if account.closed else account.role})",
            "Unix user": account.unix_user,
            "Team": account.team,
            "Balance": f"{format_credits(account.balance)} credits{held}",
            "Arrears": f"{format_credits(arrears)} credits of rent, which income pays first"
            if arrears
            else None,
            "Income": f"{income} credits/h, up to a balance of {cap}",
            "Own income": f"{format_credits(account.own_income)} credits/h, which it would have outside teams"
            if account.own_income != account.income
            else None,
            "Extra": f"{format_credits(account.extra_income)} credits/h from idle teammates"
            if account.extra_income
            else None,
            "Lent": f"{format_credits(account.lent_income)} credits/h to busy teammates, while it is idle"
            if account.lent_income
            else None,
        }
    )


def balance_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="ACCOUNT", help="another account (administrators)")
    display.add_json(parser)


def balance(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        account, arrears = client.balance(args.name), 0.0
        if args.json:
            display.print_json(account)
            return
        with contextlib.suppress(Unavailable):  # The balance can be had while the broker is down.
            arrears = client.arrears(args.name)
    print_balance(account, arrears)


def transfer_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] TO CREDITS\n       %(prog)s [options] --batch FILE"
    add = parser.add_argument
    # Not nargs="?", with which argparse would refuse an option between the two.
    add("to", metavar="TO", help="an account").required = False
    add("credits", type=arguments.number("amount"), metavar="CREDITS", help="how many").required = False
    add("--batch", metavar="FILE", help="make all or none of its CSV rows TO,CREDITS[,MEMO]; - for stdin")
    add("--memo", default="", metavar="TEXT", help="shown in both statements")
    add("--id", metavar="KEY", help="a transfer repeated with the same key applies once")
    parser.set_defaults(misuse=parser.error)
    display.add_json(parser)


def transfer(args: argparse.Namespace) -> None:
    if args.batch is not None and args.to is None:
        _transfer_batch(args)
        return
    if args.batch is not None or args.credits is None:
        args.misuse("give either TO and CREDITS, or --batch FILE")
    with Client(account=args.account) as client:
        done = client.transfer(args.to, args.credits, memo=args.memo, idempotency_key=args.id)
    if args.json:
        display.print_json(done)
    else:
        print(f"{done.sender} gave {_exact(done.credits)} credits to {done.to} (journal entry {done.entry}).")


def _transfer_batch(args: argparse.Namespace) -> None:
    with sys.stdin.buffer if args.batch == "-" else open(args.batch, "rb") as file:
        rows = transfer_file.read(file, args.memo)
    with Client(account=args.account) as client:
        done = client.transfer_many(rows, idempotency_key=args.id)
    if args.json:
        display.print_json(done)
    else:
        count, total = len(done.transfers), _exact(sum(each.credits for each in done.transfers))
        print(f"{done.sender} gave {total} credits in {count:,} transfer{'s' * (count > 1)}.")


def _exact(credits: float) -> str:
    return f"{credits:,.6f}".rstrip("0").rstrip(".")


def statement_options(parser: argparse.ArgumentParser) -> None:
    balance_options(parser)
    parser.add_argument("--limit", type=int, default=50, metavar="N", help="lines (default: %(default)s)")


def statement(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        report = client.statement(args.name, limit=args.limit)
    if args.json:
        display.print_json(report)
        return
    rows = [[display.local_time(line.at), _signed(line.credits), _subject(line)] for line in report.lines]
    if report.earlier:
        rows.insert(0, ["", _signed(report.earlier), "earlier lines (raise --limit to see them)"])
    rows.append(["", format_credits(report.account.balance), f"balance of {report.account.name}"])
    display.print_table(["WHEN", "CREDITS", "WHAT"], rows)


def _signed(credits: float) -> str:
    return "+" * (credits > 0) + format_credits(credits)


def _subject(line: StatementLine) -> str:
    subject = {
        "opening": "opening balance",
        "income": "income",
        "job": "jobs" if line.job is None else f"job {line.job}",
        "transfer": f"transfer {'from' if line.credits > 0 else 'to'} {line.other}",
        "earnings": f"earned at {line.other.partition(':')[2]}",
        "rebalance": "savings that followed a change of income",
        "closing": f"left by {line.other}"
        if line.credits > 0
        else f"closed; left to {line.other or 'the treasury'}",
    }[line.kind]
    return f"{subject}: {line.memo}" if line.memo else subject


def currency_options(parser: argparse.ArgumentParser) -> None:
    display.add_json(parser)


def currency(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        info, owners = client.policy(), client.owners()
    rules = info.policy.currency
    if args.json:
        display.print_json({**msgspec.structs.asdict(rules), "pool": info.pool, "owners": owners})
        return
    source = (
        "the sum of their members' own incomes" if info.policy.income is None else "as the team file says"
    )
    display.print_fields(
        {
            "Income": f"{format_credits(rules.income)} credits/h for a new account",
            "Opening balance": f"{rules.opening_hours} hours of an account's income",
            "Savings cap": f"{rules.savings_hours} hours of it",
            "Ceiling": f"{rules.ceiling:g} times the cap, where transfers and earnings stop",
            "Teams divide": f"{format_credits(info.pool)} credits/h, {source}" if info.policy.teams else None,
            "Host owners": ", ".join(f"{host}: {owner}" for host, owner in sorted(owners.items())),
        }
    )


def audit_options(parser: argparse.ArgumentParser) -> None:
    display.add_json(parser)


def audit(args: argparse.Namespace) -> int:
    status_line.say("Replaying the journal")
    with Client(account=args.account) as client:
        report = client.audit()
    if args.json:
        display.print_json(report)
    else:
        display.print_fields(
            {
                "Journal entries": f"{report.entries:,}",
                "Replayed": f"{report.replayed:,}, after the signed checkpoint at entry {report.checkpoint:,}"
                if report.checkpoint
                else None,
                "Accounts": f"{report.accounts:,}",
                "Issued": f"{format_credits(report.issued)} credits",
                "Available in accounts": f"{format_credits(report.in_accounts)} credits",
                "Set aside at hosts": f"{format_credits(report.held)} credits",
                "In the treasury": f"{format_credits(report.treasury)} credits",
            }
        )
        for problem in report.problems:
            print(f"Problem: {printable(problem)}")
        print("The books balance." if report.ok else "The audit failed.")
    return 0 if report.ok else exits.FAILED
