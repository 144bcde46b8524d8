"""Chat templates, tokens and files on the way in."""

import io
import json
import shutil

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, processors

import treespec
from byte_text import BOS, EOS, byte_tokenizer
from checkpoints import edit_json, make_checkpoint, quick_export
from scripted import babble, scripted_model
from treespec import ContextOverflowError, TreespecError
from treespec.diagnostics.bench import read_prompts
from treespec.text.chat_template import ChatTemplate
from treespec.utils import files

MESSAGES = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": " héllo {{ 1 + 1 }} 🦙\n"},
    {"role": "assistant", "content": "<think>hm</think>Hi"},
    {"role": "user", "content": "Bye"},
]
DEMANDING_TEMPLATE = """{{- bos_token }}
{%- set state = namespace(turns=0) %}
{% if tools is not none or documents is not none %}never{% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}
        {{ strftime_now('%Y') }} {{ message | tojson }} {{ message | tojson(indent=1, sort_keys=True) }}
        {% continue %}
    {% endif %}
    {% set state.turns = state.turns + 1 %}
    {% generation %}{{ message['content'].split('</think>')[-1] | trim }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{{ state.turns }}{{ pad_token }}
{% if add_generation_prompt %}go{% endif %}
{% if enable_thinking is defined %}{{ enable_thinking }}{% endif %}
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("original"), max_position_embeddings=512)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.mark.parametrize("place", ["file", "config", "named"])
def test_templates_render_as_in_transformers(folder, place):
    if place == "file":  # which overrules the config's
        (folder / "chat_template.jinja").write_text(DEMANDING_TEMPLATE)
    else:
        named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": DEMANDING_TEMPLATE}]
        edit_json(folder / "tokenizer_config.json", chat_template=named if place == "named" else DEMANDING_TEMPLATE)
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    with treespec.load(quick_export(folder).folder) as model:
        for think in (None, True, False):
            thinking = {} if think is None else {"enable_thinking": think}
            expected = reference.apply_chat_template(MESSAGES, add_generation_prompt=True, **thinking)["input_ids"]
            assert model.tokenize(MESSAGES, think=think) == expected
            assert model.tokenize(MESSAGES[1:], system=MESSAGES[0]["content"], think=think) == expected


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ raise_exception('No question.') }}", r"No question\. Change"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_can_refuse_but_cannot_leave_its_sandbox(source, words):
    with pytest.raises(TreespecError, match=words):
        ChatTemplate(source, {}).render(MESSAGES)


def test_there_is_exactly_one_start_token():
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    model = scripted_model(babble(), tokenizer=tokenizer)
    for prompt, raw in [("Hi", False), (MESSAGES, False), ("Hi", True), ("<s>Hi", True)]:
        ids = model.tokenize(prompt, raw=raw)
        assert (ids[0], ids.count(BOS)) == (BOS, 1)


def test_export_keeps_every_end_token_and_the_sampling_defaults(folder):
    edit_json(folder / "config.json", eos_token_id=2)
    edit_json(folder / "generation_config.json", eos_token_id=[2, 7], do_sample=True, temperature=3.0, top_k=40)
    bundle = quick_export(folder)
    assert bundle.manifest.text.end_ids == [2, 7, EOS]
    with treespec.load(bundle.folder) as model:
        explicit, default, greedy = (
            model.generate("Hi", seed=1, max_tokens=9, tree="off", **options).token_ids
            for options in ({"temperature": 3.0, "top_k": 40}, {}, {"temperature": 0})
        )
    assert explicit == default != greedy


def test_defaults_that_cannot_be_applied_are_named(folder, caplog, empty_home):
    edit_json(folder / "generation_config.json", presence_penalty=1.5, no_repeat_ngram_size=3, num_beams=1)
    treespec.load(folder).close()
    assert "sets no_repeat_ngram_size, which" in caplog.text
    assert quick_export(folder).manifest.sampling["presence_penalty"] == 1.5


def test_tokens_that_only_the_config_lists_are_added(tmp_path):
    folder = make_checkpoint(tmp_path / "model", vocab_size=264)
    token = {"content": "<think>", "special": False, "normalized": False, "lstrip": False, "rstrip": False}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"258": token})
    bundle, reference = quick_export(folder), transformers.AutoTokenizer.from_pretrained(folder)
    with treespec.load(bundle.folder) as model:
        assert model.tokenize("a<think>", raw=True) == reference("a<think>")["input_ids"] == [64, 258]
    assert bundle.manifest.text.token_count == 259

    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"260": token})
    with pytest.raises(TreespecError, match="added_tokens_decoder"):
        quick_export(folder)


@pytest.mark.parametrize("settings", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
def test_older_sentencepiece_files_encode_as_in_transformers(folder, settings):
    pieces = ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(128)), "H", "i", "▁H"]
    model = models.BPE({piece: index for index, piece in enumerate(pieces)}, [("▁", "H")], byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **settings)
    messages = [{"role": "user", "content": "Hi</s>Hi Hi"}]
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    with treespec.load(quick_export(folder).folder) as model:
        assert (
            model.tokenize(messages, parse_special=True)
            == reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )


def test_a_tokenizer_file_cannot_make_a_prompt_shorter(folder):
    tokenizer = byte_tokenizer()
    tokenizer.enable_truncation(5)
    tokenizer.save(str(folder / "tokenizer.json"))
    with treespec.load(quick_export(folder).folder) as model:
        assert len(model.tokenize("x" * 30, raw=True)) == 30


def test_a_model_without_a_template_continues_text_and_says_so(caplog):
    model = scripted_model(babble(), template=None)
    assert model.generate("Hi", max_tokens=2).prompt_tokens == 2
    assert "no chat template" in caplog.text
    for action in (model.chat, lambda: model.generate(MESSAGES), lambda: model.generate("Hi", system="Be brief.")):
        with pytest.raises(TreespecError, match="no chat template"):
            action()


@pytest.mark.parametrize(("length", "size"), [(128, "128"), (200, "200"), (10**8, "at least 12500000")])
def test_a_prompt_past_the_context_is_refused_with_both_sizes(length, size):
    with pytest.raises(ContextOverflowError, match=f"has {size} tokens.*context of 128"):
        scripted_model(babble(), context=128).generate("x" * length, raw=True)


def test_the_longest_prompt_gets_one_token():
    reply = scripted_model(babble(), context=128).generate("x" * 127, raw=True)
    assert (len(reply.token_ids), reply.finish_reason) == (1, "context")


ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@given(
    lines=st.lists(st.text("a é日🦙\u2028", max_size=5).map("word {}".format), min_size=1, max_size=4),
    encoding=st.sampled_from(ENCODINGS),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_text_reads_alike_however_it_was_saved(lines, encoding, newline):
    saved = (newline.join(lines) + newline).encode(encoding)
    assert files.read_stream(io.BytesIO(saved), "text") == "\n".join(lines) + "\n"
    assert list(files.read_lines(io.BytesIO(saved), "text")) == lines


@pytest.mark.parametrize(
    ("content", "words"),
    [("café au lait".encode("cp1252"), "Save it as UTF-8"), (bytes(64), "binary"), (b"x" * 101, "limit")],
)
def test_what_is_not_text_is_refused(content, words, monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 100)
    with pytest.raises(TreespecError, match=words):
        files.read_stream(io.BytesIO(content), "notes.txt")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_list_of_prompts_reads_alike_however_it_was_saved(tmp_path, encoding):
    lines = ["", json.dumps({"group": "qa", "prompt": "é\u2028?"}, ensure_ascii=False), "  ", '{"prompt": "b"} ', ""]
    (tmp_path / "prompts.jsonl").write_bytes("\r\n".join(lines).encode(encoding))
    prompts = read_prompts(tmp_path / "prompts.jsonl")
    assert [(prompt.group, prompt.text) for prompt in prompts] == [("qa", "é\u2028?"), ("all", "b")]


@pytest.mark.parametrize("line", ["{", "[]", '{"text": "a"}', '{"prompt": " "}', '{"prompt": "a", "group": 1}'])
def test_a_bad_line_in_a_list_of_prompts_is_numbered(tmp_path, line):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n\n' + line)
    with pytest.raises(TreespecError, match="Line 3 of"):
        read_prompts(tmp_path / "prompts.jsonl")
