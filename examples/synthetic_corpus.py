"""Write a synthetic parallel corpus, from an invented language (.src) to English (.tgt).

The invented language has no word in common with English. It puts the verb last, adjectives after their
noun and prepositions after their phrase, and marks plurals and objects with suffixes, so a model must both
translate and reorder. Words follow a long-tailed distribution, some have a rarer English synonym, and
lists repeat words on purpose. No sentence occurs twice, within a split or across them.
"""

import argparse
import itertools
import random
from pathlib import Path
from typing import NamedTuple

# Most frequent first. "a/b" is one source word, translated as b with probability 0.25.
NOUNS = """dog cat girl boy farmer teacher bird horse doctor/physician king queen sailor baker rabbit friend
student/pupil singer painter tiger goat driver soldier pilot monkey dancer lawyer writer/author nurse frog
hunter poet duck judge tailor miner spider camel guard clown monk"""
ADJECTIVES = """old young small/little big/large happy/glad tired clever/smart brave quiet angry tall kind
hungry proud lazy gentle shy curious polite clumsy"""
VERBS = """saw followed helped/aided called met found watched greeted thanked chased/pursued visited warned
heard joined taught praised fed woke trusted surprised"""
LOCATIONS = (
    "house river market forest/wood garden bridge school road harbour/port castle mill tower well barn"
)
PREPOSITIONS = "near behind beside beyond"
CONJUNCTIONS = "but because while after"


class Phrase(NamedTuple):
    """A source word sequence and its translation."""

    source: list[str]
    target: list[str]


class Grammar:
    """A random sentence generator.

    Args:
        seed: Determines the source words and the sequence of sentences.
    """

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        syllables = [consonant + vowel for consonant in "kmprstvz" for vowel in "aiou"]
        stems = ["".join(pair) for pair in itertools.product(syllables, repeat=2)]
        entries = " ".join([NOUNS, ADJECTIVES, VERBS, LOCATIONS, PREPOSITIONS, CONJUNCTIONS]).split()
        self._stems = dict(zip(entries, self._rng.sample(stems, len(entries)), strict=True))

    def sample_sentence(self) -> tuple[str, str]:
        """Return a source sentence and its translation."""
        phrase = self._sample_clause()
        if self._sample_bernoulli(0.25):
            phrase = _concatenate_phrases(phrase, self._sample_word(CONJUNCTIONS), self._sample_clause())
        return f"{' '.join(phrase.source)}.", f"{' '.join(phrase.target).capitalize()}."

    def _sample_clause(self) -> Phrase:
        subject = self._sample_noun_phrase(case_suffix="")
        verb = self._sample_word(VERBS)
        direct_object = self._sample_noun_phrase(case_suffix="n")
        while self._sample_bernoulli(0.2) and len(direct_object.target) < 8:
            next_object = self._sample_noun_phrase(case_suffix="n")
            direct_object = _concatenate_phrases(direct_object, Phrase(["e"], ["and"]), next_object)
        location = Phrase([], [])
        if self._sample_bernoulli(0.4):
            noun, preposition = self._sample_word(LOCATIONS), self._sample_word(PREPOSITIONS)
            location = Phrase(noun.source + preposition.source, [*preposition.target, "the", *noun.target])
        return Phrase(
            subject.source + location.source + direct_object.source + verb.source,
            subject.target + verb.target + direct_object.target + location.target,
        )

    def _sample_noun_phrase(self, case_suffix: str) -> Phrase:
        (stem,), (noun,) = self._sample_word(NOUNS)
        if self._sample_bernoulli(0.25):
            stem, noun = f"{stem}le", f"{noun}s"
        adjective = self._sample_word(ADJECTIVES) if self._sample_bernoulli(0.5) else Phrase([], [])
        return Phrase([stem + case_suffix, *adjective.source], ["the", *adjective.target, noun])

    def _sample_word(self, word_class: str) -> Phrase:
        entries = word_class.split()
        (entry,) = self._rng.choices(entries, [1 / (rank + 3) for rank in range(len(entries))])
        return Phrase([self._stems[entry]], [entry.split("/")[-1 if self._sample_bernoulli(0.25) else 0]])

    def _sample_bernoulli(self, probability: float) -> bool:
        return self._rng.random() < probability


def _concatenate_phrases(*phrases: Phrase) -> Phrase:
    return Phrase(
        [word for phrase in phrases for word in phrase.source],
        [word for phrase in phrases for word in phrase.target],
    )


def write_corpus(directory: Path, training_pair_count: int, seed: int = 1) -> None:
    """Write {train,valid,test}.{src,tgt}.

    Args:
        directory: The output directory.
        training_pair_count: The size of train. Each other split has a tenth of that, from 1 to 300 pairs.
        seed: The random seed.
    """
    grammar = Grammar(seed)
    held_out_count = max(1, min(300, training_pair_count // 10))
    split_sizes = {"valid": held_out_count, "test": held_out_count, "train": training_pair_count}
    translations: dict[str, str] = {}
    while len(translations) < sum(split_sizes.values()):
        translations.setdefault(*grammar.sample_sentence())
    pairs = iter(translations.items())
    directory.mkdir(parents=True, exist_ok=True)
    for split, size in split_sizes.items():
        sides = zip(*itertools.islice(pairs, size), strict=True)
        for extension, lines in zip(("src", "tgt"), sides, strict=True):
            (directory / f"{split}.{extension}").write_text("\n".join(lines) + "\n", encoding="utf-8")


def contains_other_corpus(directory: Path) -> bool:
    """Return whether writing would replace other files. A generated corpus always has the same first line."""
    if not any(directory.glob("*.src")) and not any(directory.glob("*.tgt")):
        return False
    first_file = directory / "valid.src"
    first_line = Grammar(seed=1).sample_sentence()[0].encode()
    return not (first_file.is_file() and first_file.read_bytes().startswith(first_line))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the output directory for train, valid and test")
    parser.add_argument("--pairs", type=int, default=6000, help="training pairs (default: %(default)s)")
    parser.add_argument("--overwrite", action="store_true", help="replace files of another corpus")
    arguments = parser.parse_args()
    if arguments.pairs < 1:
        parser.error(f"--pairs must be at least 1, but is {arguments.pairs}")
    if not arguments.overwrite and contains_other_corpus(arguments.directory):
        parser.error(f"{arguments.directory} contains another corpus. Pass --overwrite to replace it.")
    write_corpus(arguments.directory, arguments.pairs)
