"""Drafters on the GPU backends: on the simulated device, and on a real GPU if there is one."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import treespec
from caches import cache_of
from checkpoints import quick_export, random_ids
from drafter_checkpoints import make_drafter
from gpu_models import wide_checkpoint
from gpu_sequences import spoil_drafter_cache
from internals import loaded_of
from treespec import TreespecError
from treespec.backends.base import Batch
from treespec.backends.correction_head import CorrectionHead
from treespec.backends.nvidia.startup.check import tolerance_for
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.prepared import PreparedBackend, estimate_video_memory
from treespec.backends.nvidia.startup.reference import Reference, beam_search_error
from treespec.backends.nvidia.startup.support import survey_machine
from treespec.core.beam_search import BeamSearchConfig, beam_search
from treespec.drafters.neural.rules import grow_best_first, prune_beams
from treespec.utils.progress import no_progress

pytest.importorskip("tensorrt_rtx")


def require(backend, gpu_kind, request):
    if gpu_kind == "simulated":
        request.getfixturevalue("simulate")()
    if reason := survey_machine().skip_reasons.get(backend):
        pytest.skip(reason)


def opened(backend, bundle):
    return closing(PreparedBackend.prepare(backend, bundle, 256, find_gpu(), no_progress).open())


@pytest.mark.parametrize(
    ("name", "backend"),
    [("domino", "tensorrt"), ("dflash", "tensorrt-rtx"), ("dspark", "cuda"), ("itself", "tensorrt")],
)
def test_every_rule_writes_what_the_cpu_does(drafted_story, stories, name, backend, gpu_kind, request):
    bundle = drafted_story(name, "cuda")
    require(backend, gpu_kind, request)
    rules = [{"tree": rule, "budget": 7} for rule in ("chain", "ddtree", "dominotree", "dartree", "auto")]

    def turns(backend):
        with treespec.load(bundle.folder, backend=backend, context=len(stories[0]["prompt_ids"]) + 34) as model:
            messages = [{"role": "user", "content": stories[0]["prompt"]}]
            replies = [model.generate(messages, max_tokens=10, **rule) for rule in rules]
            messages += [{"role": "assistant", "content": replies[0].text}, {"role": "user", "content": "Ada"}]
            replies += [model.generate(messages, temperature=1.2, seed=2, **rule) for rule in rules[3:]]
            replies += [model.generate(messages, tree=rule) for rule in ("auto", "bastion")]
        assert {reply.backend for reply in replies} == {backend}
        assert replies[-1].finish_reason == "context"
        return [reply.token_ids for reply in replies], [reply.accepted for reply in replies[:4]]

    assert turns(backend) == turns("cpu")


@pytest.mark.parametrize(
    ("family", "precision", "backend"), [("domino", "int4", "tensorrt-rtx"), ("dspark", "int8", "cuda")]
)
def test_one_launch_builds_the_tree_of_the_plain_search(tmp_path, simulate, family, precision, backend):
    target = wide_checkpoint(tmp_path / "target")
    drafter = make_drafter(tmp_path / "drafter", target, family, pure_draft_prefix_len=1)
    bundle, text = quick_export(target, precision, drafter=drafter, backends=["cuda"]), random_ids(9)
    device, depth = simulate(), bundle.manifest.block_drafter.depth
    with opened(backend, bundle) as gpu:
        gpu.forward(Batch.causal(text, 0), cache_of(gpu))
        cache_of(gpu).commit(range(9))
        for search, build in [
            (BeamSearchConfig(1, depth, 1), lambda lattice: grow_best_first(3, lattice, 16, 1)),
            (BeamSearchConfig(16, depth, 8), lambda lattice: grow_best_first(3, lattice, 16, 8)),
            (BeamSearchConfig(12, depth), lambda lattice: prune_beams(3, lattice, 30, -0.2)),
        ]:
            device.calls.clear()
            output = gpu.draft(3, search, cache_of(gpu))
            assert device.calls["cuStreamSynchronize"] == 1
            assert device.calls["cuGraphLaunch"] == (backend != "cuda")  # whose library launches its own
            tree, plain = (
                build(output.beams),
                build(beam_search(3, search, CorrectionHead(bundle).expansion(output, False))),
            )
            assert (tree.tokens, tree.parents) == (plain.tokens, plain.parents)
            np.testing.assert_allclose(tree.probabilities, plain.probabilities, rtol=0.02)
        # A wider search is left to the host.
        assert gpu.draft(3, BeamSearchConfig(33, depth), cache_of(gpu)).beams is None


@pytest.mark.parametrize("fault", [None, "wrong block", "wrong search"])
def test_the_check_covers_the_drafter_and_its_search(drafted_story, simulate, fault):
    bundle = drafted_story("dspark", "cuda")
    simulate(faults={"tensorrt": fault})
    with opened("tensorrt", bundle) as gpu:
        errors = (
            Reference.load(bundle.folder / "reference.npz").error_of(gpu, cache_of(gpu)),
            beam_search_error(gpu, cache_of(gpu), bundle),
        )
    assert [error > tolerance_for("tensorrt", bundle) for error in errors] == [
        fault == "wrong block",
        fault == "wrong search",
    ]


def test_a_drafter_that_overflows_costs_no_more_than_its_drafts(drafted_story, simulate, stories):
    bundle, device = drafted_story("domino", "cuda"), simulate()
    with treespec.load(bundle.folder, backend="cuda") as model:
        gpu, stream = loaded_of(model).backend, model.stream(stories[0]["prompt"], tree="dartree", budget=7)
        next(stream)
        spoil_drafter_cache(device, gpu)
        reply = list(stream)[-1].reply
        assert model.generate(stories[0]["prompt"], tree="chain", max_tokens=9).accepted == [8]
    assert (reply.token_ids, reply.tree_sizes[:2]) == (stories[0]["greedy_ids"], [1, 8])


def test_video_memory_is_counted_for_the_drafter_too(drafted_story, simulate):
    block, pair = (drafted_story(name, "cuda") for name in ("domino", "itself"))
    alone = estimate_video_memory("cuda", replace(block.manifest, block_drafter=None), 512)
    simulate(memory=int(600e6 + 1.01 * alone))
    for bundle, words in [(block, "video memory"), (pair, "For the drafter storyteller: .* video memory")]:
        with pytest.raises(TreespecError, match=words):
            treespec.load(bundle.folder, backend="cuda")


def test_tensorrt_rtx_builds_both_engines_in_int4(tmp_path):
    target = wide_checkpoint(tmp_path / "target")
    drafter = make_drafter(tmp_path / "drafter", target, "domino", block_size=3, pure_draft_prefix_len=1)
    bundle = quick_export(target, "int4", drafter=drafter, backends=["tensorrt-rtx"])
    assert {path.name for path in bundle.folder.glob("*.engine")} == {
        "tensorrt-rtx.engine",
        "drafter.tensorrt-rtx.engine",
    }
    assert not list(quick_export(target).folder.glob("*engine*"))
