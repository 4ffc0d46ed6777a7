"""The base of every error. It imports nothing of ours, so that each package can use it."""

from typing import Any


class Error(Exception):
    """The base of `Refused`, `StoreError` and `LeaseLost`.

    `code` is stable and `message` is for people. Each entry of `facts` is also an attribute.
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
