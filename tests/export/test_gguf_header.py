"""The header parser agrees with the gguf package, finds a model's parts, and refuses damaged files with one message."""

import io
import shutil
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gguf_edits import GGUF, edited_gguf
from treespec import TreespecError
from treespec_export.checkpoint.gguf.header import read_header
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.gguf.reader import GgufCheckpoint
from treespec_export.steps.gguf_files import GgufFiles

CONTENT = (GGUF / "llama-BF16.gguf").read_bytes()
PARTS = [f"split-Q4_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
TOKENS, NORM = b"tokenizer.ggml.tokens", b"output_norm.weight"
Kind = gguf.GGUFValueType


def parse(content, size=None):
    return read_header(io.BytesIO(content), size or len(content), "model.gguf")


def after(text):
    return CONTENT.index(text) + len(text)


def patched(position, code, *values):
    content = bytearray(CONTENT)
    struct.pack_into(code, content, position, *values)
    return content


@pytest.mark.parametrize("name", ["wide-Q4_K_M", "qwen35moe-BF16"])
def test_keys_and_tensors_are_those_of_ggufs_reader(name):
    model, reference = GgufModel(GGUF / f"{name}.gguf"), gguf.GGUFReader(GGUF / f"{name}.gguf")
    fields = {key: field.contents() for key, field in reference.fields.items() if not key.startswith("GGUF.")}
    assert dict(model.metadata.values) == {
        key: pytest.approx(value) if isinstance(value, float) else value for key, value in fields.items()
    }
    assert [
        (each.name, each.shape[::-1], each.type.name, each.offset, each.nbytes) for each in model.tensors.values()
    ] == [
        (each.name, each.shape.tolist(), each.tensor_type.name, each.data_offset, each.n_bytes)
        for each in reference.tensors
    ]


_SCALARS = {
    **{Kind[f"UINT{bits}"]: st.integers(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{Kind[f"INT{bits}"]: st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    Kind.FLOAT32: st.integers(-4000, 4000).map(lambda count: count / 8),
    Kind.FLOAT64: st.floats(allow_nan=False),
    Kind.BOOL: st.booleans(),
    Kind.STRING: st.text(),
}
_TYPED_VALUES = st.one_of(
    *(st.tuples(values, st.just(kind)) for kind, values in _SCALARS.items()),
    *(st.tuples(st.lists(values, min_size=1), st.just(Kind.ARRAY), st.just(kind)) for kind, values in _SCALARS.items()),
    st.tuples(st.lists(st.lists(st.text(), min_size=1), min_size=1), st.just(Kind.ARRAY)),
)


class Trickle(io.BytesIO):
    """Gives only a few bytes at a time, as a network may."""

    def read(self, size):
        return super().read(min(size, 7))


@given(values=st.dictionaries(st.text(max_size=12), _TYPED_VALUES, max_size=6))
def test_every_kind_of_value_that_gguf_writes_is_read_back(tmp_path, values):
    writer = gguf.GGUFWriter(tmp_path / "values.gguf", "llama")
    for key, typed in values.items():
        writer.add_key_value(key, *typed)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    content = (tmp_path / "values.gguf").read_bytes()
    found = read_header(Trickle(content), len(content), "values.gguf").metadata.values
    assert dict(found) == {"general.architecture": "llama"} | {key: typed[0] for key, typed in values.items()}


def test_a_float32_reads_as_it_was_typed():
    assert parse(CONTENT).metadata.get("llama.attention.layer_norm_rms_epsilon") == 1e-3


def test_a_token_that_is_not_utf8_spoils_no_other():
    tokens = parse(patched(after(TOKENS) + 24, "B", 0xFF)).metadata.get(TOKENS.decode())
    assert tokens == ["\ufffd", *parse(CONTENT).metadata.get(TOKENS.decode())[1:]]


def test_version_2_another_alignment_and_no_suffix_are_read(tmp_path):
    assert parse(patched(4, "<I", 2)).tensors == parse(CONTENT).tensors
    blob = GgufCheckpoint(GgufModel(edited_gguf("llama-BF16", tmp_path / "sha256-0a", {"general.alignment": 4096})))
    usual = GgufCheckpoint(GgufModel(GGUF / "llama-BF16.gguf"))
    assert all(blob.are_equal(name, usual, name) for name in usual.tensors)


def test_a_file_that_is_cut_anywhere_is_called_truncated():
    end = min(tensor.offset for tensor in parse(CONTENT).tensors.values())
    for length in [*range(4, 300), *range(300, end, 53), end, len(CONTENT) - 1]:
        with pytest.raises(TreespecError, match=r"^model\.gguf is truncated.* again\.$"):
            parse(CONTENT[:length])


_NESTED = CONTENT[: after(TOKENS) + 4] + struct.pack("<IQ", Kind.ARRAY, 1) * 5000
DAMAGED = {
    "empty": (b"", "not a GGUF file: it is empty"),
    "web page": (b"<!DOCTYPE html>", "not a GGUF file: it begins with b'<!DO'"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 9\n", "git lfs pull"),
    "version 1": (patched(4, "<I", 1), "version 1.*newer file"),
    "version 4": (patched(4, "<I", 4), "version 4.*upgrade"),
    "tensor count": (patched(8, "<Q", 2**63), "counts 9,223,372,036,854,775,808 tensors"),
    "key count": (patched(16, "<Q", 2**40), "counts 1,099,511,627,776 keys"),
    "key length": (patched(24, "<Q", 2**64 - 1), "bytes in a string"),
    "value type": (patched(after(b"general.architecture"), "<I", 13), "unknown type 13"),
    "item type": (patched(after(TOKENS) + 4, "<I", 99), "unknown type 99"),
    "array length": (patched(after(TOKENS) + 8, "<Q", 2**61), "items in an array"),
    "token length": (patched(after(TOKENS) + 16, "<Q", 2**64 - 1), "ends within its header"),
    "nesting": (_NESTED, "nests more arrays"),
    "same key": (CONTENT.replace(b"general.name", b"general.type"), "'general.type' twice"),
    "same tensor": (CONTENT.replace(b"blk.1.attn_k.bias", b"blk.0.attn_k.bias"), "same name"),
    "rank": (patched(after(NORM), "<I", 5), "has 5 dimensions"),
    "no weights": (patched(after(NORM) + 4, "<Q", 0), r"shape \[0\]"),
    "huge tensor": (patched(after(NORM) + 4, "<Q", 2**63), "truncated|overlap"),
    "part of a block": (patched(after(NORM) + 12, "<I", gguf.GGMLQuantizationType.Q4_K), "no Q4_K tensor can have"),
    "tensor type": (patched(after(NORM) + 12, "<I", 200), "'output_norm.weight' has the type 200.*Q4_K_M"),
    "offset": (patched(after(NORM) + 16, "<Q", 2**63), "truncated: it has 111,9"),
    "unaligned": (patched(after(NORM) + 16, "<Q", 4), "not aligned"),
    "overlap": (patched(after(NORM) + 16, "<Q", 32), "overlap"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_named(name):
    content, message = DAMAGED[name]
    with pytest.raises(TreespecError, match=rf"model\.gguf.*({message})"):
        parse(content)


@pytest.mark.parametrize("position", [8, 16, 24, after(TOKENS) + 8, after(TOKENS) + 16])
def test_an_absurd_count_that_fits_in_a_large_file_is_refused_without_reading_on(position):
    tracemalloc.start()
    try:
        with pytest.raises(TreespecError, match=r"more than any model has|header would be over"):
            parse(patched(position, "<Q", 2**31), size=2**40)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_a_big_endian_file_is_refused(tmp_path):
    path = edited_gguf("vocabulary", tmp_path / "s390x.gguf", endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(TreespecError, match="big-endian"):
        GgufModel(path)


def _positions(content):
    """The places in a header outside its vocabulary, which would otherwise get nearly all of the damage."""
    end = min(tensor.offset for tensor in parse(content).tensors.values())
    return st.integers(0, content.index(TOKENS) + 60) | st.integers(content.index(b"tokenizer.chat_template"), end)


_PATCHES = st.binary(min_size=1, max_size=8) | st.sampled_from(
    [b"\0", b"\1", b"\x08", b"\x09", b"\xff" * 4, b"\xff" * 8]
)


@pytest.mark.parametrize("name", ["llama3-BF16", "hybrid-Q4_0"])
def test_damaged_bytes_are_refused_or_leave_a_readable_model(tmp_path, name):
    content, path = (GGUF / f"{name}.gguf").read_bytes(), tmp_path / "model.gguf"
    outcomes = []

    @settings(max_examples=200)
    @given(st.lists(st.tuples(_positions(content), _PATCHES), min_size=1, max_size=2))
    def check(patches):
        damaged = bytearray(content)
        for position, patch in patches:
            damaged[position : position + len(patch)] = patch
        path.write_bytes(damaged)
        try:
            GgufFiles(model := GgufModel(path)).check()
            checkpoint = GgufCheckpoint(model)
            for key, tensor in checkpoint.tensors.items():
                assert key.startswith("mtp.") or list(checkpoint.read(key).shape) == tensor.shape
            outcomes.append("read")
        except TreespecError as error:
            assert str(path) in str(error) and len(str(error)) < 700
            outcomes.append("refused")

    check()
    assert set(outcomes) == {"read", "refused"}


@pytest.fixture
def parts(tmp_path):
    return [shutil.copyfile(GGUF / name, tmp_path / name) for name in PARTS]


@pytest.mark.parametrize("index", range(3))
def test_any_part_opens_the_whole_model(index):
    model, whole = GgufModel(GGUF / PARTS[index]), GgufCheckpoint(GgufModel(GGUF / "storyteller-Q4_0.gguf"))
    split = GgufCheckpoint(model)
    assert [path.name for path in model.paths] == PARTS and split.quantization == "Q4_0"
    assert split.tensors.keys() == whole.tensors.keys()
    assert all(split.are_equal(name, whole, name) for name in whole.tensors)


def test_headers_alone_describe_the_tensors():
    headers = [parse((GGUF / name).read_bytes()) for name in PARTS]
    GgufFiles(remote := GgufModel.from_headers(headers)).check()
    assert remote.tensors == GgufModel(GGUF / PARTS[0]).tensors
    GgufFiles(GgufModel.from_headers([parse((GGUF / "phi3-longrope-BF16.gguf").read_bytes())])).check()


@pytest.mark.parametrize(("missing", "given_part"), [(0, 2), (2, 0)])
def test_a_missing_part_is_named(parts, missing, given_part):
    parts[missing].unlink()
    with pytest.raises(TreespecError, match=f"one of 3 parts, and its folder lacks {PARTS[missing]}"):
        GgufModel(parts[given_part])


def test_a_renamed_part_is_told_its_name(parts):
    with pytest.raises(TreespecError, match=r"part 2 of 3 .* must end in -00002-of-00003\.gguf"):
        GgufModel(parts[1].rename(parts[1].with_name("model.gguf")))


def test_parts_that_do_not_belong_together_are_refused(parts):
    name = PARTS[2].removesuffix(".gguf")
    shutil.copyfile(parts[1], parts[2])
    with pytest.raises(TreespecError, match="should be part 3 of 3, but is part 2 of 3"):
        GgufModel(parts[0])
    edited_gguf(name, parts[2], {"split.tensors.count": 47})
    with pytest.raises(TreespecError, match="parts of different models"):
        GgufModel(parts[0])
    edited_gguf(name, parts[2], edit_tensors=dict.popitem)
    with pytest.raises(TreespecError, match="hold 45 tensors, where it counts 46"):
        GgufModel(parts[0])
    parts[2].write_bytes((GGUF / PARTS[2]).read_bytes()[:-100])
    with pytest.raises(TreespecError, match=f"{PARTS[2]} is truncated"):
        GgufModel(parts[0])


def test_a_file_that_shrinks_or_vanishes_while_it_is_read_is_named(parts):
    checkpoint = GgufCheckpoint(GgufModel(parts[0]))
    assert np.isfinite(checkpoint.read("model.norm.weight")).all()
    path = checkpoint.tensors["model.norm.weight"].path
    path.write_bytes(b"GGUF")
    with pytest.raises(TreespecError, match=f"{path.name} became shorter"):
        checkpoint.read("model.norm.weight")
    path.unlink()
    with pytest.raises(TreespecError, match=f"{path.name} cannot be read"):
        checkpoint.read("model.norm.weight")
