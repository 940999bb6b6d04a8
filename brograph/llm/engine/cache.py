"""Which tokens' keys and values lie in which page. The pages form a tree, in which a path is a sequence's prefix."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class Page:
    number: int
    parent: "Page | None"
    tokens: list[int] = field(default_factory=list)
    # Only a full page has any.
    children: list["Page"] = field(default_factory=list)
    users: int = 0


@dataclass(eq=False)
class Held:
    """The pages of one sequence, which hold its first `length` tokens."""

    regime: int
    pages: list[Page] = field(default_factory=list)
    length: int = 0


class Cache:
    """Has `count` pages of `page_length` tokens, and keeps about `kept` of them after their sequences have ended.

    A page takes memory once it is written, so the lowest numbers are used first. `copy(source, page, tokens)` copies
    the start of one to another.
    """

    def __init__(self, count: int, page_length: int, kept: int, copy: Callable[[int, int, int], None]) -> None:
        self.page_length, self._count, self._kept, self._copy = page_length, count, kept, copy
        self.touched = 0
        self._empty: list[int] = []
        self._roots: dict[int, Page] = {}
        # Those that no sequence uses, the longest unused first. A page comes before its parent.
        self._idle: dict[Page, None] = {}

    @property
    def available(self) -> int:
        return self._count - self.touched + len(self._empty) + len(self._idle)

    def longest_prefix(self, tokens: Sequence[int], regime: int) -> Held:
        """Takes the pages that hold the most of `tokens`. That needs up to one more than they fill."""
        held, parent = Held(regime), self._roots.setdefault(regime, Page(-1, None))
        while held.length < len(tokens):
            wanted = tokens[held.length : held.length + self.page_length]
            matches = [(_shared(page.tokens, wanted), not page.users, page) for page in parent.children]
            count, _, page = max(matches, key=lambda match: match[:2], default=(0, False, parent))
            if count == self.page_length or (count == len(page.tokens) > 0 and not page.users):
                self._take(held, page)
            elif count:
                # The rest of that page is another sequence's.
                source = page.number
                self._take(held, self._new_page(parent))
                self._copy(source, held.pages[-1].number, count)
                held.pages[-1].tokens += wanted[:count]
            held.length += count
            if count < self.page_length:
                break
            parent = page
        return held

    def reserve(self, held: Held, count: int) -> None:
        """Makes room for so many more tokens."""
        while len(held.pages) * self.page_length < held.length + count:
            self._take(held, self._new_page(held.pages[-1] if held.pages else self._roots[held.regime]))

    def record(self, held: Held, tokens: Sequence[int]) -> None:
        """Notes that their keys and values have been written."""
        for token in tokens:
            held.pages[held.length // self.page_length].tokens.append(token)
            held.length += 1

    def release(self, held: Held) -> None:
        while held.pages:
            page = held.pages.pop()
            page.users -= 1
            if page.users:
                continue
            assert page.parent is not None
            # What a sibling holds as well is not worth keeping.
            others = (each for each in page.parent.children if each is not page)
            if not page.children and any(_shared(each.tokens, page.tokens) == len(page.tokens) for each in others):
                heapq.heappush(self._empty, self._forget(page))
            else:
                self._idle[page] = None

    def _take(self, held: Held, page: Page) -> None:
        self._idle.pop(page, None)
        page.users += 1
        held.pages.append(page)

    def _new_page(self, parent: Page) -> Page:
        if self._empty:
            number = heapq.heappop(self._empty)
        elif self.touched < self._count and len(self._idle) <= self._kept:
            number, self.touched = self.touched, self.touched + 1
        else:
            number = self._forget(next(iter(self._idle)))
        parent.children.append(Page(number, parent))
        return parent.children[-1]

    def _forget(self, page: Page) -> int:
        assert page.parent is not None
        self._idle.pop(page, None)
        page.parent.children.remove(page)
        return page.number


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens the two start with."""
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
