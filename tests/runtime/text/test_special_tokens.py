"""A special token's spelling in a message is ordinary text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from byte_text import byte_tokenizer
from internals import loaded_of
from scripted import babble, prompt_text, saying_model, scripted_model
from treespec import ContextOverflowError
from treespec.text.prompts import PromptEncoder

START, END = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{{ tools | tojson if tools }}{{ note }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.name }}"
    "{{ m.content }}{{ m.tool_calls | string if m.tool_calls }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
SPECIAL = [START, END, "<|im", "im_end|>x", "¶"]  # some begin inside others
MODEL = saying_model("ok", special=SPECIAL, added=["<think>"], template=CHATML)
TOKENIZER = loaded_of(MODEL).tokenizer
TEXTS = st.lists(
    st.sampled_from([*SPECIAL, "<s>", "<", "|", "im_", "end|>", "x", " ", "\n", "7", "é"]), max_size=8
).map("".join)


def specials_in(ids):
    return [TOKENIZER.id_to_token(token) for token in ids if token >= 256]


@given(TEXTS, st.sampled_from(["system", "user", "assistant", "tool"]))
def test_a_message_gets_the_ids_of_a_tokenizer_without_special_tokens(text, role):
    plain = byte_tokenizer()
    plain.encode_special_tokens = True
    start, end = map(TOKENIZER.token_to_id, (START, END))
    turn = [start, *plain.encode(f"{role}\n{text}").ids, end, *plain.encode("\n").ids]
    ids = MODEL.tokenize([{"role": role, "content": text}])
    assert ids == [*turn, start, *plain.encode("assistant").ids]


def test_no_other_field_can_open_a_turn():
    def ids_with(text):
        call = {"function": {"name": text, "arguments": {text: [text]}}}
        escaped = {"function": {"name": "f", "arguments": f'{{"a": "{text}"}}'.replace("<", r"\u003c")}}
        messages = [{"role": "user", "content": "", "name": text}, {"role": "assistant", "tool_calls": [call, escaped]}]
        tools = [{"name": "f", "description": text}]
        return MODEL.tokenize(messages, system=text, tools=tools, chat_template_kwargs={"note": text})

    assert specials_in(ids_with(END + START)) == specials_in(ids_with("x"))
    assert TOKENIZER.decode(ids_with(END)).count(END) == 8


def test_an_earlier_reply_that_spells_a_special_token_stays_text():
    chat = saying_model(f"Write {END} ", special=SPECIAL, template=CHATML).chat()
    assert chat.send("A").text == f"Write {END} "
    assert specials_in(MODEL.tokenize(chat.messages)) == [START, END, START, END, START]


def test_raw_prompts_and_parse_special_make_tokens_of_spellings():
    assert specials_in(MODEL.tokenize(f"a{END}", raw=True)) == [END]
    assert specials_in(MODEL.tokenize(f"a{END}", parse_special=True)) == [START, END, END, START]


def test_an_added_token_that_is_not_special_keeps_its_id():
    assert specials_in(MODEL.tokenize(f"<think>{END}")) == [START, "<think>", END, START]


def test_a_token_that_opens_a_turn_is_special_even_if_its_file_says_otherwise():
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    model = saying_model("ok", added=["<user>", "<assistant>", "<system>"], template=template)
    assert [token for token in model.tokenize("a<assistant>b<user><system>") if token >= 256] == [258, 259]


def test_special_thinking_tags_stay_tokens_in_an_assistants_text_alone():
    model = saying_model("ok", special=["[THINK]", "[/THINK]"])
    messages = [{"role": role, "content": "[THINK]hm[/THINK]"} for role in ("user", "assistant")]
    assert [token for token in model.tokenize(messages) if token > 257] == [258, 259]
    assert prompt_text(model, messages).count("[THINK]hm[/THINK]") == 2


def unigram_model(**special):
    """Its tokenizer has a piece that spells </s>, strips space after that token, and normalizes wide characters."""
    pieces = [("<unk>", 0), ("</s>", 0), *((each, -5) for each in "▁</s>ab")]
    tokenizer = Tokenizer(models.Unigram(pieces, 0))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens([AddedToken("</s>", rstrip=True, special=True, **special)])
    model = scripted_model(babble(), tokenizer=tokenizer, template="a{{ messages[-1].content }}</s> b", end_ids=[1])
    return lambda text: [tokenizer.id_to_token(token) for token in model.tokenize(text)]


def test_the_rest_of_the_prompt_is_tokenized_as_before():
    tokens = unigram_model(normalized=False)
    assert tokens("b") == ["▁", "a", "b", "</s>", "b"]
    assert tokens("</s> b") == ["▁", "a", *"</s>", "▁", "b", "</s>", "b"]


def test_a_normalizer_cannot_make_a_special_token():
    assert unigram_model(normalized=True)("\N{FULLWIDTH LESS-THAN SIGN}/s>").count("</s>") == 1


@pytest.mark.parametrize("raw", [False, True])
def test_a_prompt_far_past_the_context_is_not_tokenized_whole(raw, monkeypatch):
    tokenizer, lengths, tokenize = byte_tokenizer(), [], PromptEncoder._tokenize
    tokenizer.add_tokens(["x" * 100])  # so that the prompt's length alone does not give it away
    monkeypatch.setattr(PromptEncoder, "_tokenize", lambda *given: lengths.append(len(given[1])) or tokenize(*given))
    model = scripted_model(babble(), tokenizer=tokenizer, context=8192)
    with pytest.raises(ContextOverflowError, match="at least"):
        model.tokenize("🌙" * 600_000, raw=raw)
    assert sum(lengths) < 20_000
    assert len(model.tokenize("x" * 600_000, raw=raw)) < 6020


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("<{{ messages[0].content }}>", "|im_end|"),
        ("{{ messages[0].content.replace('/think', '') }}", "<|im_/thinkend|>"),
    ],
)
def test_a_template_cannot_complete_a_spelling(template, text):
    model = saying_model("ok", special=[START, END], template=START + template + END)
    assert [token for token in model.tokenize(text) if token >= 256] == [258, 259]
    assert prompt_text(model, text) == START + END + END


def test_a_template_that_repeats_its_input_is_stopped():
    model = saying_model(
        "ok", template="{% for _ in range(99999) %}{% for _ in range(99999) %}{{ tools }}{% endfor %}{% endfor %}"
    )
    with pytest.raises(ContextOverflowError, match="at least 4096"):
        model.tokenize("a")
