"""Commands that have actions of their own, such as `account add`."""

import argparse
from collections.abc import Callable

Act = Callable[[argparse.Namespace], None]


def add_actions(
    parser: argparse.ArgumentParser, names: str, *, required: bool
) -> Callable[[str, Act, str], argparse.ArgumentParser]:
    """A function that adds one, given its name, the function that becomes `args.act`, and a summary."""
    actions = parser.add_subparsers(required=required, metavar=names)

    def action(name: str, act: Act, summary: str) -> argparse.ArgumentParser:
        chosen: argparse.ArgumentParser = actions.add_parser(name, help=summary, description=summary)
        chosen.set_defaults(act=act)
        return chosen

    return action
