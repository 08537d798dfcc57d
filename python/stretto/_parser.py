"""What the commands' parsers share."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn


class WrongCallError(Exception):
    """A mistake in how the command was called. It ends the command with status 2."""


class Parser(argparse.ArgumentParser):
    _commands: Any = None

    def __init__(self, **options: Any) -> None:
        # The example stays on one line, so that it can be pasted.
        super().__init__(
            formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")

    def command(
        self,
        name: str,
        text: str,
        example: str,
        run: Callable[[argparse.Namespace], int] | None = None,
    ) -> "Parser":
        """Adds a subcommand. `run` gives its exit status."""
        self._commands = self._commands or self.add_subparsers(required=True, metavar="command")
        parser: Parser = self._commands.add_parser(
            name,
            help=text,
            description=text,
            epilog=f"example: {self.prog} {name} {example}",
        )
        parser.set_defaults(run=run)
        return parser


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
