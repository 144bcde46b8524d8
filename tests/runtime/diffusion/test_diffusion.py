"""Diffusion models against their authors' results, and against a plain loop over transformers."""

import json
import shutil
from contextlib import closing
from itertools import zip_longest

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import treespec
from checkpoints import edit_json, quick_export
from internals import loaded_of
from treespec import TreespecError
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.nvidia.startup.support import survey_machine
from treespec.bundle.schema import Diffusion
from treespec.decoding.diffusion.spans import SpanCache
from treespec_export.pipeline import export
from treespec_export.steps.reference_models import load_reference

MASK, END, ROLE_END, TOKENS = 273, 272, 274, 277
GOLDEN = {"block_length": 8, "max_tokens": 24}


@pytest.fixture(scope="module")
def models(sorter_bundle):
    with treespec.load(sorter_bundle) as large, treespec.load(sorter_bundle / "draft-model.bundle") as small:
        yield {"large": large, "small": small}


@pytest.fixture(scope="module")
def oracles(data):
    return {size: load_reference(data / "sorters" / size) for size in ("large", "small")}


def cases(data, name="cases"):
    return [json.loads(line) for line in (data / f"sorters/{name}.jsonl").read_text().splitlines()]


def oracle_logits(oracle, ids, spans):
    """`spans` numbers each position's."""
    mask = torch.tensor(np.where(np.less.outer(spans, spans), -1e30, 0), dtype=torch.float32)
    with torch.inference_mode():
        return oracle(torch.tensor([ids]), mask[None, None], torch.arange(len(ids))[None]).logits[0, :, :TOKENS]


