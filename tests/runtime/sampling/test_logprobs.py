import pytest
import torch
import transformers

import treespec
from scripted import reciting_model


@pytest.fixture(scope="module")
def reference(data):
    return transformers.AutoModelForCausalLM.from_pretrained(data / "storyteller", dtype=torch.float32)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 3, "seed": 2, "repetition_penalty": 1.3}, {"regex": "Zed [a-z ]{40}"}]
)
@pytest.mark.parametrize("count", [0, 20])
def test_logprobs_are_the_models_own_whatever_the_sampling(storyteller, reference, stories, options, count):
    prompt = stories[0]["prompt_ids"]
    events = list(storyteller.stream(stories[0]["prompt"], logprobs=count, budget=15, max_tokens=30, **options))
    reply = events[-1].reply
    with torch.no_grad():
        expected = reference(torch.tensor([prompt + reply.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    assert [[entry.token_id for entry in event.logprobs] for event in events] == [event.token_ids for event in events]
    assert max(reply.tree_sizes) > 1
    for entry, row in zip(reply.logprobs, expected, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=0.02)
        assert [each.logprob for each in entry.top] == pytest.approx(row.topk(count).values.tolist(), abs=0.02)
        assert all(each.logprob == pytest.approx(row[each.token_id].item(), abs=0.02) for each in entry.top)


def test_logprobs_on_a_gpu_are_the_cpus(simulate, gpu_story_bundle, storyteller, stories):
    simulate()
    options = {"logprobs": 3, "max_tokens": 8, "budget": 7, "regex": "Ada [a-z ]+"}
    with treespec.load(gpu_story_bundle.folder, backend="cuda") as model:
        on_gpu, on_cpu = (each.generate(stories[0]["prompt"], **options) for each in (model, storyteller))
    assert on_gpu.token_ids == on_cpu.token_ids
    for ours, theirs in zip(on_gpu.logprobs, on_cpu.logprobs, strict=True):
        assert [each.logprob for each in ours.top] == pytest.approx([each.logprob for each in theirs.top], abs=0.1)


def test_the_bytes_of_split_characters_add_up():
    reply = reciting_model(lambda prompt: "é日🙂").generate("Hi", logprobs=1)
    assert b"".join(entry.utf8 for entry in reply.logprobs).decode() == "é日🙂</s>"
