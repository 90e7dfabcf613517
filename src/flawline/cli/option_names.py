"""Rewrites the parameter names in the library's messages, such as `threshold`, as options of the running command."""

import logging
import re
from collections.abc import Iterable
from typing import Any

_BACKTICKED_NAME = re.compile(r"`(\w+)`")


class OptionNameTranslator(logging.Filter):
    """Translates text for the running command. As a handler's filter, it translates log messages."""

    def __init__(self) -> None:
        """Start with no options, which leaves all text unchanged."""
        super().__init__()
        self._options_by_name: dict[str, str] = {}

    def set_parameters(self, parameters: Iterable[Any]) -> None:
        """Take the options from a typer command's `parameters`, by their Python names and by their flags' names."""
        self._options_by_name = {}
        for parameter in parameters:
            flag = parameter.opts[0]
            if flag.startswith("--"):
                self._options_by_name[parameter.name] = flag
                self._options_by_name[flag.removeprefix("--").replace("-", "_")] = flag

    def translate(self, text: str) -> str:
        """Return `text` with each backticked name of an option replaced by its flag."""
        return _BACKTICKED_NAME.sub(lambda match: self._options_by_name.get(match[1], match[0]), text)

    def filter(self, record: logging.LogRecord) -> bool:
        """Translate the message of `record` in place, and keep the record."""
        if self._options_by_name:
            record.msg = self.translate(record.getMessage())
            record.args = None
        return True


translator = OptionNameTranslator()
