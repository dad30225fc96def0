"""A cached function or method, and how each worker comes to share its entries.

A fork has them already. A spawned worker gets them with the pickle of the function or of the instance.
Where it makes the function anew by importing a file, it finds them under the place of that statement.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial, update_wrapper, wraps
from operator import attrgetter
from sys import modules
from types import MethodType
from typing import Any

from dlkit.caching.entries import MISSING, Entries
from dlkit.caching.files import is_starting_a_worker
from dlkit.caching.reads import values_read
from dlkit.caching.store import Store
from dlkit.caching.versions import Versions
from dlkit.common import internals

MOST_STORES = 16  # for the instances of one method, as each is an open file. Further ones share one.
_INHERITED = "dlkit.cached"


class _ByPlace(weakref.WeakValueDictionary[Hashable, Entries]):
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


_by_place = _ByPlace()
_made_at = Counter[Hashable]()


class CachedFunction:
    """`place` is that of the statement that made it, if importing a file runs that."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self, function: Callable[..., Any], limit: int | None, reads: Sequence[str], place: Hashable | None
    ) -> None:
        update_wrapper(self, function, updated=())
        self._entries, self._place = Entries.within(limit), place
        self._reads, self._versions = reads, Versions(patience=10)  # it is not told when an epoch begins
        self._of_instances: dict[int, Entries] = {}
        self._is_method = False
        if place:
            _made_at[place] += 1
            _by_place[place] = self._entries
            internals.process_config().setdefault(_INHERITED, _by_place)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        entries = self._entries
        if self._place and _made_at[self._place] == 1:
            entries = internals.process_config().get(_INHERITED, {}).get(self._place, entries)
        return self._recalled(entries, self.__wrapped__, args, keywords)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self._method if self._is_method else self
        return MethodType(self._method, instance)

    def __set_name__(self, owner: type, name: str) -> None:
        if not hasattr(owner, "__weakref__"):
            raise TypeError(
                f"cached cannot tell instances of {owner.__name__} apart; add '__weakref__' to its __slots__."
            )
        self._is_method = True
        _track_instances(owner)

    @cached_property
    def _method(self) -> Callable[..., Any]:
        function = self.__wrapped__

        @wraps(function, updated=())
        def method(instance: Any, /, *args: Any, **keywords: Any) -> Any:
            return self._recalled(self.entries_of(instance), MethodType(function, instance), args, keywords)

        return method

    def _recalled(
        self, entries: Entries, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        version = None
        if self._reads:
            version = self._versions.of(
                values_read(self._reads, function, getattr(function, "__self__", None))
            )
        key = entries.key((*args, sorted(keywords.items()) or None, version))
        if (value := entries.get(key)) is MISSING:
            return entries.make(key, partial(function, *args, **keywords), {"function": function})
        return value

    def entries_of(self, instance: Any, inherited: Entries | None = None) -> Entries:
        """An instance's store goes when it does, so that the next dataset has the room."""
        known, number = self._of_instances, id(instance)
        if number not in known:
            weakref.finalize(instance, known.pop, number, None).atexit = False
            shared = self._entries.store
            known[number] = inherited or Entries(Store(shared.budget) if len(known) < MOST_STORES else shared)
        elif inherited:
            known[number] = inherited
        return known[number]

    def __getstate__(self) -> dict[str, Any]:
        function = self.__wrapped__
        with suppress(AttributeError, KeyError):  # pickle finds a function by its name, which this has taken
            if attrgetter(function.__qualname__)(modules[function.__module__]) in (self, self._method):
                function.__qualname__ += ".__wrapped__"
        fields = {name: value for name, value in vars(self).items() if name != "_method"}
        return fields | {"_place": None, "_of_instances": {}}


def _methods(kind: type) -> Iterator[CachedFunction]:
    return (each for base in kind.__mro__ for each in vars(base).values() if type(each) is CachedFunction)


def _track_instances(owner: Any) -> None:
    """Give each instance its entries as it is made, before any worker has a copy, and send them along."""
    if sum(type(each) is CachedFunction and vars(each)["_is_method"] for each in vars(owner).values()) > 1:
        return
    own_new, own_reduce = vars(owner).get("__new__"), vars(owner).get("__reduce_ex__")

    def new(kind: type, /, *args: Any, **keywords: Any) -> Any:
        make = own_new or super(owner, kind).__new__
        instance = make(kind) if make is object.__new__ else make(kind, *args, **keywords)
        for method in _methods(type(instance)):
            method.entries_of(instance)
        return instance

    def reduce(instance: Any, protocol: int) -> Any:
        parts = (
            own_reduce(instance, protocol) if own_reduce else super(owner, instance).__reduce_ex__(protocol)
        )
        if isinstance(parts, str) or not is_starting_a_worker():
            return parts
        entries = [method.entries_of(instance) for method in _methods(type(instance))]
        return _with_entries, (*parts[:2], entries), *parts[2:]

    vars(new)["__wrapped__"] = owner.__init__  # so that the class keeps its signature
    owner.__new__, owner.__reduce_ex__ = staticmethod(new), reduce


def _with_entries(make: Callable[..., Any], arguments: tuple[Any, ...], entries: list[Entries]) -> Any:
    instance = make(*arguments)
    for method, own in zip(_methods(type(instance)), entries, strict=False):
        method.entries_of(instance, own)
    return instance
