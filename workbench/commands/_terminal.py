"""Terminal output. Names come from files, so their control characters are printed as escape sequences."""

import re

import click

# C0 and C1 controls except tab and newline, and the bidirectional overrides.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_text(text: str, *, err: bool = False) -> None:
    click.echo(escape_control_characters(text), err=err)
