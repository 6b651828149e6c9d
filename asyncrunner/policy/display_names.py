"""What to call a job that has no name: the part of its command that sets it apart, as `S013` in `qc in/S013.fq`."""

import re
from collections import defaultdict
from collections.abc import Iterable

from asyncrunner.model.names import GAP

LONGEST = 40  # characters
_WORD = re.compile(r"\d+\.\d+|[^\W_]+")
_READ = 4000  # characters of a command
_RARE = 0.01
_NONE: frozenset[int] = frozenset()


class DisplayNames:
    """Knows the commands of the jobs without a name, or with `is_sample` only some of them."""

    def __init__(self, commands: Iterable[str], is_sample: bool) -> None:
        self._numbers = {command: number for number, command in enumerate({each[:_READ] for each in commands})}
        self._is_sample = is_sample
        # The commands that have a word anywhere, and those that have it in a given place.
        self._with_word: dict[str, set[int]] = defaultdict(set)
        self._with_word_at: dict[tuple[int, str], set[int]] = defaultdict(set)
        for command, number in self._numbers.items():
            for place, word in enumerate(_WORD.findall(command)):
                self._with_word[word].add(number)
                self._with_word_at[place, word].add(number)

    def of(self, command: str, name: str) -> str:
        """A command that was submitted several times also gets its number, as in `S013 #2`."""
        number = name.rpartition("-")[2]
        return self._part_of(command) + (f" #{number}" if number != "1" else "")

    def _part_of(self, command: str) -> str:
        found = list(_WORD.finditer(command := command[:_READ]))
        words, own = [each[0] for each in found], {self._numbers.get(command, -1)}
        others = [len(having := self._with_word.get(word, _NONE)) - len(own & having) for word in words]
        if not any(others):  # it is like no other, so no part says more than the whole
            return _shortened(command.strip())
        places = self._telling_places(words, others, own)
        # A number or a single letter means nothing without the word before it.
        starts = [
            max(0, place - (len(words[place]) == 1 or not any(map(str.isalpha, words[place])))) for place in places
        ]
        if len(whole := _quoted(command, found[starts[0]].start(), found[places[-1]].end())) <= LONGEST:
            return whole
        parts = (
            _quoted(command, found[start].start(), found[end].end()) for start, end in zip(starts, places, strict=True)
        )
        return GAP.join(map(_shortened, parts))

    def _telling_places(self, words: list[str], others: list[int], own: set[int]) -> list[int]:
        """The rarest word, and then whichever rules out most of the commands that are still alike."""
        places = [others.index(min(others))]
        alike = self._with_word.get(words[places[0]], _NONE) - own
        while alike:
            left = [alike & self._with_word_at.get(each, _NONE) for each in enumerate(words)]
            if len(fewest := min(left, key=len)) == len(alike):
                break
            places.append(left.index(fewest))
            alike = fewest
        if self._is_sample:  # a command outside the sample may differ only in another rare word
            rare = (place for place, count in enumerate(others) if count <= _RARE * len(self._numbers))
            places += [place for place in rare if words.index(words[place]) == place][:2]
        return sorted(set(places))


def _quoted(command: str, start: int, end: int) -> str:
    """That part of the command, with an adjacent quote if its partner is inside: `seed '1'`."""
    quotes = {*"'\""}.intersection(command[start:end])
    return command[start - (command[start - 1 : start] in quotes) : end + (command[end : end + 1] in quotes)]


def _shortened(text: str) -> str:
    return text if len(text) <= LONGEST else text[: LONGEST - len(GAP)] + GAP
