"""Test doubles: a model whose logits a test dictates, and drafters that are right as often as a test wants."""

import random
import time
from dataclasses import replace
from functools import cache
from itertools import accumulate

import numpy as np

from byte_text import EOS, TEMPLATE, byte_tokenizer
from internals import loaded_of
from treespec.api.model import Model
from treespec.backends.base import TOP_LOGITS
from treespec.backends.cache_pool import CachePool
from treespec.backends.kv_cache import SLOT_BLOCK, KVCache
from treespec.backends.logits import HostLogits
from treespec.bundle.manifest import Bundle
from treespec.bundle.schema import LinearLayers, Manifest, ModelDims, TextSettings
from treespec.core.layers import LinearAttentionSpec
from treespec.core.options import Options
from treespec.core.tree import Tree
from treespec.decoding.base import SequenceSpec
from treespec.decoding.speculative.budget import FixedBudget
from treespec.decoding.speculative.decoder import SpeculativeDecoder
from treespec.decoding.speculative.sequence import SpeculativeSequence
from treespec.decoding.speculative.strategies import Strategy
from treespec.drafters.base import Draft, NoDrafter
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.engine.engine import LLMEngine
from treespec.engine.loader import LoadedModel
from treespec.errors import TreespecError
from treespec.profiling.profile import Profile, ProfileKey
from treespec.sampling.sampler import Sampler
from treespec.text.prompts import PromptEncoder
from treespec.utils.progress import no_progress

PROFILE_KEY = ProfileKey("test", 1, "scripted", "scripted", "fp32", ModelDims(1, 8, 8, 1, 1, 8, 258))


def logits_of(rows, temperature=1.0):
    rows = np.asarray(rows, np.float32)
    ids = np.argsort(-rows, axis=1, kind="stable")[:, :TOP_LOGITS]
    return HostLogits(ids, np.take_along_axis(rows, ids, 1), rows, temperature)


def profile_of(milliseconds):
    """`milliseconds` is a function of the rows."""
    rows = list(range(1, 129))
    return Profile(
        PROFILE_KEY, "measured", "scripted", "test", rows, [0], [[float(milliseconds(count)) for count in rows]]
    )


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class ScriptedCache(KVCache):
    """Its tokens are all that a script reads, so there is nothing to move."""

    token_bytes = 1024

    def _compact(self, path):
        pass

    def _copy_slots(self, source, count):
        pass


