"""A page that shows each round's tree. It is one file, with no script, and all text in it is escaped."""

from collections.abc import Callable, Iterator, Sequence
from html import escape
from importlib.resources import files
from string import Template

from treespec.api.model import Model
from treespec.core.outputs import Reply
from treespec.core.tree import Source, Tree
from treespec.engine.scheduler import Step
from treespec.errors import TreespecError

_SOURCES = {
    Source.MATCH: "a match in the text",
    Source.RECYCLED: "recycled logits",
    Source.WARM: "the warm table",
    Source.NETWORK: "the drafter",
    Source.GRAMMAR: "the grammar",
}
_VISIBLE = {" ": "\N{OPEN BOX}", "\n": "\N{RETURN SYMBOL}", "\t": "\N{RIGHTWARDS ARROW TO BAR}"}


class Trace:
    """Notes a model's rounds from now on."""

    def __init__(self, model: Model) -> None:
        if model.is_diffusion:
            raise TreespecError("--trace shows trees, which a diffusion model has none of. Drop it.")
        self._steps: list[Step] = []
        self._loaded = model._session.loaded
        model._session.watcher = self._steps.append

    def page(self, reply: Reply, summary: str) -> str:
        tokenizer, rounds = self._loaded.tokenizer, [step for step in self._steps if step.tree]

        def spelled(token: int) -> str:
            text = tokenizer.decode([token], skip_special_tokens=False) or f"#{token}"
            return escape(
                "".join(_VISIBLE.get(each, each if each.isprintable() else ascii(each)[1:-1]) for each in text)
            )

        sections = (_section(*each, spelled) for each in enumerate(zip(rounds, reply.accepted, strict=False), 1))
        return Template(files("treespec.diagnostics").joinpath("trace.html").read_text("utf-8")).substitute(
            model=escape(self._loaded.bundle.manifest.source),
            summary=escape(summary),
            legend="".join(f"<span>{_dots(source)} {name}</span>" for source, name in _SOURCES.items()),
            reply=escape(reply.text),
            rounds="\n".join(sections),
        )


def _section(number: int, outcome: tuple[Step, int], spelled: Callable[[int], str]) -> str:
    step, emitted = outcome  # a stop may have cut the round's tokens short
    assert step.tree
    heading = f"Round {number}: {emitted} of {len(step.tree)} rows gave a token, in {1000 * step.seconds:.1f} ms"
    nodes = "".join(_nodes(step.tree, 0, step.path[: emitted + 1], step.tokens[:emitted], spelled))
    return f"<section><h2>{heading}</h2><ul>{nodes}</ul></section>"


def _nodes(
    tree: Tree, node: int, path: Sequence[int], tokens: list[int], spelled: Callable[[int], str]
) -> Iterator[str]:
    kind = "root" if node == 0 else "accepted" if node in path else "rejected"
    chance = f"<small>{tree.probabilities[node]:.0%}</small>" if node and tree.probabilities[node] else ""
    yield f'<li><b class="{kind}"><code>{spelled(tree.tokens[node])}</code>{_dots(tree.sources[node])}{chance}</b><ul>'
    if node == path[-1] and len(tokens) == len(path):
        yield f'<li><b class="sampled"><code>{spelled(tokens[-1])}</code></b></li>'
    children = (child for child, parent in enumerate(tree.parents) if parent == node)
    for child in sorted(children, key=lambda child: child not in path):
        yield from _nodes(tree, child, path, tokens, spelled)
    yield "</ul></li>"


def _dots(sources: int) -> str:
    return "".join(f'<i class="{each.name}" title="{name}"></i>' for each, name in _SOURCES.items() if sources & each)
