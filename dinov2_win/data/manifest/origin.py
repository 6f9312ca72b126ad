"""Where the values in a column of the manifest have come from."""

from collections.abc import Sequence
from typing import NamedTuple


class Origin(NamedTuple):
    """One source of a column's values. Its words are for people, and decisions rest on the other fields."""

    words: str  # as they follow "from"
    titles: tuple[str, ...] = ()  # of the columns in the user's table, if it is one
    is_one_hot: bool = False

    @classmethod
    def of_columns(cls, titles: Sequence[str], is_one_hot: bool = False) -> "Origin":
        """Return the origin of values that stand in these columns of a table."""
        noun = "columns" if len(titles) > 1 else "column"
        kind = f"one-hot {noun}" if is_one_hot else noun
        return cls(f"the {kind} {', '.join(titles)}", tuple(titles), is_one_hot)

    def followed_by(self, words: str) -> "Origin":
        """Return the same origin, with more said about it."""
        return self._replace(words=self.words + words)


_MOST_NAMED = 5
THE_FOLDERS = Origin("the folders")


def in_words(origins: Sequence[Origin]) -> str:
    """Name these origins, or of many the first few."""
    more = [f"{len(origins) - _MOST_NAMED} more"] if len(origins) > _MOST_NAMED else []
    return " and ".join([*(origin.words for origin in origins[:_MOST_NAMED]), *more])