class HybridCache(KVCache):
    """Its recurrent state is a checksum of the tokens that have been replayed, and a token's slot is one of its prefix.

    So `check` notices any wrong rewind, copy or restore.
    """

    token_bytes = 1024

    def __init__(self, capacity):
        super().__init__(capacity, 100 * self.token_bytes)
        self.state, self.slots, self.log_bytes = 0, [], 0

    @property
    def nbytes(self):
        return super().nbytes + self.log_bytes

    def check(self):
        sums = list(accumulate(self.tokens, _add_to_checksum, initial=0))
        assert self.state == sums[-1] and self.slots[: len(self.tokens)] == sums[1:]
        assert all(
            length <= len(self.tokens) and state[0] == sums[length] for length, state in self.checkpoints.states.items()
        )

    def add_pending(self, tokens, positions, masks=()):
        self.check()
        super().add_pending(tokens, positions, masks)
        self.log_bytes = max(self.log_bytes, len(self.pending_tokens) * self.state_bytes // 50)

    def read_slots(self, start, end):
        assert start % SLOT_BLOCK == 0 and start < end <= len(self.tokens)
        return [np.array(self.slots[start:end])]

    def append_slots(self, tokens, slots):
        self.slots[len(self.tokens) :] = slots[0].tolist()
        self.tokens += tokens

    def read_state(self):
        return np.full(self.state_bytes // 4, self.state, np.float32)

    def write_state(self, state):
        self.state = 0 if state is None else int(state[0])

    def free_log(self):
        assert not self.pending_tokens
        self.log_bytes = 0

    def _compact(self, path):
        sums = list(accumulate((self.pending_tokens[index] for index in path), _add_to_checksum, initial=self.state))
        self.state, self.slots[len(self.tokens) :] = sums[-1], sums[1:]

    def _copy_slots(self, source, count):
        self.slots = source.slots[:count]


def _add_to_checksum(checksum, token):
    return (checksum * 31 + token + 1) % 16_777_213  # which float32 holds exactly


class ScriptedBackend:
    """Each row's logits are `script(tokens that the row sees)`, so a wrong mask or commit changes the text."""

    name = "scripted"
    prefill_chunk = 16
    buckets = ()
    max_tree_depth = None
    max_sequences, min_turn_s = 8, 0.0
    context = computed = 0  # the committed tokens at the last forward pass, and the tokens of all passes together

    def __init__(self, script, capacity=4096, milliseconds=lambda rows: 0, is_hybrid=False):
        self.script, self.capacity, self.milliseconds = script, capacity, milliseconds
        self.clock, self.is_hybrid = Clock(), is_hybrid
        self.passes = []  # the size of each batch
        self.shared_passes = []  # the size of each batch, for each call of `forward_many`

    def new_cache(self):
        return (HybridCache if self.is_hybrid else ScriptedCache)(self.capacity)

    def forward(self, batch, cache):
        cache.add_pending(batch.tokens.tolist(), batch.positions.tolist())
        assert len(cache.tokens) + len(cache.pending_tokens) <= self.capacity
        texts = [cache.tokens + np.array(cache.pending_tokens)[mask].tolist() for mask in batch.attention_mask]
        assert [len(text) - 1 for text in texts] == batch.positions.tolist()
        self.context, self.computed = len(cache.tokens), self.computed + len(texts)
        self.passes.append(len(texts))
        self.clock.now += self.milliseconds(len(texts)) / 1000
        return logits_of([self.script(text) for text in texts[batch.logits_start :]], batch.temperature)

    def forward_many(self, batches):
        assert 1 < len({id(each[1]) for each in batches}) == len(batches) <= self.max_sequences
        self.shared_passes.append([batch.size for batch, _ in batches])
        assert sum(self.shared_passes[-1]) <= self.prefill_chunk
        results = []
        for each in batches:
            try:
                results.append(self.forward(*each))
            except TreespecError as error:
                results.append(error)
        return results

    def close(self):
        pass


def peak(token, vocabulary=258):
    return (np.arange(vocabulary) == token) * 30.0


def babble(vocabulary=258):
    """A script whose logits are a random function of the whole text."""
    return lambda text: np.random.default_rng(hash(tuple(text)) % 2**32).normal(0, 2, vocabulary)


class ScriptedDrafter(NoDrafter):
    """`draft(text, limits)` gives each tree."""

    def __init__(self, draft):
        self.draft = draft

    def begin(self, prompt, num_cached):
        self.text = list(prompt)
        return num_cached

    def extend(self, tokens):
        self.text += tokens

    def propose(self, limits):
        return Draft(self.draft(self.text, limits).prefix(limits.nodes + 1))


def random_trees(truth, accuracy, size, vocabulary, seed=0):
    """Drafts of random shape. A node holds the token of `truth` at its position with the chance `accuracy`."""
    generator = random.Random(seed)

    def draft(text, limits):
        tree = Tree.root(text[-1])
        for _ in range(size):
            parent = generator.choice([len(tree) - 1, generator.randrange(len(tree))])
            position = len(text) + tree.depths[parent]
            right = truth[position] if position < len(truth) else 0
            wrong = (right + generator.randrange(1, vocabulary)) % vocabulary
            token = right if generator.random() < accuracy else wrong
            if tree.child(parent, token) is None:
                tree.add(parent, token, tree.probabilities[parent] / 2)
        return tree

    return ScriptedDrafter(draft)


def steps_of(backend, prompt, count, new_strategy, **options):
    """Run one sequence without a scheduler, and yield its steps until it has `count` tokens."""
    options, written = Options.of(options), 0
    if not hasattr(backend, "tests_pool"):  # so that one sequence reuses the prefix of the one before
        backend.tests_pool = CachePool(backend.new_cache)
    spec = SequenceSpec(list(prompt), count, (), options, Sampler(options, prompt))
    clock = getattr(backend, "clock", time.perf_counter)
    sequence = SpeculativeSequence(spec, backend, backend.tests_pool, new_strategy, clock)
    sequence.start(no_progress)
    while written < count:
        work = sequence.propose()
        if step := sequence.accept(backend.forward(work.batch, work.cache)):
            written += len(step.tokens)
            yield step
    sequence.release()


def decoded(backend, prompt, count, drafter=None, budget=None, **options):
    """The first `count` tokens, and the rounds after the prefill."""
    strategy = Strategy(drafter or NoDrafter(), budget or FixedBudget(), 127)
    steps = list(steps_of(backend, prompt, count, lambda *_: strategy, **options))
    return [token for step in steps for token in step.tokens][:count], steps[1:]


def scripted_model(
    script,
    drafter=None,
    context=512,
    tokenizer=None,
    template=TEMPLATE,
    end_ids=(EOS,),
    tool_use=None,
    parallel=8,
    max_sequences=8,
    milliseconds=lambda tokens: 10 + tokens,
    is_hybrid=False,
):
    """The real API over a scripted backend. A `drafter` takes the place of every rule but `off`."""
    tokenizer = tokenizer or byte_tokenizer()
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    longest = max(8, *map(len, tokenizer.get_vocab()))
    text = TextSettings(template, special, list(end_ids), tokenizer.get_vocab_size(), longest, tool_use)
    shape = replace(
        PROFILE_KEY.shape, linear=LinearLayers(1, LinearAttentionSpec(1, 1, 8, 8, 4)) if is_hybrid else None
    )
    bundle = Bundle(None, Manifest("test", "fp32", shape, context, context, None, text, {}, "head", {}, {}))
    encoder, profile = PromptEncoder(tokenizer, text, context), profile_of(milliseconds)
    backend = ScriptedBackend(script, context, is_hybrid=is_hybrid)
    backend.max_sequences = max_sequences
    decoder = SpeculativeDecoder(backend, WarmTable.empty(), lambda progress: profile, None)
    if drafter:
        decoder.strategies.choose = lambda rule, *_: Strategy(
            NoDrafter() if rule == "off" else drafter, FixedBudget(), 127
        )
    loaded = LoadedModel(bundle, backend, decoder, PROFILE_KEY, tokenizer, encoder, no_progress, parallel=parallel)
    return Model(LLMEngine(loaded))


def reciting_model(answer, **settings):
    """A scripted model that replies with `answer(the prompt's text)`."""
    tokenizer = byte_tokenizer()
    cue = "".join(map(chr, tokenizer.encode("[assistant]").ids))

    @cache
    def reply_to(prompt):
        return [*tokenizer.encode(answer(tokenizer.decode(list(map(ord, prompt))))).ids, EOS]

    def script(text):
        prompt, found, written = "".join(map(chr, text)).rpartition(cue)
        return peak(reply_to(prompt)[len(written)] if found and len(written) < len(reply_to(prompt)) else EOS)

    return scripted_model(script, **settings)


def saying_model(*pieces, added=(), special=(), otherwise=None, **settings):
    """A scripted model that tries to say `pieces`. One that is an `added` or `special` token is that token, and any
    other is spelled out byte by byte. Once a constraint has made it stray, its logits are random."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(added))
    tokenizer.add_special_tokens(list(special))
    spell = byte_tokenizer().encode
    said = [[tokenizer.token_to_id(each)] if each in (*added, *special) else spell(each).ids for each in pieces]
    wanted = [*(token for ids in said for token in ids), EOS]
    return replying_model(tokenizer, lambda prompt: wanted, otherwise, **settings)


def replying_model(tokenizer, reply, otherwise=None, **settings):
    """A scripted model that tries to write the ids `reply(prompt)`. Once it has strayed, its logits are `otherwise`."""
    size, starts = tokenizer.get_vocab_size(), []
    otherwise, reply = otherwise or babble(size), cache(reply)

    def script(text):
        wanted, written = reply(tuple(text[: starts[-1]])), text[starts[-1] :]
        is_on_track = len(written) < len(wanted) and written == wanted[: len(written)]
        return otherwise(text) + (peak(wanted[len(written)], size) if is_on_track else 0)

    model = scripted_model(script, tokenizer=tokenizer, **{"context": 4096, **settings})
    decoder = loaded_of(model).decoder
    new_sequence = decoder.new_sequence
    decoder.new_sequence = lambda spec: starts.append(len(spec.prompt)) or new_sequence(spec)
    return model


def prompt_text(model, prompt, **options):
    return loaded_of(model).tokenizer.decode(model.tokenize(prompt, **options), skip_special_tokens=False)
