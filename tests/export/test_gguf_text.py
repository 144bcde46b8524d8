"""The tokenizer, templates, end tokens and sampling defaults of a GGUF file.

The SentencePiece files are llama.cpp's. For byte-level tokenizers, test_gguf_vocabularies.py has the real ones.
"""

import json
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import treespec
from byte_text import byte_tokenizer
from gguf_sources import GEMMA4_TAGS, gemma4_tokenizer
from gguf_text import check_formats, metadata_of, varied_text
from trained_tokenizers import TEXTS, trained_tokenizer
from treespec import TreespecError
from treespec.bundle.compatibility import find_different_token
from treespec.core.options import Options
from treespec.text.detokenizer import Detokenizer
from treespec.text.prompts import PromptEncoder
from treespec.text.vocabulary import Vocabulary
from treespec_export.checkpoint import tokenizer as original_files
from treespec_export.checkpoint.config import Config
from treespec_export.checkpoint.gguf.sampling import read_sampling_defaults
from treespec_export.checkpoint.gguf.text_settings import read_text_settings
from treespec_export.checkpoint.gguf.tokenizer import build_tokenizer, check_tokenizer

ROWS = 512
CLOSERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|end|>"]
for_each_file = pytest.mark.parametrize("name", ["llama", "gemma"])


def changed(metadata, **values):
    """Replace values under tokenizer.ggml, or those whose whole keys are given. None removes one."""
    merged = dict(metadata.values) | {key if "." in key else f"tokenizer.ggml.{key}": values[key] for key in values}
    return Config({key: value for key, value in merged.items() if value is not None}, metadata.origin)


def byte_level(original, pre="smollm", **values):
    """Return the metadata that describes a byte-level tokenizer."""
    added, merges = original.get_added_tokens_decoder(), json.loads(original.to_str())["model"]["merges"]
    ids = range(original.get_vocab_size())
    tokens, types = map(original.id_to_token, ids), [4 - added[each].special if each in added else 1 for each in ids]
    own = {"model": "gpt2", "pre": pre, "tokens": list(tokens), "token_type": types, "merges": [*map(" ".join, merges)]}
    return changed(Config({"general.architecture": "llama"}, "model.gguf"), **own | values)


def with_tokens(metadata, spellings, kind):
    """Append tokens of one type."""
    tokens, types = metadata.get("tokenizer.ggml.tokens"), metadata.get("tokenizer.ggml.token_type")
    return changed(metadata, tokens=[*tokens, *spellings], token_type=types + [kind] * len(spellings))


def build(metadata):
    """Return the tokenizer as a bundle's user gets it, from JSON."""
    return Tokenizer.from_str(build_tokenizer(metadata, ROWS).to_str())


def settings_of(metadata, *ollama):
    return read_text_settings(metadata, build_tokenizer(metadata, ROWS), ROWS, *ollama)


def prompt_of(metadata, settings, messages, **options):
    ids = PromptEncoder(tokenizer := build(metadata), settings, 512).encode(messages, Options.of(options))
    return tokenizer.decode(ids, skip_special_tokens=False)


@pytest.fixture(scope="module")
def files(data):
    return {name: metadata_of(data / "sentencepiece" / f"{name}.gguf") for name in ("llama", "gemma")}


@pytest.fixture(scope="module")
def tokenizers(files):
    return {name: build(metadata) for name, metadata in files.items()}


