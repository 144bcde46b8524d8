"""A page that shows each round's tree. It is one file, with no script, and all text in it is escaped."""

from collections.abc import Callable, Iterator, Sequence
from html import escape
from importlib.resources import files
from string import Template

from treespec.core.outputs import Reply
from treespec.core.tree import Source, Tree
from treespec.decoding.base import Step
from treespec.engine.engine import LLMEngine
from treespec.errors import TreespecError

_SOURCES = {
    Source.MATCH: "a match in the text",
    Source.RECYCLED: "recycled logits",
    Source.WARM: "the warm table",
    Source.NEURAL: "the neural drafter",
    Source.GRAMMAR: "the grammar",
}
_VISIBLE = {" ": "\N{OPEN BOX}", "\n": "\N{RETURN SYMBOL}", "\t": "\N{RIGHTWARDS ARROW TO BAR}"}


class Trace:
    """Collects the rounds of one request, as the observer of its stream."""

    def __init__(self, engine: LLMEngine) -> None:
        if engine.is_diffusion:
            raise TreespecError("--trace shows trees, which a diffusion model has none of. Drop it.")
        self._rounds: list[tuple[Step, float]] = []
        self._model_name, self._tokenizer = engine.name, engine.loaded.tokenizer

    def record(self, step: Step, seconds: float) -> None:
        if step.tree:
            self._rounds.append((step, seconds))

    def page(self, reply: Reply, summary: str) -> str:
        """Return the HTML for the finished reply."""

        def spell(token: int) -> str:
            text = self._tokenizer.decode([token], skip_special_tokens=False) or f"#{token}"
            return escape(
                "".join(_VISIBLE.get(each, each if each.isprintable() else ascii(each)[1:-1]) for each in text)
            )

        rounds = enumerate(zip(self._rounds, reply.accepted, strict=False), 1)
        sections = (
            _render_round(number, step, seconds, emitted, spell) for number, ((step, seconds), emitted) in rounds
        )
        return Template(files("treespec.diagnostics").joinpath("trace.html").read_text("utf-8")).substitute(
            model=escape(self._model_name),
            summary=escape(summary),
            legend="".join(f"<span>{_render_sources(source)} {name}</span>" for source, name in _SOURCES.items()),
            reply=escape(reply.text),
            rounds="\n".join(sections),
        )


def _render_round(number: int, step: Step, seconds: float, emitted: int, spell: Callable[[int], str]) -> str:
    """Render one round. `emitted` is fewer than the step's tokens if the reply ended among them."""
    assert step.tree
    heading = f"Round {number}: {emitted} of {len(step.tree)} nodes gave a token, in {1000 * seconds:.1f} ms"
    nodes = "".join(_render_node(step.tree, 0, step.path[: emitted + 1], step.tokens[:emitted], spell))
    return f"<section><h2>{heading}</h2><ul>{nodes}</ul></section>"


def _render_node(
    tree: Tree, node: int, path: Sequence[int], tokens: list[int], spell: Callable[[int], str]
) -> Iterator[str]:
    kind = "root" if node == 0 else "accepted" if node in path else "rejected"
    chance = f"<small>{tree.probabilities[node]:.0%}</small>" if node and tree.probabilities[node] else ""
    sources = _render_sources(tree.sources[node])
    yield f'<li><b class="{kind}"><code>{spell(tree.tokens[node])}</code>{sources}{chance}</b><ul>'
    if node == path[-1] and len(tokens) == len(path):
        yield f'<li><b class="sampled"><code>{spell(tokens[-1])}</code></b></li>'
    children = (child for child, parent in enumerate(tree.parents) if parent == node)
    for child in sorted(children, key=lambda child: child not in path):
        yield from _render_node(tree, child, path, tokens, spell)
    yield "</ul></li>"


def _render_sources(sources: int) -> str:
    return "".join(f'<i class="{each.name}" title="{name}"></i>' for each, name in _SOURCES.items() if sources & each)
