"""From captions to ids, by a vocabulary of words."""

from pathlib import Path

from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.spelling import composed
from batchwell_service.recipes.captions.vocabulary import END, PAD, START, UNKNOWN, read_vocabulary
from batchwell_service.recipes.captions.words import words


class WordTokenizer:
    def __init__(self, path: Path, max_length: int | None) -> None:
        self.ids = read_vocabulary(path)
        self.pad_id = self.ids.get(PAD, 0)
        self.unknown_id: int | None = self.ids[UNKNOWN]
        self.definition = fingerprint(self.ids)
        self._composed = {composed(word): number for word, number in self.ids.items()}
        self._max_words = max_length and max_length - 2

    def encode(self, captions: list[str]) -> list[list[int]]:
        ids, start, end, unknown = self.ids, self.ids[START], self.ids[END], self.ids[UNKNOWN]

        def look_up(word: str) -> int:
            return ids[word] if word in ids else self._composed.get(composed(word), unknown)

        return [[start, *map(look_up, words(each)[: self._max_words]), end] for each in captions]
