"""Keeps passwords out of messages."""

import re

_SCHEME = r"\b(?:rtsps?|rtmps?|https?|mqtts?|udp|tcp)"
_SECRET_NAME = r"(?:pas|pw|token|key|secret|auth|credential|signature)[\w-]{0,20}"
_REDACTIONS = [
    # A password can hold any character, so everything up to the last @ goes. The scheme's separator may be mistyped,
    # or shortened by pathlib.
    (re.compile(rf"(://|{_SCHEME}(?::/*|/+(?=[^\s/:@]*:))).*@", re.IGNORECASE), r"\1***@"),
    # user:password@host without a scheme. A Windows drive is no user.
    (re.compile(r"""(?<![^\s/'"(=])(?![A-Za-z]:[\\/])[^\s:/'"(=]+:(?!/*\*\*\*@)\S+@"""), "***@"),
    # Every maker names its query parameters differently, so the whole query goes.
    (re.compile(r"(?<=[^\s?])\?[^\s=?]+=\S*?(?=[.,;:)']?(?:\s|$))"), "?***"),
    # Properties of a pipeline, and parameters that a camera takes in its path.
    (re.compile(rf"""({_SECRET_NAME}=)("[^"]*"|'[^']*'|\S+)""", re.IGNORECASE), r"\1***"),
]


def redact_credentials(text: str) -> str:
    """Replace the user, password and query of any address in `text`, and any `password=` value, with ***."""
    for pattern, replacement in _REDACTIONS:
        text = pattern.sub(replacement, text)
    return text
