"""Distillation's parts against transformers, the dflash package and the runtime. No test here depends on time."""

import json
from contextlib import closing
from itertools import cycle, islice

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import save

import treespec
from caches import cache_of
from checkpoints import make_checkpoint, random_ids, reference_model
from gemma4_checkpoints import make_gemma4
from gpt_oss_checkpoints import make_gpt_oss
from gpu_models import FAMILIES
from hybrid_checkpoints import make_hybrid
from treespec.backends import base
from treespec.backends.cpu.backend import CpuBackend
from treespec.core.beam_search import BeamSearchConfig
from treespec.utils.progress import no_progress
from treespec_export.distill import answers as stored_answers
from treespec_export.distill.answers import TrainingBatch, shuffled_batches, write_shard
from treespec_export.distill.objective import _sample_vocabulary
from treespec_export.distill.plan import make_plan
from treespec_export.distill.prompts import PromptPool
from treespec_export.distill.target import FrozenTarget, LabelledAnswer
from treespec_export.distill.trainer import Trainer
from treespec_export.distill.workspace import Workspace
from treespec_export.pipeline import export
from treespec_export.steps.sources import read_source

CPU = torch.device("cpu")


def trained(data, stories, folder, head, steps):
    """Train a drafter on the six stories and export it. The trainer is left with the weights as they were saved."""
    with PromptPool(data / "storyteller.jsonl") as pool:
        plan = make_plan(str(data / "storyteller"), folder, pool, no_progress, head, None, None, 200, 4)
    torch.manual_seed(0)
    target = FrozenTarget(plan.target, CPU, torch.float32)
    answers = target.answer([each["prompt_ids"] for each in stories], [False] * 6, 200)
    batches = [TrainingBatch.of(answers[start : start + 2], CPU) for start in (0, 2, 4)]
    trainer = Trainer(Accelerator(cpu=True), target, plan.config, batches[0])
    for step, batch in enumerate(islice(cycle(batches), steps)):
        trainer.step(batch, step / steps)
    tensors = trainer.drafter.to_checkpoint()
    plan.workspace.write_drafter(plan.config, save(tensors, {"format": "pt"}))
    trainer.drafter.load_state_dict(tensors | {"tap_scales": torch.ones_like(trainer.drafter.tap_scales)})
    bundle = export(data / "storyteller", folder.parent / "bundle", drafter=folder, precision="fp32", warm_prompts=0)[0]
    return trainer, target, batches, bundle


@pytest.mark.parametrize("head", [True, False])
def test_it_learns_and_its_acceptance_is_that_of_the_runtime(data, stories, tmp_path, head):
    trainer, _, batches, bundle = trained(data, stories, tmp_path / "drafter", head, steps=120)
    with treespec.load(bundle.folder, backend="cpu") as model:
        rounds = [each for story in stories for each in model.generate(story["prompt"], tree="chain").accepted]
    assert bundle.manifest.block_drafter.family == ("domino" if head else "dflash")
    assert trainer.tokens_per_round(batches) == pytest.approx(np.mean(rounds), rel=0.02)
    assert np.mean(rounds) > 2.5