@pytest.mark.parametrize("size", ["large", "small"])
def test_logits_equal_the_authors_and_those_of_transformers(models, oracles, data, size):
    golden = load_file(data / "sorters/logits.safetensors")
    ids, edges = golden["input_ids"].tolist(), list(range(0, 41, 8))
    with closing(CpuBackend(loaded_of(models[size]).bundle, 40, 1)) as backend:
        _, batch, cache = SpanCache(backend).forward_pass(ids, edges, logits_from=0)
        logits = backend.forward(batch, cache).all_logits.copy()
    np.testing.assert_allclose(logits, golden[size][:, :TOKENS], atol=1e-4)
    np.testing.assert_allclose(logits, oracle_logits(oracles[size], ids, np.arange(40) // 8), atol=1e-4)


@pytest.mark.parametrize("preset", ["quality", "speed"])
@pytest.mark.parametrize("size", ["large", "small"])
def test_ids_and_passes_equal_the_authors(models, data, size, preset):
    for case in cases(data) + cases(data, "questions"):
        reply, expected = models[size].generate(case["prompt"], preset=preset, **GOLDEN), case[f"{size}_{preset}"]
        assert (reply.text, reply.passes, reply.draft_passes) == (expected["text"], expected["passes"], 0)
        assert reply.token_ids == expected.get("output_ids", reply.token_ids)


def test_refined_drafts_equal_the_reference(models, data):
    for case in cases(data) + cases(data, "questions"):
        reply = models["large"].generate(case["prompt"], refine="global", **GOLDEN)
        expected, draft = case["refined"], case["small_speed"]
        assert (reply.text, reply.passes) == (expected["text"], expected["passes"])
        assert (reply.draft, reply.draft_passes) == (draft["text"], draft["passes"])
        assert reply.token_ids == expected.get("output_ids", reply.token_ids)


def plain_passes(oracle, ids, spans, first, threshold, editing, most_edits, most_passes):
    """The spans from position `first` on, with every pass over the whole text so far. It changes `ids`."""
    total = 0
    for span in np.unique(spans[first:]):
        free, passes, edits = [at for at in np.flatnonzero(spans == span) if at >= first], 0, 0
        while passes < most_passes:
            masked = [at for at in free if ids[at] == MASK]
            if not masked and (edits := edits + 1) > most_edits:
                break
            stop, before, passes = free[-1] + 1, ids[:], passes + 1
            sure, best = oracle_logits(oracle, ids[:stop], spans[:stop]).softmax(1).max(1)
            filled = [at for at in masked if sure[at] > threshold or passes == most_passes]
            edited = [at for at in free if at not in masked and sure[at] > editing]
            for at in (filled or sorted(masked, key=lambda at: -sure[at])[:1]) + edited:
                ids[at] = int(best[at])
            if ids == before:
                break
        total += passes
        if {END, ROLE_END} & set(ids[first : free[-1] + 1]):
            break
    return total


def cut(reply):
    return reply[: min([at + 1 for at, token in enumerate(reply) if token in (END, ROLE_END)], default=None)]


@settings(max_examples=25)
@given(
    prompt=st.text("abcdefghijklmnopqrstuvwxyz", min_size=5, max_size=20),
    size=st.sampled_from([3, 8, 32]),
    length=st.sampled_from([1, 7, 24, 70]),
    rule=st.tuples(st.sampled_from([0, 0.5, 0.9]), st.sampled_from([0, 0.5, 1]), st.integers(0, 3)),
    refine=st.sampled_from(["off", "global", "local"]),
    source=st.sampled_from(["drafter", "self", "masks"]),
)
def test_cached_decoding_gives_the_ids_of_a_loop_without_a_cache(
    models, oracles, prompt, size, length, rule, refine, source
):
    """The model is never reset, so each example also finds what the last one left in the cache."""
    options = dict(zip(("threshold", "editing_threshold", "editing_passes"), rule, strict=True))
    options |= {"block_length": size, "max_tokens": length, "refine": refine}
    options |= {} if refine == "off" else {"refine_from": source}
    reply, ids = models["large"].generate(prompt, **options), models["large"].tokenize(prompt)
    first, passes = len(ids), []
    ids += [MASK] * (length + -(first + length) % size)
    if refine == "off" or source != "masks":
        drafter = oracles["small" if refine != "off" and source == "drafter" else "large"]
        passes.append(plain_passes(drafter, ids, np.arange(len(ids)) // size, first, *rule, np.inf))
    ids[first:] = cut(ids[first : first + length])
    if refine != "off":
        ids += [END] * (first + length - len(ids))
        windows = np.maximum(np.arange(len(ids)) - first, 0) // 64 * (refine == "local")
        spans = np.minimum(np.arange(len(ids)) // size, first // size) + windows
        passes.append(plain_passes(oracles["large"], ids, spans, first, rule[0], 0.5, np.inf, 4))
    assert (reply.token_ids, reply.passes, reply.draft_passes) == (cut(ids[first:]), passes[-1], sum(passes[:-1]))


def test_local_refinement_goes_window_by_window(tmp_path, data, oracles):
    """With a model that has no end token to stop at."""
    bundle = export(data / "sorters/large", tmp_path / "bundle", precision="fp32", backends=["cpu"])[0]
    text = json.loads((bundle.folder / "manifest.json").read_text())["text"]
    edit_json(bundle.folder / "manifest.json", text=text | {"end_ids": []})
    options = {"refine": "local", "refine_from": "masks", "block_length": 8, "max_tokens": 150}
    with treespec.load(bundle.folder) as model:
        events, ids = list(model.stream("zebrasandhorses", **options)), model.tokenize("zebrasandhorses")
    assert [len(event.token_ids) for event in events if event.token_ids] == [64, 64, 22]
    first, ids = len(ids), ids + [MASK] * 150
    spans = np.minimum(np.arange(len(ids)) // 8, first // 8) + np.maximum(np.arange(len(ids)) - first, 0) // 64
    for start in range(first, len(ids), 64):
        plain_passes(oracles["large"], ids, spans[: start + 64], start, 0.5, 0.5, np.inf, 4)
    assert events[-1].reply.token_ids == ids[first:]


def test_without_a_length_the_refined_canvas_follows_the_draft(models, data, caplog):
    questions = cases(data, "questions")
    replies = [models["large"].generate(each["prompt"], refine="global", block_length=8) for each in questions]
    assert sum(reply.text == each["answer"] for reply, each in zip(replies, questions, strict=True)) >= 40
    assert not caplog.text
    assert not models["large"].generate(questions[1]["prompt"], refine="global", block_length=8, max_tokens=400).text
    assert "erased the whole draft" in caplog.text


def test_text_that_waits_for_a_stop_string_stays_provisional(models):
    events = list(models["large"].stream("eahwgsiordxujrwmzog", stop="ghZ", **GOLDEN))
    waiting = next(at for at, event in enumerate(events) if event.text)
    assert (events[waiting].text, events[waiting].provisional, events[waiting + 1].provisional[:2]) == (
        "adeg",
        "gh",
        "gh",
    )


def test_only_whole_blocks_of_the_same_length_are_reused(models):
    model, prompt = models["large"], "glynoiyxxyidpoagrab"  # 26 tokens with the template's
    model.reset()
    cached = [model.generate(prompt, block_length=size, max_tokens=24).cached_tokens for size in (8, 8, 4, 4)]
    assert cached == [0, 24, 0, 24]
    assert model.generate(prompt[:11] + "z" + prompt[12:], block_length=4, max_tokens=24).cached_tokens == 12


def test_provisional_text_is_marked_and_final_text_is_never_taken_back(models, data):
    case = cases(data)[0]
    events = list(models["large"].stream(case["prompt"], **GOLDEN))
    assert [event.text for event in events if event.text] == ["adggiiln", "ooprxxyy", "y"]
    assert all(len(event.provisional) <= 8 and event.draft is None for event in events)
    events = list(models["large"].stream(case["prompt"], refine="global", threshold=1, **GOLDEN))
    assert events[1].provisional.count("\N{LIGHT SHADE}") == 7
    assert not any(event.text or event.token_ids or event.answer for event in events[:-1])
    drafted = next(event for event in events if event.draft)
    assert drafted.provisional == drafted.draft != events[-1].text == events[-2].provisional == case["answer"]
    assert events[-1].provisional == ""


def test_streams_take_turns_and_may_be_cancelled_or_left(models, data):
    model, (one, other, *_) = models["large"], cases(data)
    streams = [model.stream(one["prompt"], refine="global", **GOLDEN), model.stream(other["prompt"], **GOLDEN)]
    events = zip(*zip_longest(*streams), strict=True)
    texts = ["".join(event.text for event in own if event) for own in events]
    assert texts == [one["refined"]["text"], other["large_quality"]["text"]]
    stream = model.stream(one["prompt"], refine="global", **GOLDEN)
    next(stream), next(stream), stream.cancel()
    assert ((reply := next(stream).reply).finish_reason, reply.text, reply.draft_passes) == ("cancelled", "", 1)
    assert model.generate(one["prompt"], **GOLDEN).text == one["large_quality"]["text"]


@pytest.mark.parametrize("refine", ["off", "global", "local"])
def test_limits_and_stop_strings_apply_to_final_text(sorter_bundle, models, refine):
    prompt, options = "glynoiyxxyidpoagr", {"refine": refine, "block_length": 8}
    reply = models["large"].generate(prompt, stop="il", max_tokens=24, **options)
    assert (reply.text, reply.finish_reason) == ("adggi", "stop")
    reply = models["large"].generate(prompt, max_tokens=5, **options)
    assert (len(reply.token_ids), reply.finish_reason) == (5, "length")
    with treespec.load(sorter_bundle, context=27) as model:
        reply = model.generate(prompt, **options)
        assert (len(reply.token_ids), reply.finish_reason) == (3, "context")


def test_a_seed_repeats_a_sample_and_no_mask_is_ever_written(models):
    options = {"temperature": 50, "editing_passes": 2, "refine": "global", **GOLDEN}
    replies = [models["large"].generate("<|mask|>abc", seed=seed % 20, **options).token_ids for seed in range(21)]
    assert replies[0] == replies[20] != replies[1]
    assert MASK not in np.concatenate(replies)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tree": "ddtree"}, "tree does not apply to a diffusion model"),
        ({"budget": 4}, "budget does not apply"),
        ({"repetition_penalty": 1.1}, "repetition-penalty does not apply"),
        ({"logprobs": 0}, "logprobs does not apply"),
        ({"regex": "a+"}, "regex does not apply"),
        ({"tools": [{"name": "f"}], "tool_choice": "required"}, "tool-choice does not apply"),
        ({"refine": "all"}, "one of off, global, local"),
        ({"refine_passes": 2}, "needs refine"),
        ({"refine": "local", "refine_from": "drafter"}, "no drafter"),
        ({"refine": "local", "refine_from": "masks", "refine_passes": 0}, "at least one pass"),
        ({"block_length": 0}, "from 1 to 128"),
        ({"threshold": float("nan")}, "from 0 to 1"),
    ],
    ids=str,
)
def test_options_that_do_not_apply_are_refused(models, options, words):
    with pytest.raises(TreespecError, match=words):
        models["small"].stream("abc", **options)


def test_an_ordinary_model_refuses_the_options_of_diffusion(storyteller):
    for options in ({"refine": "global"}, {"preset": "speed"}, {"block_length": 8}):
        with pytest.raises(TreespecError, match="is for diffusion models"):
            storyteller.stream("Hello", **options)


def test_a_pair_must_be_of_one_kind_and_share_a_tokenizer(tmp_path, data, sorter_bundle, story_bundle):
    large, other = data / "sorters/large", shutil.copytree(data / "sorters/small", tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace("<role>", "<part>"))
    pairs = [(large, other, "another vocabulary"), (large, data / "drafters/dflash", "drafts trees")]
    masked = shutil.copytree(data / "sorters/small", tmp_path / "masked")
    edit_json(masked / "tokenizer_config.json", mask_token="<|startoftext|>")
    pairs.append((large, masked, "another mask"))
    pairs += [(large, data / "storyteller", "large is a diffusion"), (data / "storyteller", large, "large is a diff")]
    for model, drafter, words in pairs:
        with pytest.raises(TreespecError, match=words):
            export(model, tmp_path / "bundle", drafter=drafter)
    assert not (tmp_path / "bundle").exists()
    for model, drafter in [(sorter_bundle, story_bundle), (story_bundle, sorter_bundle)]:
        with pytest.raises(TreespecError, match="large is a diffusion model and storyteller is not"):
            treespec.load(model, drafter=drafter)


def test_the_tokenizer_names_the_mask_and_the_end_before_the_config_does(tmp_path, data):
    folder = shutil.copytree(data / "sorters/small", tmp_path / "model")
    edit_json(folder / "config.json", mask_token_id=280)
    manifest = quick_export(folder).manifest
    assert (manifest.diffusion, manifest.text.end_ids) == (Diffusion(MASK, END), [END, ROLE_END])
    (folder / "special_tokens_map.json").unlink()
    edit_json(folder / "tokenizer_config.json", drop=["mask_token", "eos_token"])
    assert quick_export(folder).manifest.diffusion == Diffusion(280, END)
    edit_json(folder / "config.json", mask_token_id=156_895)
    with pytest.raises(TreespecError, match=r"mask_token_id.*below 288"):
        quick_export(folder)


def test_the_cuda_backend_writes_what_the_cpu_does(request, gpu_kind, tmp_path, data):
    if gpu_kind == "simulated":
        request.getfixturevalue("simulate")()
    if reason := survey_machine().skip_reasons.get("cuda"):
        pytest.skip(reason)
    folders = [shutil.copytree(data / "sorters" / size, tmp_path / size) for size in ("large", "small")]
    for folder in folders:
        edit_json(folder / "config.json", max_position_embeddings=1024)
    bundle = quick_export(folders[0], backends=["cuda"], drafter=folders[1])
    with treespec.load(bundle.folder, backend="cuda") as gpu, treespec.load(bundle.folder, backend="cpu") as cpu:
        prompt = cases(data)[1]["prompt"]
        for options in ({}, {"refine": "local"}, {"refine": "global"}, {"refine": "global", "max_tokens": 300}):
            one, other = (model.generate(prompt, block_length=8, **options) for model in (gpu, cpu))
            assert (one.token_ids, one.passes, one.draft_passes) == (other.token_ids, other.passes, other.draft_passes)
        with pytest.raises(TreespecError, match=r"holds 512 tokens.*--refine local"):
            gpu.stream(prompt, refine="global", max_tokens=513)