@pytest.fixture(scope="module")
def expected(data):
    return [json.loads(line) for line in (data / "sentencepiece/expected.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def bpe():
    return byte_level(trained_tokenizer("digits apart"))


def assert_same_ids(tokenizer, expected, name):
    for row in expected:
        assert tokenizer.encode(row["text"], add_special_tokens=False).ids == row[name], row["text"]


@for_each_file
def test_the_ids_are_those_of_sentencepiece(tokenizers, expected, name):
    assert_same_ids(tokenizers[name], expected, name)


def test_a_file_without_real_scores_merges_in_the_order_of_its_ids(files, expected):
    assert_same_ids(build(changed(files["llama"], scores=[-1000.0] * ROWS)), expected, "llama")


def test_gemmas_user_defined_tokens_work_as_ollama_stores_them(files, tokenizers, expected):
    """Its converter calls them normal, with SentencePiece's spelling and score. It writes no add_space_prefix."""
    arrays = (files["gemma"].get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type", "scores"))
    rows = [(row[0].replace(" ", "▁"), 1, 0.0) if row[1] == 4 else row for row in zip(*arrays, strict=True)]
    tokens, types, scores = map(list, zip(*rows, strict=True))
    values = {"general.architecture": "gemma3", "add_space_prefix": None}
    tokenizer = build(changed(files["gemma"], tokens=tokens, token_type=types, scores=scores, **values))
    assert_same_ids(tokenizer, expected, "gemma")
    assert find_different_token(tokenizer, tokenizers["gemma"]) is None
    assert tokenizers["gemma"].encode("   ", add_special_tokens=False).tokens == ["▁▁▁"]


@for_each_file
@given(text=varied_text(["<table>", "   "]).filter(lambda text: text and not {"▁", "\ufffd"} & set(text)))
def test_the_runtime_gets_a_text_back_from_its_tokens(tokenizers, name, text):
    tokenizer = tokenizers[name]
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    assert tokenizer.decode(ids) == text
    assert Vocabulary(tokenizer, 500).join(ids) == b" " * (name == "llama") + text.encode()


@for_each_file
def test_a_reply_is_streamed_and_held_to_a_format(files, tokenizers, name):
    detokenizer = Detokenizer(tokenizers[name])
    assert "".join(map(detokenizer.add, tokenizers[name].encode(TEXTS["spaces"]).ids)) == TEXTS["spaces"]
    check_formats(tokenizers[name], settings_of(files[name]))


@pytest.mark.parametrize(("kind", "pre"), [("digits apart", "smollm"), ("digits in threes", "dbrx")])
def test_a_byte_level_tokenizer_has_its_originals_vocabulary_and_ids(kind, pre):
    original = trained_tokenizer(kind)
    padded = with_tokens(byte_level(original, pre, eos_token_id=original.token_to_id("</s>")), ["[PAD1]", "[PAD2]"], 4)
    tokenizer, settings = build(padded), settings_of(padded)
    assert find_different_token(tokenizer, original) is None
    assert settings.token_count == original.get_vocab_size()
    for text in (*TEXTS.values(), "a[PAD1]</s>"):
        assert tokenizer.encode(text).ids == (ids := original.encode(text).ids)
        assert tokenizer.decode(ids) == original.decode(ids)
    check_formats(tokenizer, settings)


def test_a_converted_model_has_its_originals_text_settings_and_takes_it_as_a_drafter(data, story_bundle, stories):
    metadata = metadata_of(path := data / "gguf/storyteller-BF16.gguf")
    original = original_files.read_tokenizer(data / "storyteller")
    own_text, original_text = (
        settings_of(metadata),
        original_files.read_text_settings(data / "storyteller", original, ROWS),
    )
    assert find_different_token(build(metadata), original) is None
    assert replace(own_text, special_tokens={}) == replace(original_text, special_tokens={})
    with treespec.load(path, drafter=story_bundle, backend="cpu") as model:
        reply = model.generate(stories[0]["prompt"], tree="chain", budget=4, temperature=0, max_tokens=16)
    assert len(reply.accepted) < len(reply.token_ids) / 2


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("llama-bpe", "iPhone|'S| |123|45| क|िस"),
        ("gpt-4o", "i|Phone'S| |123|45| किस"),
        ("tekken", "i|Phone|'S| |1|2|3|4|5| किस"),
        ("qwen2", "iPhone|'S| |1|2|3|4|5| क|िस"),
        ("qwen35", "iPhone|'S| |1|2|3|4|5| किस"),
        ("smollm", "iPhone|'|S| |1|2|3|4|5| क|ि|स"),
        ("gpt-2", "iPhone|'|S| 12345| क|ि|स"),
    ],
)
def test_each_pre_tokenizer_splits_words_in_its_own_way(bpe, pre, words):
    tokenizer = build(changed(bpe, pre=pre))
    pieces = tokenizer.pre_tokenizer.pre_tokenize_str(words.replace("|", ""))
    assert "|".join(tokenizer.decoder.decode([piece]) for piece, _ in pieces) == words


@pytest.mark.parametrize(
    ("values", "is_composed"),
    [
        ({"pre": "qwen2"}, True),
        ({"pre": None, "general.architecture": "qwen3"}, True),
        ({"pre": "llama-bpe"}, False),
        ({"tokenizer.ggml.normalizer.nfc": True}, True),
    ],
)
def test_accents_are_composed_where_the_original_does_so(bpe, values, is_composed):
    tokenizer = build(changed(bpe, **values))
    assert tokenizer.decode(tokenizer.encode("e\u0301").ids) == ("é" if is_composed else "e\u0301")


def test_an_early_llama_3_is_known_by_its_vocabulary(bpe):
    fillers = [f"filler{index}" for index in range(128_009 - len(bpe.get("tokenizer.ggml.tokens")))]
    early = with_tokens(with_tokens(changed(bpe, pre=None, bos_token_id=128_009), fillers, 1), ["<|eot_id|>"], 3)
    assert build_tokenizer(early, 128_256).encode("1").tokens == ["<|eot_id|>", "1"]


@pytest.mark.parametrize(
    ("values", "tokens"),
    [
        ({}, "<s> ▁ a </s> ▁ a"),
        ({"add_bos_token": False, "add_eos_token": True}, "▁ a </s> ▁ a </s>"),
        ({"bos_token_id": 2**32 - 1, "add_space_prefix": False}, "a </s> a"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "<s> ▁ a </s> a"),
    ],
)
def test_the_file_decides_what_is_put_around_a_raw_prompt(files, values, tokens):
    assert "".join(build(changed(files["llama"], **values)).encode("a</s>a").tokens) == tokens.replace(" ", "")


def test_phi_3s_tags_swallow_the_white_space_after_them(files):
    phi = with_tokens(files["llama"], ["<|assistant|>", "<|end|>", "<|endoftext|>"], 3)
    tokenizer = build(changed(phi, scores=[*phi.get("tokenizer.ggml.scores"), 0.0, 0.0, 0.0]))
    assert tokenizer.encode("<|end|>\n a").ids == tokenizer.encode("<|end|>a").ids
    assert tokenizer.encode("<|endoftext|>\n a").ids != tokenizer.encode("<|endoftext|>a").ids


def test_mistrals_tags_get_no_second_space(files):
    mistral = with_tokens(files["llama"], ["[INST]"], 3)
    values = {"scores": [*mistral.get("tokenizer.ggml.scores"), 0.0], "tokenizer.ggml.metaspace.prepend_scheme": None}
    assert "".join(build(changed(mistral, **values)).encode("[INST] a").tokens) == "<s>[INST]▁a"


def test_of_two_equal_tokens_the_later_is_used(bpe, capfd):
    tokenizer = build(with_tokens(bpe, ["<s>"], 3))
    assert tokenizer.encode("<s>").ids == [tokenizer.get_vocab_size() - 1] == [len(bpe.get("tokenizer.ggml.tokens"))]
    assert capfd.readouterr() == ("", "")  # the library complains of gaps in the ids


@pytest.mark.parametrize(
    ("architecture", "eos", "template", "ends"),
    [
        ("smollm3", "<|im_end|>", "<|im_end|>", []),
        ("llama", "<|endoftext|>", None, []),
        ("llama", "<|endoftext|>", "<|im_end|>", ["<|im_end|>"]),
        ("qwen35", "<|im_end|>", "<|im_end|>", ["<|endoftext|>"]),
        ("llama", "<|end_of_text|>", "<|eot_id|>", ["<|eot_id|>", "<|eom_id|>"]),
        ("llama", "<|eot_id|>", None, ["<|end_of_text|>", "<|eom_id|>"]),
        ("phi3", "<|endoftext|>", "<|end|>", ["<|end|>"]),
    ],
)
def test_only_a_models_own_end_tokens_end_its_replies(bpe, architecture, eos, template, ends):
    metadata = with_tokens(bpe, CLOSERS, 3)
    id_of = metadata.get("tokenizer.ggml.tokens").index
    values = {"general.architecture": architecture, "tokenizer.chat_template": template, "eos_token_id": id_of(eos)}
    assert settings_of(changed(metadata, **values)).end_ids == sorted(map(id_of, [eos, *ends]))


@pytest.mark.parametrize(
    ("eos", "values"),
    [
        ("<|return|>", {"tokenizer.chat_template": "<|start|><|end|><|return|>"}),
        ("<|endoftext|>", {"pre": "default", "general.architecture": "gptoss"}),
    ],
    ids=["llama.cpp", "Ollama"],
)
def test_gpt_oss_ends_after_an_answer_or_a_call_and_never_after_a_message(bpe, eos, values):
    metadata = with_tokens(bpe, ["<|end|>", *(ends := ["<|endoftext|>", "<|return|>", "<|call|>"])], 3)
    id_of = metadata.get("tokenizer.ggml.tokens").index
    metadata = changed(metadata, eos_token_id=id_of(eos), eot_token_id=id_of("<|end|>"), **values)
    assert settings_of(metadata).end_ids == [*map(id_of, ends)]


@pytest.fixture(scope="module", params=[{}, {"model": "llama", "pre": "gemma4"}], ids=["llama.cpp", "Ollama"])
def gemma4(data, request):
    metadata = changed(metadata_of(data / "gguf/gemma4-BF16.gguf"), **request.param)
    return metadata, build(metadata), gemma4_tokenizer().backend_tokenizer


@given(text=varied_text([*GEMMA4_TAGS, "word", " word", "   "]))
def test_gemma_4_has_the_ids_and_the_special_tokens_of_its_original(gemma4, text):
    _, own, original = gemma4
    assert own.encode(text).ids == (ids := original.encode(text).ids)
    assert own.decode(ids) == original.decode(ids)


def test_gemma_4_ends_after_a_turn_or_where_a_tool_would_answer(gemma4):
    metadata, own, _ = gemma4
    assert [*map(own.id_to_token, settings_of(metadata).end_ids)] == ["<eos>", "<turn|>", "<|tool_response>"]


def test_gemma_4_begins_with_bos_though_its_file_denies_it(gemma4):
    assert build(changed(gemma4[0], add_bos_token=False)).encode("a").tokens == ["<bos>", "a"]


def test_suppressed_tokens_are_those_of_the_file_or_else_those_of_gemma_4(gemma4, bpe):
    metadata, count = with_tokens(gemma4[0], ["<audio|>"], 3), gemma4[1].get_vocab_size()
    metadata = changed(metadata, scores=[0.0] * (count + 1))
    assert settings_of(metadata).suppressed_ids == [count]
    assert settings_of(changed(metadata, suppress_tokens=[9, 7, ROWS])).suppressed_ids == [7, 9]
    assert settings_of(with_tokens(bpe, ["<audio|>"], 3)).suppressed_ids is None


def test_the_templates_and_their_variables_are_read(files, tokenizers):
    settings = settings_of(changed(files["gemma"], **{"tokenizer.chat_template.tool_use": "<bos>tools"}))
    assert (settings.tool_use_template, settings.special_tokens["eos_token"]) == ("<bos>tools", "<eos>")
    assert settings.end_ids == [2, tokenizers["gemma"].token_to_id("<end_of_turn>")]
    assert prompt_of(files["gemma"], settings, "Hi") == "<bos><start_of_turn>Hi<end_of_turn>"


def test_ollamas_gemma_chats_without_a_template_and_with_a_token_past_its_rows(files):
    bare = with_tokens(changed(files["gemma"], **{"tokenizer.chat_template": None}), ["<image_soft_token>"], 4)
    bare = changed(bare, scores=[*bare.get("tokenizer.ggml.scores"), -1000.0])
    assert settings_of(bare).chat_template is None
    settings = settings_of(bare, {"stop": ["<end_of_turn>"]}, "Be brief.")
    assert settings == replace(settings_of(changed(bare, eos_token_ids=settings.end_ids)), default_system="Be brief.")
    assert settings.token_count == ROWS
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    assert prompt_of(bare, settings, turns) == (
        "<bos><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHi<end_of_turn>\n"
        "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"
    )


MISTRAL_TAGS = ["[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
TURNS = [{"role": role, "content": role[0].upper()} for role in ("system", "user", "assistant", "user")]


def with_ends(metadata, **values):
    id_of = metadata.get("tokenizer.ggml.tokens").index
    return changed(metadata, bos_token_id=id_of("<s>"), eos_token_id=id_of("</s>"), **values)


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("mistral-v1", "<s>[INST] S\n\nU [/INST] A</s>[INST] U [/INST]"),
        ("mistral-v3", "<s>[INST] S\n\nU[/INST] A</s>[INST] U[/INST]"),
        ("mistral-v3-tekken", "<s>[INST]S\n\nU[/INST]A</s>[INST]U[/INST]"),
        ("mistral-v7", "<s>[SYSTEM_PROMPT] S[/SYSTEM_PROMPT][INST] U[/INST] A</s>[INST] U[/INST]"),
        ("mistral-v7-tekken", "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]A</s>[INST]U[/INST]"),
    ],
)
def test_a_template_may_be_only_the_name_of_llama_cpps(bpe, name, prompt):
    metadata = with_ends(with_tokens(bpe, MISTRAL_TAGS, 3), **{"tokenizer.chat_template": name})
    assert prompt_of(metadata, settings_of(metadata), TURNS) == prompt


