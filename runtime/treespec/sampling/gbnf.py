"""Translates a grammar in llama.cpp's GBNF to llguidance's Lark.

GBNF matches character by character, while llguidance's lexer takes the longest lexeme and never goes back. The two
agree when the whole grammar is one lexeme, which is fast and needs it to be without recursion, or when every lexeme is
one character. llguidance's own translation makes lexemes in between, and so loses some replies and meets dead ends.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from graphlib import CycleError, TopologicalSorter
from itertools import groupby
from typing import NamedTuple

from treespec.sampling import regex_cost
from treespec.sampling.format_limits import (
    GRAMMAR_STEPS,
    GRAMMAR_SYMBOLS,
    OPTIONAL_ITEMS,
    REGEX_AMBIGUITY,
    REQUIRED_TEXT,
    Budget,
)
from treespec.sampling.gbnf_parser import CharacterSet, Item, Literal, Rules, parse_gbnf
from treespec.sampling.matcher import refusal
from treespec.sampling.regex_cost import Cost, character_set

_LEXEME_DEPTH = 100  # of rules. A deeper lexeme could overflow the stack of the thread that computes masks
_MANY = 20  # so many characters begin a large part of the vocabulary
_FEW = 3  # so few repetitions cannot divide a text in many ways


def gbnf_to_lark(text: str) -> str:
    """Return the Lark grammar that admits the same replies. Refuse one that is wrong or past the limits."""
    budget = Budget("grammar")
    rules = parse_gbnf(text, budget)
    if _fits_one_lexeme(rules):
        return _write_lexeme(rules)
    summaries = _summarize(rules, budget)
    _refuse_left_recursion(rules, summaries)
    _refuse_ambiguous_recursion(rules, summaries, budget)
    _limit_optional_items(rules, summaries)
    rules = _remove_right_recursion(rules, budget)
    _refuse_ambiguous_repetition(rules, _summarize(rules, budget))
    return _write_rules(rules, budget)


def _references(rules: Rules, name: str) -> Iterator[str]:
    return (item.symbol for items in rules[name] for item in items if isinstance(item.symbol, str))


def _fits_one_lexeme(rules: Rules) -> bool:
    """Tell whether a grammar has no recursion, and is within the limits of a regex."""
    costs: dict[str, Cost] = {}
    depths: dict[str, int] = {}

    def cost_of(item: Item) -> Cost:
        if isinstance(item.symbol, str):
            cost = costs[item.symbol]
        elif isinstance(item.symbol, Literal):
            cost = regex_cost.literal(item.symbol.text)
        else:
            cost = regex_cost.one_of(character_set(*item.symbol))
        return cost if item.is_once else regex_cost.repeat(cost, item.least, item.most)

    for name in _before_cycles({name: list(_references(rules, name)) for name in rules}):
        depths[name] = 1 + max((depths[each] for each in _references(rules, name)), default=0)
        if depths[name] > _LEXEME_DEPTH:
            return False
        costs[name] = regex_cost.alternatives([list(map(cost_of, items)) for items in rules[name]])
        REQUIRED_TEXT.check(costs[name].required, "grammar")
    return "root" in costs and costs["root"].ambiguity <= REGEX_AMBIGUITY.most


class _Summary(NamedTuple):
    """What is known of a rule or an item. Sets of characters are masks."""

    shortest: float = math.inf
    needs: frozenset[int] = frozenset()  # the sets from which its shortest text takes characters
    first: int = 0  # the characters that can begin it
    single: int = 0  # those that match it alone
    running: int = 0  # those of a repetition of many characters that may still be going on at its end


def _summarize(rules: Rules, budget: Budget) -> dict[str, _Summary]:
    """Return each rule's summary, and refuse a rule that never ends."""
    summaries = dict.fromkeys(rules, _Summary())
    users: dict[str, dict[str, None]] = {name: {} for name in rules}
    for name in rules:
        for each in _references(rules, name):
            users[each][name] = None
    pending = dict.fromkeys(rules)
    while pending:
        name, _ = pending.popitem()
        budget.spend(GRAMMAR_STEPS, sum(len(items) + 1 for items in rules[name]))
        options = [_summarize_sequence(name, items, summaries) for items in rules[name]]
        best = min([summaries[name], *options], key=lambda option: option.shortest)
        masks = (
            reduce(int.__or__, each)
            for each in zip(*(option[2:] for option in [summaries[name], *options]), strict=True)
        )
        if (summary := _Summary(best.shortest, best.needs, *masks)) != summaries[name]:
            summaries[name] = summary
            pending |= users[name]
    if endless := [name for name, summary in summaries.items() if summary.shortest == math.inf]:
        raise refusal("grammar", f"the rule {_written_name(endless[-1])} has no way to end")
    return summaries


