"""Classification of directory names, list file names and column values as train, val or test."""

import re
from collections.abc import Iterable
from pathlib import PurePath

SPLIT_SYNONYMS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval", "evaluation"),
    "test": ("test", "testing"),
}
SCORED_SPLITS = ("val", "test")
_CANONICAL_NAMES = {synonym: split for split, synonyms in SPLIT_SYNONYMS.items() for synonym in synonyms}
_WORD_BOUNDARY = re.compile(r"[-_. ]+|(?<=[a-z])(?=[A-Z])|(?=(?:19|20)\d\d$)")


def get_canonical_split(name: str) -> str | None:
    """train, val or test for one of their synonyms in any letter case."""
    return _CANONICAL_NAMES.get(name.lower())


def classify_split_name(name: str) -> str | None:
    """As `get_canonical_split`, also for a qualified name: train_pbr, scans_test, TestSplit, val2017."""
    splits = {get_canonical_split(word) for word in _WORD_BOUNDARY.split(name) if word.lower() != "dev"} - {None}
    return get_canonical_split(name) or (splits.pop() if len(splits) == 1 else None)


def match_split_names(split: str, names: Iterable[str]) -> list[str]:
    """The `names` that denote `split`. Without a training split, train is every name except val and test."""
    names = list(names)
    canonical = get_canonical_split(split)
    if matches := match_synonyms(split, names):
        return matches
    if canonical == "train":
        unscored_names = [name for name in names if classify_split_name(name) not in SCORED_SPLITS]
        qualified_names = [name for name in unscored_names if classify_split_name(name)]
        return qualified_names or (unscored_names if len(unscored_names) < len(names) else [])
    return [name for name in names if canonical and classify_split_name(name) == canonical]


def match_synonyms(split: str, names: Iterable[str]) -> list[str]:
    """The `names` that equal `split` in any letter case, or else are its synonyms."""
    names = list(names)
    canonical = get_canonical_split(split)
    exact_matches = [name for name in names if name.lower() == split.lower()]
    return exact_matches or [name for name in names if canonical and get_canonical_split(name) == canonical]


def is_training_split(split: str | None) -> bool:
    """Whether `split` explicitly requests training frames, as train, train+val, train_pbr and train.txt do."""
    return "train" in map(classify_split_name, PurePath(split or "").stem.split("+"))
