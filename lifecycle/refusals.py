"""The answer "no", with a stable code and the facts behind it."""

from typing import Any


class Refused(Exception):
    """An intent that was not applied. Nothing is stored, so it may succeed later.

    Each entry of `facts` is also an attribute.
    """

    def __init__(self, code: str, message: str, **facts: Any) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.facts = facts

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["facts"][name]
        except KeyError:
            raise AttributeError(name) from None


class Unobserved(Exception):
    """The intent is new and needs a look at files or hosts before it can be decided."""

    def __init__(self, subjects: tuple[Any, ...] = ()) -> None:
        super().__init__(subjects)
        self.subjects = subjects


def invalid(field: str, problem: str) -> Refused:
    return Refused("invalid_argument", f"{field} {problem}", field=field)