def _summarize_item(item: Item, summaries: Mapping[str, _Summary]) -> _Summary:
    if isinstance(item.symbol, str):
        summary = summaries[item.symbol]
    elif isinstance(item.symbol, Literal):
        masks = [1 << min(ord(character), 128) for character in item.symbol.text]
        summary = _Summary(len(masks), frozenset(masks), masks[0], masks[0] * (len(masks) == 1))
    else:
        mask = character_set(*item.symbol)
        summary = _Summary(1, frozenset([mask]), mask, mask)
    if item.is_once:
        return summary
    running = summary.running | (_if_many(summary.single) if item.most != item.least else 0)
    shortest, needs = (summary.shortest * item.least, summary.needs) if item.least else (0, frozenset())
    return _Summary(shortest, needs, summary.first, summary.single, running)


def _summarize_sequence(name: str, items: tuple[Item, ...], summaries: Mapping[str, _Summary]) -> _Summary:
    parts = [_summarize_item(item, summaries) for item in items]
    whole = reduce(_concatenate, parts, _Summary(0))
    if items and items[0].symbol == name:  # left recursion repeats the rest
        whole = whole._replace(running=whole.running | _if_many(reduce(_concatenate, parts[1:], _Summary(0)).single))
    REQUIRED_TEXT.check(whole.shortest if whole.shortest < math.inf else 0, "grammar")
    return whole


def _concatenate(a: _Summary, b: _Summary) -> _Summary:
    return _Summary(
        a.shortest + b.shortest,
        a.needs | b.needs if len(a.needs) < _MANY else a.needs,
        a.first | (0 if a.shortest else b.first),
        (0 if b.shortest else a.single) | (0 if a.shortest else b.single),
        b.running | (a.running if b.shortest < math.inf and all(mask & a.running for mask in b.needs) else 0),
    )


def _if_many(characters: int) -> int:
    return characters if characters.bit_count() >= _MANY else 0


def _leading_rules(items: Iterable[Item], summaries: Mapping[str, _Summary]) -> Iterator[str]:
    """Yield the rules that only optional items precede. A repeated one comes twice."""
    for item in items:
        if isinstance(item.symbol, str):
            yield from [item.symbol] * (1 if item.is_once else 2)
        if _summarize_item(item, summaries).shortest:
            return


def _refuse_left_recursion(rules: Rules, summaries: Mapping[str, _Summary]) -> None:
    heads = {name: [each for items in rules[name] for each in _leading_rules(items, summaries)] for name in rules}
    try:
        TopologicalSorter(heads).prepare()
    except CycleError as error:
        name = _written_name(error.args[1][0])
        raise refusal("grammar", f"the rule {name} is left-recursive, which GBNF does not allow") from None


def _refuse_ambiguous_recursion(rules: Rules, summaries: Mapping[str, _Summary], budget: Budget) -> None:
    """Refuse a rule like `sum ::= term ("+" sum)*`, whose cost grows with the square of the reply's length."""
    endings = {name: [list(_leading_rules(items[::-1], summaries)) for items in rules[name]] for name in rules}
    tails = {name: [each for ending in endings[name] for each in ending] for name in rules}
    cyclic = _among_cycles(tails)

    def leads_to(source: str, target: str) -> bool:
        seen, pending = {source}, [source]
        while pending and target not in seen:
            budget.spend(GRAMMAR_STEPS, 1 + len(tails[pending[-1]]))
            found = cyclic.intersection(tails[pending.pop()]) - seen
            seen |= found
            pending += sorted(found)
        return target in seen

    for name in filter(cyclic.__contains__, rules):
        if any(len(ending) > 1 and sum(leads_to(each, name) for each in ending) > 1 for ending in endings[name]):
            reason = f"the rule {_written_name(name)} can end with itself twice over, so a text fits it in many ways"
            raise refusal("grammar", reason)


def _limit_optional_items(rules: Rules, summaries: Mapping[str, _Summary]) -> None:
    """Refuse a long row of optional items, also through rules and counts. Each character costs its square."""
    counts: dict[str, int] = {}

    def count_of(item: Item) -> int:
        if isinstance(item.symbol, str) and not summaries[item.symbol].shortest:
            return counts.get(item.symbol, 1) * (item.most or item.least or 1)
        return int(item.least == 0)

    for name in dict.fromkeys([*_before_cycles({name: list(_references(rules, name)) for name in rules}), *rules]):
        rows = (sum(row) for items in rules[name] for _, row in groupby(map(count_of, items), bool))
        counts[name] = max([1, *rows])
        OPTIONAL_ITEMS.check(counts[name], "grammar")