def test_the_dflash_package_loads_a_headless_one_and_gives_the_same_logits(data, stories, tmp_path):
    dflash = pytest.importorskip("dflash", reason="needs pip install --no-deps dflash")
    trainer, target, _, bundle = trained(data, stories, tmp_path / "drafter", head=False, steps=15)
    theirs, report = dflash.DFlashDraftModel.from_pretrained(
        tmp_path / "drafter", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    *context, anchor = ids = stories[0]["prompt_ids"] + stories[0]["greedy_ids"][:9]
    model, drafter = reference_model(data / "storyteller"), trainer.drafter
    with torch.no_grad():
        states = model(torch.tensor([context]), output_hidden_states=True).hidden_states
        hidden = theirs(
            position_ids=torch.arange(len(context) + theirs.block_size)[None],
            noise_embedding=model.model.embed_tokens(torch.tensor([[anchor] + [theirs.mask_token_id] * 7])),
            target_hidden=dflash.extract_context_feature(states, theirs.target_layer_ids),
        )
        expected = model.lm_head(hidden[0, 1:])
        # The two further tokens must be masked.
        target_states = target.hidden_states(torch.tensor([[*ids, 5, 6]]), drafter.target_layers)
        own, _ = drafter(
            target_states, torch.tensor([[3, len(context)]]), torch.tensor([[[9], [anchor]]]), target.embedding, None
        )
    np.testing.assert_allclose(own[0, 1] @ target.head.T, expected, atol=1e-4)
    with closing(CpuBackend(bundle, 100, 1)) as backend:
        backend.forward(base.Batch.causal(context, 0), cache_of(backend))
        cache_of(backend).commit(range(len(context)))
        np.testing.assert_allclose(
            [*map(backend.draft(anchor, BeamSearchConfig(0, 7), cache_of(backend)).full, range(7))], expected, atol=1e-4
        )


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_moe", "qwen3_5", "gemma4", "gpt-oss"])
def test_a_batch_of_answers_is_what_each_prompt_gets_alone(tmp_path, monkeypatch, family):
    changes = FAMILIES.get(family, {"num_experts": 8}) | {"tie_word_embeddings": False}
    folder, end_ids = tmp_path / "model", list(range(0, 250, 9))
    if family == "qwen3_5":
        make_hybrid(folder, mtp=True, vision=True, eos_token_id=end_ids)
        monkeypatch.setattr(
            "treespec_export.distill.target._PREFILL_TOKENS", 40
        )  # so that the padding fills whole chunks
    elif family in ("gemma4", "gpt-oss"):
        {"gemma4": make_gemma4, "gpt-oss": make_gpt_oss}[family](
            folder, eos_token_id=end_ids, tie_word_embeddings=False
        )
    else:
        make_checkpoint(folder, family, eos_token_id=end_ids, **changes)
    source, model = read_source(folder, None, "fp32", None, no_progress), reference_model(folder)
    prompts, samples = [random_ids(length, length) for length in (1, 4, 9, 9, 20, 30)], [False] * 5 + [True]
    torch.manual_seed(0)
    answers = FrozenTarget(source, CPU, torch.float32).answer(prompts, samples, 25)
    assert len({len(each.ids) for each in answers}) > 1
    for prompt, answer, is_sampled in zip(prompts, answers, samples, strict=True):
        written = answer.tokens[len(prompt) :].tolist()
        with torch.no_grad():
            top = model(answer.tokens[None, :-1].long()).logits[0, len(prompt) - 1 :, :258].topk(4)
        assert answer.ids.tolist() == top.indices.tolist()
        np.testing.assert_allclose(answer.logits, top.values - top.values[:, :1], atol=5e-3)
        assert is_sampled or written == top.indices[:, 0].tolist()
        ends = [token in source.manifest.text.end_ids for token in written]
        assert not any(ends[:-1]) and (ends[-1] or len(written) == 25)


def test_the_sampled_vocabulary_estimates_the_whole_total():
    torch.manual_seed(0)
    logits, ids, totals = torch.randn(50_000), torch.randint(50_000, (3, 40, 4)), []
    for _ in range(100):
        columns, labels, log_weights = _sample_vocabulary(ids, len(logits))
        totals.append((logits[columns] + log_weights).exp().sum())
    assert columns[labels].equal(ids) and len(columns.unique()) == len(columns) < 2000
    assert np.mean(totals) == pytest.approx(float(logits.exp().sum()), rel=0.02)


def test_an_epoch_has_every_answer_once_and_holds_few_files_at_a_time(tmp_path, monkeypatch):
    workspace, labels, read = Workspace(tmp_path / "job"), torch.zeros(2, 4), []
    for shard in range(41):
        answers = [LabelledAnswer(torch.full((3,), 5 * shard + each), labels.int(), labels.half()) for each in range(5)]
        workspace.record.shards.append(write_shard(workspace.training / str(shard), answers))
    load_file = stored_answers.load_file
    monkeypatch.setattr(stored_answers, "load_file", lambda path: read.append(path) or load_file(path))
    batches = shuffled_batches(workspace, 2, seed=0)
    first = next(batches)
    assert len(read) == 16
    epoch = [int(answer.tokens[0]) for batch in (first, *islice(batches, 119)) for answer in batch]
    assert sorted(epoch) == list(range(5, 205)) != epoch  # the first file is held out


def test_a_restored_trainer_takes_the_same_step(data, stories, tmp_path):
    trainer, target, batches, _ = trained(data, stories, tmp_path / "drafter", head=True, steps=3)
    config = json.loads((tmp_path / "drafter/config.json").read_text())
    restored = Trainer(Accelerator(cpu=True), target, config, batches[1])
    restored.restore(trainer.state())
    for each in (trainer, restored):
        torch.manual_seed(1)
        each.step(batches[0], 0.5)
    torch.testing.assert_close(restored.state(), trainer.state())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_prompt_file_reads_alike_however_it_was_saved(data, tmp_path, encoding):
    (tmp_path / "saved").write_bytes(
        (data / "storyteller.jsonl").read_text().replace("\n", "\r\n\r\n").encode(encoding)
    )
    with PromptPool(data / "storyteller.jsonl") as clean, PromptPool(tmp_path / "saved") as saved:
        assert [saved[at] for at in range(len(saved))] == [clean[at] for at in range(6)]


def test_the_built_in_prompts_are_many_and_filled_in():
    with PromptPool(None) as pool:
        prompts = {pool[at].replace("{earlier}", "") for at in range(len(pool))}
    assert len(prompts) > 4000
    assert not [each for each in prompts if "{topic}" in each or "{number}" in each or not each.strip()]
