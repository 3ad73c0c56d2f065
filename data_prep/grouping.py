"""Grouping elements by a key, in their original order."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Element = TypeVar("Element")
Key = TypeVar("Key", bound=Hashable)


def group_by(elements: Iterable[Element], get_key: Callable[[Element], Key]) -> dict[Key, list[Element]]:
    groups = defaultdict(list)
    for element in elements:
        groups[get_key(element)].append(element)
    return dict(groups)