def _remove_right_recursion(rules: Rules, budget: Budget) -> Rules:
    """Return the grammar with left recursion in place of right recursion, whose cost grows with each repetition.

    For a rule `a` on a cycle, a new rule `a/b` matches the text by which `a` leads to a last item `b`.
    """

    def last_rule(items: tuple[Item, ...]) -> str | None:
        return items[-1].symbol if items and items[-1].is_once and isinstance(items[-1].symbol, str) else None

    tails = {name: [last for items in options if (last := last_rule(items))] for name, options in rules.items()}
    cyclic = _among_cycles(tails)
    changed: Rules = {}
    pending = ["root"]
    while pending:
        if (name := pending.pop()) in changed:
            continue
        new: Rules = {name: [], f"{name}/{name}": [()]} if name in cyclic else {name: rules[name]}
        reached = [name] if name in cyclic else []
        for state in reached:
            for items in rules[state]:
                budget.spend(GRAMMAR_SYMBOLS, len(items) + 1)
                if (last := last_rule(items)) in cyclic:
                    reached += [] if f"{name}/{last}" in new else [last]
                    new.setdefault(f"{name}/{last}", []).append((Item(f"{name}/{state}"), *items[:-1]))
                else:
                    new[name].append((Item(f"{name}/{state}"), *items))
        changed |= new
        pending += [each for rule in new for each in _references(new, rule)]
    return changed


def _before_cycles(graph: Mapping[str, list[str]]) -> Iterator[str]:
    """Yield the nodes that lead to no cycle, each after those that it leads to."""
    sorter = TopologicalSorter(graph)
    with suppress(CycleError):
        sorter.prepare()
    while ready := sorter.get_ready():
        yield from ready
        sorter.done(*ready)


def _among_cycles(graph: Mapping[str, list[str]]) -> set[str]:
    """Return the nodes that are on a cycle, or between two."""
    reverse: dict[str, list[str]] = {name: [] for name in graph}
    for name, targets in graph.items():
        for target in targets:
            reverse[target].append(name)
    return graph.keys() - _before_cycles(graph) - set(_before_cycles(reverse))


def _refuse_ambiguous_repetition(rules: Rules, summaries: Mapping[str, _Summary]) -> None:
    """Refuse a repetition of many characters that can begin anywhere in another. Its cost would grow with the reply."""
    for name, items in ((name, items) for name, options in rules.items() for items in options):
        before = _Summary(0)
        for item in items:
            summary, once = _summarize_item(item, summaries), _summarize_item(Item(item.symbol), summaries)
            running = before.running | (once.running if item.most is None or item.most > _FEW else 0)
            if summary.first & running and _if_many(summary.running & running):
                reason = f"in the rule {_written_name(name)}, nothing separates one repetition from the next"
                raise refusal("grammar", reason)
            before = _concatenate(before, summary)


def _write_lexeme(rules: Rules) -> str:
    names = {name: f"R{index}" for index, name in enumerate(rules)}

    def write(item: Item) -> str:
        symbol = names[item.symbol] if isinstance(item.symbol, str) else _write_terminal(item.symbol)
        return symbol if item.is_once else f"{symbol}{{{item.least},{'' if item.most is None else item.most}}}"

    lines = [_write_rule(names[name], (map(write, items) for items in options)) for name, options in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _write_rules(rules: Rules, budget: Budget) -> str:
    names = {name: f"r{index}" for index, name in enumerate(rules)}
    lines = [f"start: {names['root']}"]

    def add_rule(options: Iterable[Iterable[str]]) -> str:
        lines.append(_write_rule(f"n{len(lines)}", options))
        return f"n{len(lines) - 1}"

    def write(item: Item) -> str:
        if isinstance(item.symbol, Literal):
            budget.spend(GRAMMAR_SYMBOLS, len(item.symbol.text) - 1)
            symbol = " ".join(_write_terminal(Literal(character)) for character in item.symbol.text)
        else:
            symbol = names[item.symbol] if isinstance(item.symbol, str) else _write_terminal(item.symbol)
        if item.is_once:
            return symbol
        # Lark's own counted repetition is ambiguous. Here each count has one rule, which extends the one before.
        budget.spend(GRAMMAR_SYMBOLS, 3 * (item.most or item.least))
        counts, symbol = ['""'], add_rule([[symbol]])
        for _ in range(item.most or item.least):
            counts.append(add_rule([[counts[-1], symbol]]))
        return f"{counts[-1]} {symbol}*" if item.most is None else add_rule([count] for count in counts[item.least :])

    for name, options in rules.items():
        lines.append(_write_rule(names[name], [list(map(write, items)) for items in options]))
    return "\n".join(lines)


def _write_rule(name: str, options: Iterable[Iterable[str]]) -> str:
    return f"{name}: " + " | ".join(" ".join(symbols) or '""' for symbols in options)


def _write_terminal(symbol: Literal | CharacterSet) -> str:
    if isinstance(symbol, Literal):
        return json.dumps(symbol.text, ensure_ascii=False).replace("\x7f", r"\u007f")
    ranges = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in symbol.ranges)
    return f"/[{'^' * symbol.is_negated}{ranges}]/"


def _written_name(name: str) -> str:
    """Return the rule that the user wrote, for one that was made from it."""
    return name.rpartition("/")[2].partition("(")[0][:100]
