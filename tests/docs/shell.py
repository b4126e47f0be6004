"""The commands in a shell sample, as each program would get them. No shell runs a sample."""

import re
import shlex
from dataclasses import dataclass, field

from tests.docs.pages import Sample

_FUNCTION = re.compile(r'(\w+)\(\) *\{ *(.*?) "\$@"; *\}')
_SEPARATORS, _REDIRECTIONS = {"&&", "||", ";", "|", "&"}, {">", ">>", "<", ">&"}


@dataclass(frozen=True)
class Command:
    sample: Sample
    words: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    folder: str = "."  # from the root of the checkout

    @property
    def program(self):
        return self.words[0].rpartition("/")[2]

    def __str__(self):
        return f"{self.sample} {self.program}"


def script_of(sample):
    """A console sample also shows what its commands print."""
    text = sample.text.replace("\\\n", "")
    return "\n".join(re.findall(r"^\$ (.*)", text, re.M)) if sample.language == "console" else text


def read_commands(sample):
    functions, folder = {}, "."
    for line in script_of(sample).splitlines():
        if definition := _FUNCTION.fullmatch(line):
            functions[definition[1]] = shlex.split(definition[2])
            continue
        for words in _split(line):
            variables = {}
            while words and re.match(r"\w+=", words[0]):
                name, _, value = words.pop(0).partition("=")
                variables[name] = value
            if words[:1] == ["cd"]:
                folder = words[1]
            elif words:
                words[:1] = functions.get(words[0], words[:1])
                yield Command(sample, words, variables, folder)


def _split(line):
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands = [[]]
    for word in lexer:
        if word in _SEPARATORS:
            commands.append([])
        elif word in _REDIRECTIONS:
            next(lexer)
        elif word != "...":  # which stands for the reader's own flags
            commands[-1].append(word)
    return commands
