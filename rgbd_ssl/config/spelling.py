"""One spelling for option names: British, with underscores. The command line also takes American and hyphens."""

import re
from collections.abc import Iterable

BRITISH_SPELLINGS = {
    "color": "colour",
    "optimizer": "optimiser",
    "gray": "grey",
    "center": "centre",
    "solarize": "solarise",
}


def normalise_name(name: str) -> str:
    return re.sub(r"[a-z]+", lambda match: BRITISH_SPELLINGS.get(match[0], match[0]), name.replace("-", "_"))


def normalise_flags(arguments: Iterable[str]) -> list[str]:
    """For argparse parsers, whose dotted flags have underscores (--data.depth_unit) and others hyphens."""
    normalised: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            return [*normalised, argument, *remaining]
        flag, equals, value = argument.partition("=")
        if flag.startswith("--") and " " not in flag:  # As for argparse, an argument with a space is a value.
            name = normalise_name(flag[2:])
            flag = f"--{name if '.' in name else name.replace('_', '-')}"
        normalised.append(flag + equals + value)
    return normalised
