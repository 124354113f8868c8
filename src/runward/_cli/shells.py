"""Click's completion classes, with a fault of each corrected.

Its own class for bash expands wildcards and leaves names unquoted, so Enter runs a `$(...)` in one.
"""

import os
import re

from click.shell_completion import (
    BashComplete,
    CompletionItem,
    FishComplete,
    ShellComplete,
    ZshComplete,
    add_completion_class,
    split_arg_string,
)

_BASH = """\
%(complete_func)s() {
    local offer
    while IFS= read -r offer; do
        case $offer in
        plain,*) COMPREPLY+=("${offer#plain,}") ;;
        dir,*) compopt -o dirnames ;;
        file,*) compopt -o default ;;
        esac
    done < <(env COMP_LINE="${COMP_LINE:0:COMP_POINT}" COMP_TAIL="$2" \\
        %(complete_var)s=bash_complete %(prog_name)s)
}
complete -F %(complete_func)s %(prog_name)s
"""

_FISH = """\
function %(complete_func)s
    for offer in (env COMP_LINE=(commandline -cp | string collect) \\
        %(complete_var)s=fish_complete %(prog_name)s)
        set -l parts (string split -m 1 , -- $offer)
        switch $parts[1]
            case plain
                printf '%%s\\n' $parts[2]
            case dir
                __fish_complete_directories $parts[2]
            case file
                __fish_complete_path $parts[2]
        end
    end
end
complete --no-files --command %(prog_name)s --arguments '(%(complete_func)s)'
"""


class _Bash(BashComplete):
    """Completion for bash, which escapes what it puts on the line."""

    source_template = _BASH

    def get_completion_args(self) -> tuple[list[str], str]:
        return _parse(os.environ["COMP_LINE"])

    def format_completion(self, item: CompletionItem) -> str:
        """Bash replaces only the word's tail: what follows a `=`, a `:` or an open quote."""
        head = os.environ["COMP_LINE"].removesuffix(os.environ["COMP_TAIL"])
        _, kept = _parse(head)
        return f"{item.type},{_escaped(item.value.removeprefix(kept), after=head[-1:])}"


class _Fish(FishComplete):
    """Completion for fish, which keeps a name with a comma whole."""

    source_template = _FISH

    def get_completion_args(self) -> tuple[list[str], str]:
        return _parse(os.environ["COMP_LINE"])

    def format_completion(self, item: CompletionItem) -> str:
        word = _whole_word(self, item)
        return f"{item.type},{word}\t{item.help}" if item.help else f"{item.type},{word}"


class _Zsh(ZshComplete):
    """Completion for zsh, which keeps the `--option=` before a value."""

    def format_completion(self, item: CompletionItem) -> str:
        word = _whole_word(self, item)
        return super().format_completion(CompletionItem(word, item.type, item.help))


def register() -> None:
    for shell in (_Bash, _Fish, _Zsh):
        add_completion_class(shell)


def _parse(line: str) -> tuple[list[str], str]:
    """The whole words after the program's name, and the one at the cursor, which may be empty."""
    *words, last = split_arg_string(f"{line}\0")
    return words[1:], last.removesuffix("\0")


def _whole_word(shell: ShellComplete, item: CompletionItem) -> str:
    _, typed = shell.get_completion_args()
    option = re.match(r"-[^=]*=", typed)
    return f"{option[0] if option else ''}{item.value}"


def _escaped(text: str, after: str) -> str:
    if after == "'":
        return text.replace("'", r"'\''")
    if after == '"':
        return re.sub(r'[$`"\\]', r"\\\g<0>", text).replace("!", r'"\!"')
    return re.sub(r"[^\w.,/+%-]", r"\\\g<0>", text)
