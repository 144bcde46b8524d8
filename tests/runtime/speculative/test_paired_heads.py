"""Drafting with a trained EAGLE-3 and a trained assistant, from their names to accepted tokens."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from click.testing import CliRunner

import treespec
from acceptance import tokens_per_round
from checkpoints import edit_json
from eagle_checkpoints import TAPS, make_eagle3
from internals import loaded_of
from treespec.backends.nvidia.startup.memory import OVERHEAD
from treespec.backends.nvidia.startup.prepared import estimate_video_memory
from treespec.bundle.bundle_cache import cached_bundles, find_cached
from treespec.bundle.export_commands import export_command
from treespec.cli.doctor import doctor
from treespec.cli.show import show
from treespec.core.options import TREE_RULES
from treespec.errors import BackendError, TreespecError
from treespec_export.pipeline import export

TARGETS = {"eagle3": "storyteller", "assistant": "gemma4"}
RULES = [{"tree": rule} for rule in TREE_RULES if rule != "off"]
SAMPLING = {"temperature": 1.3, "top_k": 9, "repetition_penalty": 1.2, "seed": 3}


@pytest.fixture(scope="module")
def paired(data, tmp_path_factory):
    """Call it with a drafter's name for the bundle of the pair."""

    @cache
    def bundle(name, precision="int4", backend="cpu"):
        settings = {"drafter": data / "drafters" / name, "precision": precision, "backends": [backend]}
        return export(data / TARGETS[name], tmp_path_factory.mktemp(name) / "bundle", **settings)[0]

    return bundle


@pytest.fixture(scope="module", params=TARGETS)
def _model(paired, request):
    with treespec.load(paired(request.param).folder, backend="cpu") as model:
        yield model


@pytest.fixture
def model(_model):
    _model.reset()
    return _model


def assert_rules_give_the_plain_text(model, prompts, **sampling):
    def turns(rules):
        chat = model.chat(max_tokens=24, **sampling)
        return [chat.send(prompt, **rule).token_ids for prompt, rule in zip(prompts, rules, strict=False)]

    plain = turns([{"tree": "off"}] * 3)
    for rule in RULES:
        assert turns([rule, {"tree": "off"}, rule]) == plain


@pytest.mark.parametrize("sampling", [{}, SAMPLING], ids=["greedy", "sampled"])
def test_every_rule_gives_the_plain_text_over_several_turns(model, held_out_prompts, sampling, caplog):
    assert_rules_give_the_plain_text(model, held_out_prompts, **sampling)
    assert "The drafter failed" not in caplog.text


@pytest.mark.parametrize("name", TARGETS)
def test_on_standard_operators_too(paired, held_out_prompts, name):
    with treespec.load(paired(name, "fp32").folder, backend="cpu") as model:
        plain, drafted = (model.generate(held_out_prompts[0], tree=rule, max_tokens=40) for rule in ("off", "dartree"))
    assert drafted.token_ids == plain.token_ids and np.mean(drafted.accepted) > 2.5


@pytest.mark.large
@pytest.mark.parametrize("backend", ["cuda-native", "tensorrt-rtx"])
@pytest.mark.parametrize("name", TARGETS)
def test_on_the_simulated_gpu_up_to_the_end_of_the_context(simulate, paired, stories, name, backend, caplog):
    simulate()
    context = len(stories[0]["prompt_ids"]) + 14
    with treespec.load(paired(name, "int4", backend).folder, backend=backend, context=context) as model:
        plain = model.generate(stories[0]["prompt"], tree="off")
        for rule in ("chain", "dominotree", "auto"):
            reply = model.generate(stories[0]["prompt"], tree=rule)
            assert (reply.token_ids, reply.finish_reason, model.drafter) == (plain.token_ids, "context", name)
            assert max(reply.accepted) > 2 or rule == "auto"
    assert "only costs speed" not in caplog.text


@pytest.mark.large
@pytest.mark.parametrize("name", TARGETS)
def test_a_drafter_that_does_not_fit_on_the_gpu_costs_a_notice(simulate, paired, name, empty_home, caplog):
    bundle = paired(name, "int4", "cuda-native")
    simulate(memory=int(OVERHEAD + estimate_video_memory("cuda-native", bundle.manifest, 64)) - 1000, packages={})
    with treespec.load(bundle.folder, context=64) as model:
        assert (model.backend, model.drafter) == ("cuda-native", None)
        assert f"The drafter {name} is not used" in caplog.text
        assert len(model.generate("a", raw=True, max_tokens=2).token_ids) == 2


def test_a_drafter_that_fits_its_model_gets_several_tokens_a_round(model, held_out_prompts):
    chain, tree = (tokens_per_round(model, held_out_prompts[:4], 60, tree=rule) for rule in ("chain", "dominotree"))
    assert 2.5 < chain < tree
    assert tokens_per_round(model, held_out_prompts[:4], 60, budget=16) > chain