def test_an_unknown_name_is_no_template(bpe):
    assert settings_of(changed(bpe, **{"tokenizer.chat_template": "rwkv-world"})).chat_template is None


def test_ollamas_mistral_small_needs_no_template_and_no_pre_tokenizer(bpe):
    bare = with_ends(with_tokens(bpe, MISTRAL_TAGS, 3), pre="default", **{"general.architecture": "mistral3"})
    named = changed(bare, pre="tekken", **{"tokenizer.chat_template": "mistral-v7-tekken"})
    assert (build(bare).to_str(), settings_of(bare)) == (build(named).to_str(), settings_of(named))


@pytest.mark.parametrize(
    ("start", "adds_bos", "prompt"),
    [("", True, "<s>Hi"), ("", False, "Hi"), ("{{ bos_token }}\n", True, "<s>\nHi"), ("<s>\n", True, "<s>\nHi")],
)
def test_a_chat_begins_with_one_bos_token_if_the_file_adds_it(bpe, start, adds_bos, prompt):
    template = start + "  {% for turn in messages %}{{ turn.content }}{% endfor %}"
    metadata = with_ends(bpe, add_bos_token=adds_bos, **{"tokenizer.chat_template": template})
    assert prompt_of(metadata, settings_of(metadata), "Hi") == prompt


