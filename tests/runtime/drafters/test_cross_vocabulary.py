"""Draft models whose tokenizer and chat template are not the target model's."""

import json
import random
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treespec
from checkpoints import edit_json, make_checkpoint, quick_export
from internals import loaded_of
from scripted import ScriptedBackend, babble, peak, profile_of, steps_of
from trained_tokenizers import KINDS, TEXTS, trained_tokenizer
from treespec.bundle.schema import TextSettings
from treespec.core.beam_search import DEAD, BeamSearchConfig
from treespec.core.options import TREE_RULES, Options
from treespec.core.tree import Tree
from treespec.decoding.speculative.strategies import Strategies
from treespec.drafters.base import DraftPrompt
from treespec.drafters.neural.cross_vocabulary import CrossVocabularyDraftModel
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.text.vocabulary import Vocabulary

PAIRS = [(target, drafter) for target in KINDS for drafter in KINDS if target != drafter]
RULES = [{"tree": rule} for rule in TREE_RULES if rule != "off"] + [{"budget": 1}, {"budget": 40}]
OPENING = "The lamp was lit\n"


def size_of(kind):
    return trained_tokenizer(kind).get_vocab_size()


def draft_model(target, kind, script, capacity=4096):
    text = TextSettings(None, {}, [], size_of(kind), 16)
    vocabulary = Vocabulary(trained_tokenizer(target), size_of(target))
    return CrossVocabularyDraftModel(ScriptedBackend(script, capacity), trained_tokenizer(kind), text, vocabulary, 512)


def reciting(kind, text):
    """A script that knows a text only in its own tokenizer's spelling. It is lost for two tokens after any other."""
    ids, lost = trained_tokenizer(kind).encode(text).ids, babble(size_of(kind))
    vocabulary = Vocabulary(trained_tokenizer(kind), size_of(kind))
    at = {len(vocabulary.join(ids[:count])): count for count in range(len(ids))}

    def script(seen):
        count = at.get(len(vocabulary.join(seen)), 0)
        return peak(ids[count], size_of(kind)) if count and seen[-2:] == ids[:count][-2:] else lost(seen)

    return script


def opening_for(target, kind):
    return trained_tokenizer(target).encode(OPENING + "The").ids, trained_tokenizer(kind).encode(OPENING + "The").ids


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("target", "kind"), PAIRS)
def test_a_drafter_that_knows_the_text_names_nearly_every_token_of_the_targets(target, kind, name):
    text, (prompt, own) = f"{OPENING}The {TEXTS[name]}The end", opening_for(target, kind)
    truth = trained_tokenizer(target).encode(text).ids
    drafter = draft_model(target, kind, reciting(kind, text)).new_drafter(None, DraftPrompt(own, len(prompt)))
    drafter.begin(prompt)
    guesses = [
        drafter.predict(truth[:length], BeamSearchConfig(1, 1, 1))[0].ids[0, 0, 0]
        for length in range(len(prompt), len(truth) - 2)
    ]
    # How spaces are grouped depends on what follows them, and a tag that only one tokenizer has takes many steps.
    least = {"prose": 1, "numbers": 1, "characters": 0.85, "spaces": 0.85, "special tokens": 0.8}[name]
    assert np.mean(np.equal(guesses, truth[len(prompt) : -2])) >= least


def run_auto(target, kind, truth, script, with_drafter=True):
    """Decode `truth` under a fake clock. Return the seconds after the prefill, the rounds and the drafter's passes."""
    prompt, own = opening_for(target, kind)
    backend = ScriptedBackend(lambda text: peak(truth[min(len(text), len(truth) - 1)], size_of(target)))
    backend.milliseconds, model, passes = lambda rows: max(30, 3 * rows), draft_model(target, kind, script), []
    model.backend.clock, model.backend.milliseconds = backend.clock, lambda rows: passes.append(rows) or 2 + 0.1 * rows
    neural = model if with_drafter else None
    strategies = Strategies(WarmTable.empty(), lambda _: profile_of(backend.milliseconds), neural, backend.clock)
    choose = partial(strategies.choose, "auto", None, prompt=DraftPrompt(own, len(prompt)))
    steps = steps_of(backend, prompt, len(truth) - len(prompt), choose)
    tokens, started = next(steps).tokens, backend.clock.now
    rounds = [step.tokens for step in steps]
    assert tokens + [token for each in rounds for token in each] == truth[len(prompt) :]
    return backend.clock.now - started, len(rounds), len(passes)


@pytest.mark.parametrize(("target", "kind"), PAIRS)
def test_auto_gains_from_such_a_drafter(target, kind):
    text = f"{OPENING}The {''.join(TEXTS.values())}"
    run = partial(run_auto, target, kind, trained_tokenizer(target).encode(text).ids, reciting(kind, text))
    (seconds, rounds, _), alone = run(), run(with_drafter=False)
    assert seconds < 0.85 * alone[0] and rounds < 0.65 * alone[1]


@pytest.mark.parametrize("kind", ["digits apart", "sentencepiece"])
def test_a_script_that_the_drafter_does_not_know_pauses_it_and_costs_almost_nothing(kind):
    target, characters = "digits in threes", random.Random(0).choices([chr(0x900 + at) for at in range(900)], k=400)
    truth = trained_tokenizer(target).encode(f"{OPENING}The {''.join(characters)}").ids
    run = partial(run_auto, target, kind, truth, babble(size_of(kind)))
    (seconds, rounds, passes), alone = run(), run(with_drafter=False)[0]
    assert passes < 0.15 * rounds and seconds < 1.03 * alone


