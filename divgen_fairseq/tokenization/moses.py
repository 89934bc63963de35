"""The tokenization of Moses' `tokenizer.perl`, built on sacremoses."""

import re

from sacremoses import MosesTokenizer


class PatchedMosesTokenizer(MosesTokenizer):
    """A faster `MosesTokenizer` that treats a line's final period as Moses does."""

    # sacremoses rebuilds these sets, of thousands of letters, for each word that ends in a period.
    _lowercase_letters, _letters = frozenset(MosesTokenizer.IsLower), frozenset(MosesTokenizer.IsAlpha)

    def __call__(self, line: str) -> str:
        """Return the space-separated tokens of `line`."""
        return self.tokenize(line, return_str=True)

    def islower(self, text: str) -> bool:
        return self._lowercase_letters.issuperset(text)

    def isanyalpha(self, text: str) -> bool:
        return not self._letters.isdisjoint(text)

    def handles_nonbreaking_prefixes(self, text: str) -> str:
        """Split off a line's final period even after an abbreviation ("U.S ."), unlike sacremoses."""
        return re.sub(r"(?<=\S)\.$", " .", super().handles_nonbreaking_prefixes(text))
