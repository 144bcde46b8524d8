"""A message of several lines, between triple quotes."""

from collections.abc import Iterable, Iterator

FENCE = '"""'


def is_unfinished(text: str) -> bool:
    first, *others = text.rstrip().split("\n")
    return first.startswith(FENCE) and FENCE not in first[len(FENCE) :] and not (others and _closes(others[-1]))


def _closes(line: str) -> bool:
    """Those of a docstring do not, since they come in pairs or are indented."""
    return line.rstrip().endswith(FENCE) and line.count(FENCE) % 2 == 1 and not line[0].isspace()


def unfenced(text: str) -> str:
    inner = text.rstrip().removeprefix(FENCE)
    return inner.removesuffix(FENCE).strip("\n") if text.startswith(FENCE) and inner.endswith(FENCE) else text


def joined(lines: Iterable[str]) -> Iterator[str]:
    """Each line is a message, unless it opens a fence."""
    block: list[str] = []
    for line in lines:
        block.append(line)
        if _closes(line) if len(block) > 1 else not is_unfinished(line):
            yield "\n".join(block)
            block.clear()
    if block:
        yield "\n".join(block)
