"""Chat messages of several lines, which are typed between triple quotes."""

from collections.abc import Iterable, Iterator

FENCE = '"""'


def is_unfinished(text: str) -> bool:
    """Tell whether the text opens triple quotes that it has not closed yet."""
    first, *others = text.rstrip().split("\n")
    return first.startswith(FENCE) and FENCE not in first[len(FENCE) :] and not (others and _closes(others[-1]))


def _closes(line: str) -> bool:
    """Tell whether a line closes the quotes. A docstring's quotes do not, since they are paired or indented."""
    return line.rstrip().endswith(FENCE) and line.count(FENCE) % 2 == 1 and not line[0].isspace()


def strip_fence(text: str) -> str:
    """Remove the triple quotes around a message, if it has them."""
    inner = text.rstrip().removeprefix(FENCE)
    return inner.removesuffix(FENCE).strip("\n") if text.startswith(FENCE) and inner.endswith(FENCE) else text


def join_fenced_lines(lines: Iterable[str]) -> Iterator[str]:
    """Yield each line as a message, but the lines between triple quotes as one."""
    block: list[str] = []
    for line in lines:
        block.append(line)
        if _closes(line) if len(block) > 1 else not is_unfinished(line):
            yield "\n".join(block)
            block.clear()
    if block:
        yield "\n".join(block)