@pytest.mark.parametrize(
    ("first", "options", "system"),
    [([], {}, "Default."), ([], {"system": "Own."}, "Own."), ([{"role": "system", "content": "Own."}], {}, "Own.")],
)
def test_the_default_system_message_gives_way_to_any_other(bpe, caplog, first, options, system):
    metadata = with_tokens(bpe, CLOSERS, 3)
    settings = settings_of(metadata, {"stop": ["<|im_end|>", "User:"]}, "Default.")
    assert "'User:'" in caplog.text and "im_end" not in caplog.text
    assert prompt_of(metadata, settings, [*first, {"role": "user", "content": "Hi"}], **options) == (
        f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert prompt_of(metadata, settings, "Hi", raw=True) == "Hi"


@pytest.mark.parametrize(
    ("stored", "params", "defaults"),
    [
        ({}, None, {"temperature": 0}),
        ({"temp": 0.6000000238418579, "top_p": 0.949999988079071}, None, {"temperature": 0.6, "top_p": 0.95}),
        ({"top_k": 64}, None, {"temperature": 1, "top_k": 64}),
        ({"penalty_repeat": 1.1}, None, {"temperature": 0, "repetition_penalty": 1.1}),
        ({}, {"top_k": 20, "num_ctx": 4096}, {"temperature": 0.8, "top_k": 20, "top_p": 0.9}),
        ({"temp": 0.6}, {"temperature": 0, "repeat_penalty": 0}, {"temperature": 0, "repetition_penalty": 1}),
    ],
)
def test_sampling_defaults_come_from_the_file_and_then_from_ollama(stored, params, defaults):
    metadata = Config({f"general.sampling.{key}": value for key, value in stored.items()}, "model.gguf")
    assert read_sampling_defaults(metadata, params) == defaults


def test_sampling_defaults_that_cannot_be_followed_are_named(caplog):
    values = {"general.sampling.mirostat": 2}
    read_sampling_defaults(Config(values, "model.gguf"), {"typical_p": 1})
    assert "mirostat" in caplog.text and "typical_p" not in caplog.text
    with pytest.raises(TreespecError, match=r"model\.gguf.*top.p"):
        read_sampling_defaults(Config({"general.sampling.top_p": 7.0}, "model.gguf"))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"pre": "kimi-k2"}, "pre-tokenizer 'kimi-k2'.*smollm"),
        ({"pre": "default"}, "does not name its pre-tokenizer"),
        ({"model": "t5"}, "of the kind 't5'"),
        ({"model": None}, "has no tokenizer"),
        ({"tokens": [1, 2]}, "tokens is missing or damaged"),
    ],
)
def test_an_unknown_tokenizer_is_refused_from_the_header(bpe, values, message):
    with pytest.raises(TreespecError, match=f"model.gguf.*{message}"):
        check_tokenizer(changed(bpe, **values))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"merges": ["a b c"]}, "merges is missing or damaged"),
        ({"merges": None}, "merges is missing or damaged"),
        ({"token_type": [1]}, "token_type is missing or damaged"),
        ({"eos_token_id": 9999}, "eos_token_id is missing or damaged"),
        ({"tokens": list(map(str, range(600))), "token_type": None}, "600 tokens, but its embedding has 512"),
        ({"tokenizer.chat_template": "{% if"}, "chat template has an error"),
    ],
)
def test_a_damaged_tokenizer_is_refused(bpe, values, message):
    with pytest.raises(TreespecError, match=message):
        settings_of(changed(bpe, **values))


SCALARS = [st.integers(-2, 600), st.floats(), st.booleans(), st.sampled_from(["", " ", "a", "a b", "llama", "[PAD0]"])]
VALUES = st.one_of(st.none(), *SCALARS, *(st.lists(each, max_size=3) for each in SCALARS))
KEYS = ["model", "pre", "tokens", "token_type", "scores", "merges", "add_bos_token", "eos_token_ids"]
KEYS += ["bos_token_id", "eos_token_id", "unknown_token_id", "tokenizer.chat_template", "general.sampling.top_k"]


@pytest.mark.parametrize("key", KEYS)
@given(value=VALUES, is_byte_level=st.booleans())
def test_any_value_gives_a_tokenizer_or_a_clear_error(files, key, value, is_byte_level):
    small = byte_level(byte_tokenizer(), merges=["< s>"], tokens=["<", "s>", "<s>"], token_type=None)
    metadata = changed(small if is_byte_level else files["llama"], **{key: value})
    with suppress(TreespecError):
        settings = settings_of(metadata)
        assert all(token < settings.token_count <= ROWS for token in settings.end_ids)
        Options.of(read_sampling_defaults(metadata))
