"""Quoting of command-line overrides, so that a path needs no more quotes than the shell requires.

Hydra's grammar admits only some ASCII characters in an unquoted value, and gives a meaning to
commas, brackets and parentheses. A value keeps that meaning unless it can only be a path.
"""

import os
import re
from collections.abc import Container, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

_OVERRIDE_PATTERN = re.compile(r"\+{0,2}(\w[\w.@/-]*)=(.+)", re.DOTALL)
# A quoted element, an escaped character, or a single character.
_TOKEN_PATTERN = re.compile(r"""(?<![^\[,\s])(['"])(?:\\.|(?!\1).)*\1(?=\s*(?:[],]|$))|\\?.""")
_MULTIRUN_ARGUMENTS = {"-m", "--multirun", "hydra.mode=MULTIRUN"}
_LIST_OPTION = "audio"  # the only path option that also takes a list
_PARSE_FAILURE = object()


def quote_overrides(arguments: Sequence[str], path_options: Container[str]) -> list[str]:
    """Return `arguments` with Hydra's quotes around the values that it would reject or misread.

    Args:
        arguments: the command line, without the program's name.
        path_options: the dotted names of the options whose value is a path.
    """
    is_multirun = not _MULTIRUN_ARGUMENTS.isdisjoint(arguments)
    quoted_arguments = []
    for argument in arguments:
        if match := _OVERRIDE_PATTERN.fullmatch(argument):
            key, value = match.groups()
            if key == "hydra.run.dir" and value[0] == value[-1] == '"':
                # Lightning passes this to the other ranks, without escaping the quotes within it.
                value = value[1:-1] if _parse_value(value) is _PARSE_FAILURE else value
            is_path = key in path_options
            argument = argument[: match.start(2)] + _quote_value(
                value,
                is_path=is_path,
                allows_list=not is_path or key == _LIST_OPTION,
                allows_sweep=is_multirun and key != "out",
            )
        quoted_arguments.append(argument)
    return quoted_arguments


def _quote_value(text: str, *, is_path: bool, allows_list: bool, allows_sweep: bool) -> str:
    """Quote `text` as one string, or quote the elements of its list or sweep."""
    parsed = _parse_value(text)
    if parsed is None or isinstance(parsed, bool):
        return text
    if isinstance(parsed, int | float):
        return _quote_string(text) if is_path else text
    if os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111
        # OmegaConf interpolates even in quotes, unless `${` follows an odd number of backslashes.
        literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
        return text if parsed == literal else _quote_string(literal)
    if isinstance(parsed, str):
        return text

    choices = _split_elements(text) or [text]
    if len(choices) > 1:
        if allows_sweep:
            return _quote_elements(choices, is_path=is_path, allows_list=allows_list)
        # Otherwise Hydra's error explains that a sweep requires --multirun.
        return _quote_string(text) if is_path or "/" in text or parsed is _PARSE_FAILURE else text
    is_enclosed = text[0] + text[-1] in ("[]", "{}")
    if is_enclosed and allows_list and (elements := _split_elements(text[1:-1])):
        if text[0] == "{":  # Hydra has no quotes for the keys of a mapping.
            return text
        return f"[{_quote_elements(elements, is_path=is_path, allows_list=True)}]"
    return _quote_string(text) if parsed is _PARSE_FAILURE or is_enclosed else text


def _quote_elements(elements: list[str], *, is_path: bool, allows_list: bool) -> str:
    return ",".join(
        _quote_value(element.strip(), is_path=is_path, allows_list=allows_list, allows_sweep=False)
        for element in elements
    )


def _split_elements(text: str) -> list[str] | None:
    """Split `text` at commas outside quotes and brackets. Return None for unbalanced brackets."""
    elements, depth = [""], 0
    for token in (match[0] for match in _TOKEN_PATTERN.finditer(text)):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if depth < 0:
            return None
        if token == "," and depth == 0:
            elements.append("")
        else:
            elements[-1] += token
    return None if depth else elements


def _parse_value(text: str) -> Any:
    """Return the value, container or sweep that Hydra reads from `text`, or `_PARSE_FAILURE`."""
    try:
        (override,) = OverridesParser.create().parse_overrides([f"key={text}"])
    except HydraException:
        return _PARSE_FAILURE
    return override if override.is_sweep_override() else override.value()


def _quote_string(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
