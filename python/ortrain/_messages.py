"""The native code's messages, in the words of this module."""

import re

# Names of files and layers stand in quotes, and whole commands in backticks: those stay as they are.
_FLAG = re.compile(r"(?<!\w)'[^']*'|`[^`]*`|(?<![\w-])--([a-z][a-z0-9-]*)(?: (\d[\w.]*\w|\d))?")


def _keyword(match: re.Match[str]) -> str:
    name, value = match.groups()
    if name is None:
        return match[0]
    return f"`{name.replace('-', '_')}{f'={value}' if value else ''}`"


def in_keywords(message: bytes) -> str:
    """ "--val-split 0.2" becomes "`val_split=0.2`". File names need not be UTF-8."""
    return _FLAG.sub(_keyword, message.decode(errors="replace"))
