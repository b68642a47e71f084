"""The keys of a record or message, each taken once, so that what was not read is known."""

from collections.abc import Collection
from typing import Any

from .errors import RecordError, excerpt

SWITCHES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


def normal_key(key: str) -> str:
    return key.strip().lower()


def is_empty(value: object) -> bool:
    return value in (None, "", [], {})


class Fields:
    """Keys match in any letter case. A null is the same as no key, since tables pad with them."""

    def __init__(self, given: dict[str, Any], ignored: Collection[str]) -> None:
        self.given = given
        self.left: dict[str, str] = {}  # the spelling of each key that is yet to be taken
        for key, value in given.items():
            name = normal_key(key)
            if value is None or name in ignored:
                continue
            is_taken = name != key and (name in given or name in self.left)
            self.left[key if is_taken else name] = key

    def __contains__(self, name: str) -> bool:
        return name in self.left

    def filled(self, name: str) -> bool:
        return name in self.left and not is_empty(self.given[self.left[name]])

    def take(self, name: str) -> Any:  # noqa: ANN401
        return self.given[self.left.pop(name)] if name in self.left else None

    def take_text(self, name: str) -> str:
        value = self.take(name)
        if not isinstance(value, str):
            raise RecordError(f"{name!r} must be a string, not {excerpt(value)}")
        return value

    def take_switch(self, name: str) -> bool | None:
        value = self.take(name)
        if is_empty(value):
            return None
        if (switch := SWITCHES.get(str(value).strip().lower())) is None:
            raise RecordError(
                f"{name!r} is {excerpt(value)}, but text is learned in full (1) or not at all (0); "
                f"change it, or pass --ignore-key {name}"
            )
        return switch

    def refuse(self, names: Collection[str], where: str) -> None:
        for name in self.left:
            if name in names and self.filled(name):
                raise RecordError(
                    f"{name!r} cannot be used {where}; to train without it, pass "
                    f"--ignore-key {name}"
                )

    def rest(self) -> dict[str, Any]:
        return {key: self.given[key] for key in self.left.values()}
