"""The command that sets a shell up."""

from leasebook.cli.grammar import every_command
from leasebook.cli.invocation import Invocation
from leasebook.cli.options import BOOK, Commands, operand
from leasebook.lifecycle.refusals import invalid
lazy from leasebook.cli import completion

_SHELLS = ("bash", "zsh", "fish")

COMMANDS = Commands()


@COMMANDS.add(
    "completion", operand("SHELL", ", ".join(_SHELLS))._replace(choices=_SHELLS), without=BOOK
)
def _completion(call: Invocation) -> None:
    """Print a script that completes commands and options.

    In ~/.bashrc, put: eval "$(leasebook completion bash)". For zsh, put the same with its name in
    ~/.zshrc, after compinit.
    """
    if (shell := call.values["shell"]) not in _SHELLS:
        raise invalid("shell", f"must be one of {', '.join(_SHELLS)}, not {shell!r}")
    script = completion.script(every_command().values(), shell)
    call.answer({"script": script}, lambda _: script.splitlines())