def test_acceptance_falls_if_the_taps_are_counted_from_the_wrong_end(data, paired, held_out_prompts, tmp_path):
    drafter = shutil.copytree(data / "drafters" / "eagle3", tmp_path / "eagle3")
    edit_json(drafter / "config.json", **{TAPS: [0, 1, 2]})
    mistaken = export(data / "storyteller", tmp_path / "bundle", drafter=drafter, backends=["cpu"])[0]
    with treespec.load(paired("eagle3").folder) as right, treespec.load(mistaken.folder) as wrong:
        rates = [tokens_per_round(model, held_out_prompts[:4], 60, tree="chain") for model in (right, wrong)]
    assert rates[0] > 1.1 * rates[1]


def test_requests_that_share_passes_draft_as_they_do_alone(model, held_out_prompts, monkeypatch):
    def answer(prompt):
        reply = model.generate(prompt, tree="dominotree", max_tokens=60)
        return reply.token_ids, reply.accepted

    def answer_cold(prompt):
        model.reset()
        return answer(prompt)

    alone, backend, shared = list(map(answer_cold, held_out_prompts[:4])), loaded_of(model).backend, []
    run = backend.forward_many
    monkeypatch.setattr(backend, "forward_many", lambda batches: shared.append(len(batches)) or run(batches))
    model.reset()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(answer, held_out_prompts[:4]))
    assert [ids for ids, _ in together] == [ids for ids, _ in alone] and max(shared) > 1
    assert sum(len(rounds) for _, rounds in together) <= sum(len(rounds) for _, rounds in alone) + 4


def test_a_reused_prefix_costs_at_most_one_round(model, held_out_prompts):
    prompt = model.tokenize(held_out_prompts[0])
    text = prompt + model.generate(prompt, raw=True, tree="off", max_tokens=20).token_ids
    continued, rewound = (model.generate(text, raw=True, tree="chain", max_tokens=40) for _ in range(2))
    model.reset()
    cold = model.generate(text, raw=True, tree="chain", max_tokens=40)
    for warm in (continued, rewound):
        assert warm.token_ids == cold.token_ids and len(warm.accepted) <= len(cold.accepted) + 1
        assert warm.cached_tokens >= len(text) - 2


@pytest.mark.parametrize("name", TARGETS)
def test_a_drafter_that_fails_costs_one_notice(paired, held_out_prompts, name, caplog):
    def failing(batch, cache):
        raise BackendError("It is broken.")

    with treespec.load(paired(name).folder, backend="cpu") as model:
        plain = model.generate(held_out_prompts[0], tree="off", max_tokens=20)
        loaded_of(model).backend.forward_mtp = failing
        for rule in ({"tree": "chain"}, {"budget": 16}):
            assert model.generate(held_out_prompts[0], max_tokens=20, **rule).token_ids == plain.token_ids
    assert caplog.text.count("The drafter failed") == 1


def test_padding_tokens_of_the_drafters_own_head_are_never_drafted(data, tmp_path, held_out_prompts, monkeypatch):
    drafter = make_eagle3(tmp_path / "random", data / "storyteller", draft_vocab_size=512, **{TAPS: [1]})
    bundle, seen = export(data / "storyteller", tmp_path / "out", drafter=drafter, precision="fp32")[0], set()
    with treespec.load(bundle.folder, backend="cpu") as model:
        run = (backend := loaded_of(model).backend).forward
        monkeypatch.setattr(backend, "forward", lambda batch, cache: seen.update(batch.tokens) or run(batch, cache))
        model.generate(held_out_prompts[0], tree="dartree", max_tokens=16)
    assert len(seen) > 150 and max(seen) < 504


@pytest.mark.parametrize("name", TARGETS)
def test_a_bundle_names_its_drafter_and_runs_without_it(paired, name):
    bundle = paired(name)
    found = json.loads(CliRunner().invoke(show, [str(bundle.folder), "--json"]).output)
    assert (found["drafter"], found["suggested_drafter"], found["state_bytes"]) == (name, None, 0)
    report = CliRunner().invoke(doctor, [str(bundle.folder)]).output
    assert name in next(line for line in report.splitlines() if "Neural drafter" in line)
    assert export_command(bundle, bundle.folder, None).endswith(f"--drafter {name}")
    with treespec.load(bundle.folder, drafter="none") as model:
        assert model.drafter is None
        with pytest.raises(TreespecError, match="needs a neural drafter"):
            model.generate("Hello", tree="dartree")
    with pytest.raises(TreespecError, match="has no MTP head"):
        treespec.load(bundle.folder, drafter="mtp")


def test_first_use_caches_the_pair_apart_from_the_model_with_its_own_head(data, empty_home, held_out_prompts):
    def reply(drafter):  # the hybrid model has the storyteller's sizes
        with treespec.load(data / "hybrid", drafter=drafter, backend="cpu") as model:
            return model.drafter, model.generate(held_out_prompts[0], max_tokens=12).token_ids

    name, text = reply(data / "drafters" / "eagle3")
    assert (name, [(each.drafter, each.has_mtp) for each in cached_bundles()]) == ("eagle3", [("eagle3", False)])
    exported_at = (pair := cached_bundles()[0].folder).stat().st_mtime_ns
    assert reply("mtp") == ("mtp", text)
    assert reply(data / "drafters" / "eagle3") == ("eagle3", text) and pair.stat().st_mtime_ns == exported_at
    assert [each.folder for each in find_cached("hybrid", "eagle3")] == [pair]
    assert [each.folder != pair for each in find_cached("hybrid", "mtp")] == [True]