@given(pair=st.sampled_from(PAIRS), seed=st.integers(0, 999), capacity=st.sampled_from([2, 5, 12, 4096]))
def test_after_any_tokens_its_predictions_are_distributions_over_the_targets_tokens(pair, seed, capacity):
    (target, kind), generator = pair, random.Random(seed)
    script = babble(size_of(kind))
    model = draft_model(target, kind, lambda seen: 2 * script(seen), capacity)
    drafter, text = model.new_drafter(None), generator.choices(range(size_of(target)), k=3)
    drafter.begin(text)
    for _ in range(3):
        (result,) = drafter.predict(text, BeamSearchConfig(2, 2))
        for ids, log_probs in zip(result.ids[0], result.log_probs[0], strict=True):
            listed = ids[log_probs > DEAD / 2].tolist()
            assert len(set(listed)) == len(listed) and all(0 <= token < size_of(target) for token in listed)
            assert np.exp(log_probs).sum() <= 1.001
        text += [int(result.ids[0, 0, 0]), *generator.choices(range(size_of(target)), k=generator.randrange(3))]


@pytest.mark.parametrize(("after_pause", "most"), [(True, 32), (False, 256)])
def test_a_cache_that_fills_in_the_middle_of_a_reply_costs_a_bounded_time(after_pause, most):
    model = draft_model("digits in threes", "digits apart", lambda seen: peak(0, size_of("digits apart")), 1024)
    drafter, digit = model.new_drafter(None), trained_tokenizer("digits in threes").token_to_id("7")
    drafter.begin(text := [digit] * 1015)
    drafter.prefill(text, len(text))
    model.backend.computed, text = 0, text + [digit] * 20
    drafter.catch_up(text) if after_pause else drafter.evaluate(text, Tree.root(digit))
    assert 0 < model.backend.computed <= most


def checkpoint_with(folder, kind, template, **changes):
    tokenizer = trained_tokenizer(kind)
    ends = {"bos_token_id": tokenizer.token_to_id("<s>"), "eos_token_id": tokenizer.token_to_id("</s>")}
    make_checkpoint(folder, vocab_size=size_of(kind), max_position_embeddings=1024, **ends, **changes)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


TARGET_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n"
    "{% if enable_thinking %}<think>{% endif %}"
)
DRAFTER_TEMPLATE = (
    "{% for m in messages %}{% if 'refuse' in m.content %}{{ raise_exception('no') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
)
TOOL = {"type": "function", "function": {"name": "light", "parameters": {"type": "object", "properties": {}}}}
REQUESTS = [
    {},
    {"temperature": 1.2, "seed": 3},
    {"think": True},
    {"system": "Never refuse."},
    {"raw": True},
    {"schema": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}},
    {"tools": [TOOL], "tool_choice": "required"},
]


@pytest.fixture(scope="module", params=["digits apart", "sentencepiece"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    target = checkpoint_with(folder / "target", "digits in threes", TARGET_TEMPLATE)
    drafter = checkpoint_with(folder / "drafter", request.param, DRAFTER_TEMPLATE)
    with treespec.load(quick_export(target, "int8", drafter=drafter).folder) as model:
        yield model, trained_tokenizer(request.param)


@pytest.mark.parametrize("options", REQUESTS, ids=lambda each: json.dumps(list(each)))
def test_every_rule_writes_what_plain_decoding_does(pair, options, caplog):
    generate = partial(pair[0].generate, "Light 灯台 no. 204800  <s>", max_tokens=16, **options)
    plain = generate(tree="off").token_ids
    assert all(generate(**rule).token_ids == plain for rule in RULES)
    assert "drafter failed" not in caplog.text


def test_the_drafter_reads_the_conversation_in_its_own_template_or_else_as_text(pair):
    (model, tokenizer), loaded = pair, loaded_of(pair[0])

    def read(**options):
        model.reset()
        model.generate("Light the lamp", max_tokens=4, tree="chain", **options)
        return tokenizer.decode(loaded.decoder.neural.caches.caches[0].tokens, skip_special_tokens=False)

    assert read().startswith("user: Light the lamp\nassi")
    assert read(system="Never refuse.").startswith("system\nNever refuse.user\nLight the lamp")
    own = loaded.decoder.neural.encode("Hi", loaded.encoder.prepare("Hi", Options()), Options())
    assert own.target_length == len(model.tokenize("Hi"))


def test_a_later_turn_reuses_the_drafters_cache(pair):
    model, rows = pair[0], []
    backend, chat = loaded_of(model).draft_backend, model.chat(max_tokens=1, tree="chain")
    chat.send(TEXTS["prose"] * 3)
    with pytest.MonkeyPatch.context() as patch:
        forward = backend.forward
        patch.setattr(backend, "forward", lambda batch, cache: rows.append(len(batch.tokens)) or forward(batch, cache))
        chat.send("Go on")
    assert 0 < sum(rows) < 40


def test_on_the_gpu_every_rule_writes_what_plain_decoding_does(gpu_kind, request, tmp_path, empty_home):
    if gpu_kind == "simulated":
        request.getfixturevalue("simulate")()
    small = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    target = checkpoint_with(tmp_path / "target", "digits in threes", TARGET_TEMPLATE, **small)
    drafter = checkpoint_with(tmp_path / "drafter", "sentencepiece", DRAFTER_TEMPLATE, **small)
    bundle = quick_export(target, "int4", backends=["cuda-native"], drafter=drafter)
    with treespec.load(bundle.folder, backend="cuda-native", context=128) as model:
        plain = model.generate("Hi", max_tokens=5, tree="off").token_ids
        for rule in ({"budget": 5}, {"tree": "dominotree", "budget": 3}):
            assert model.generate("Hi", max_tokens=5, **rule).token_ids == plain
        assert loaded_of(model).draft_backend.name == "cuda-native" and not loaded_of(model).decoder.neural.has_failed
