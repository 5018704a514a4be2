"""The command line: parsing and printing only. Each command is the file of its name."""

from __future__ import annotations

import difflib
import importlib
from typing import IO, Any

import click

from shmcache import __version__
from shmcache._pool.copy_threads import BadEnvironment
from shmcache._util.text import printable
from shmcache.errors import ShmCacheError

_COMMANDS = ("daemon", "stats", "tenant", "check", "clear", "destroy", "doctor", "size", "replay")
_OTHER_WORDS = {"start": "daemon", "serve": "daemon", "run": "daemon", "create": "daemon"}


def _usage_error(message: str, ctx: click.Context | None) -> click.UsageError:
    """click quotes what was typed as it is. Only an indented line counts as a line of our own."""
    return click.UsageError("\n  ".join(map(printable, message.split("\n  "))), ctx)


def _with_hint(error: click.UsageError, hint: str) -> click.UsageError:
    return _usage_error(f"{error.format_message()}\n  {hint}", error.ctx)


class _Failure(click.ClickException):
    def show(self, file: IO[Any] | None = None) -> None:
        lines = map(printable, self.message.split("\n"))
        click.echo("error: " + "\n".join(lines), file=file, err=True)


class _Program(click.Group):
    """Imports only the command that runs, so that the daemon carries none of the others."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name
        )
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            raise _with_hint(error, "Name a command first, and then its options.") from None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and not ctx.resilient_parsing:
            close = difflib.get_close_matches(args[0].lower(), _COMMANDS, n=1, cutoff=0.7)
            meant = _OTHER_WORDS.get(args[0].lower()) or next(iter(close), None)
            hint = f"Did you mean {meant!r}?" if meant else f"Choose from {', '.join(_COMMANDS)}."
            ctx.fail(f"No such command {args[0]!r}. {hint}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if error.message.startswith("Got unexpected extra argument"):
                hint = "A pool is named with --pool, and a value with a space needs quotes."
                raise _with_hint(error, hint) from None
            raise _usage_error(error.format_message(), error.ctx) from None
        except BadEnvironment as error:
            raise click.UsageError(str(error)) from None
        except ShmCacheError as error:
            raise _Failure(str(error)) from error
        except BrokenPipeError:
            raise  # click ends quietly, as `shmcache stats | head` should
        except OSError as error:
            where = f"{printable(str(error.filename))}: " if error.filename else ""
            raise _Failure(f"{where}{error.strerror or error}") from error


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="shmcache")
def main() -> None:
    """A node-local KV cache for LLM serving, in POSIX shared memory."""
