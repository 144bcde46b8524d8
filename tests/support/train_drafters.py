"""Trains an EAGLE-3 drafter for the storyteller, and a tiny Gemma 4 with an assistant, on the storyteller's stories.

Each runs in its publisher's own class, so speculators must be installed. tests/data/README.md gives the command.
"""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from eagle_checkpoints import TAPS, make_eagle3
from gemma4_checkpoints import FULL, SLIDING
from record_eagle3 import Speculator
from train_hybrid import DATA, HELD_OUT, sample_stories

STEPS, BATCH, DEPTHS, WINDOW = 300, 8, 3, 16
DRAFT_VOCAB = 320
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "intermediate_size": 128}
GEMMA4 = HEADS | {"vocab_size": 512, "hidden_size": 64, "global_head_dim": 64, "sliding_window": WINDOW}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "max_position_embeddings": 512}
GEMMA4 |= {"bos_token_id": 500, "eos_token_id": 502, "pad_token_id": None}


def train(model, predict, stories, labels=None):
    """Fit `predict(tokens)`, which yields pairs of a distance d, and logits whose row i is for token i + d."""
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 5e-3, weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS, pct_start=0.05)
    for step in range(STEPS):
        rows = torch.randint(len(stories[0]), (BATCH,))
        tokens, is_reply = (each[rows] for each in stories)
        wanted, losses = torch.where(is_reply, tokens if labels is None else labels[tokens], -100), []
        for ahead, logits in predict(tokens):
            own = wanted[:, ahead:]
            losses.append(functional.cross_entropy(logits[:, : own.shape[1]].flatten(0, 1), own.flatten()))
        optimizer.zero_grad()
        sum(losses).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 49:
            print(step, torch.stack(losses).detach().numpy().round(3), flush=True)


def train_eagle3(teacher, stories, folder):
    layer = HEADS | {"layer_types": [SLIDING], "sliding_window": 48}
    settings = {"draft_vocab_size": DRAFT_VOCAB, "norm_before_residual": True, TAPS: [1, 2, 3]}
    model = Speculator(teacher, make_eagle3(folder, DATA / "storyteller", layer=layer, **settings)).model
    kept = stories[0][stories[1]].bincount(minlength=512).topk(DRAFT_VOCAB).indices.sort().values
    labels = torch.full((512,), -100).index_copy(0, kept, torch.arange(DRAFT_VOCAB))
    model.lm_head.requires_grad_(True)

    def predict(tokens):
        states, logits = teacher.model(tokens, output_hidden_states=True).hidden_states, []
        taps = torch.cat([states[tap] for tap in settings[TAPS]], -1)
        with model.lm_head.register_forward_hook(lambda _, inputs, output: logits.append(output)):
            for own_taps, text in zip(taps[:, None, :-1], tokens[:, None, 1:], strict=True):
                model(own_taps, text, torch.zeros_like(text), ttt_steps=DEPTHS)
        return [(2 + depth, torch.cat(logits[depth::DEPTHS])) for depth in range(DEPTHS)]

    train(model, predict, stories, labels)
    tensors = {name: model.state_dict()[name].bfloat16() for name in load_file(folder / "model.safetensors")}
    tensors |= {"d2t": kept - torch.arange(DRAFT_VOCAB), "t2d": labels >= 0}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["speculators_config"]["verifier"] = {"name_or_path": "storyteller", "architectures": ["Qwen3ForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def train_gemma4(stories, folder):
    layers = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 1}
    model = transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**GEMMA4, **layers))
    _soften_attention(model)
    train(model, lambda tokens: [(1, model(tokens, use_cache=False).logits)], stories)
    model.bfloat16().save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(DATA / "storyteller" / name, folder / name)
    return model.float().requires_grad_(False)


def train_assistant(target, stories, folder):
    text = GEMMA4 | {"model_type": "gemma4_text", "num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=64)
    _soften_attention(model := transformers.Gemma4AssistantForCausalLM(config))

    def predict(tokens):
        seen = target.model(tokens, use_cache=False, return_shared_kv_states=True)
        hidden, roots = seen.last_hidden_state[:, :-1], torch.arange(1, tokens.shape[1])
        back = (roots[:, None] - torch.arange(tokens.shape[1]))[None, None]  # from each root to each key
        masks = {FULL: back > 0, SLIDING: (back > 0) & (back < WINDOW)}
        masks = {kind: torch.where(mask, 0, -torch.inf) for kind, mask in masks.items()}
        context = {"attention_mask": masks, "position_ids": roots[None], "shared_kv_states": seen.shared_kv_states}
        for depth in range(DEPTHS):
            inputs = torch.cat([target.model.embed_tokens(tokens.roll(-depth, 1)[:, 1:]), hidden], -1)
            output = model.model(inputs_embeds=model.pre_projection(inputs), use_cache=False, **context)
            hidden = model.post_projection(output.last_hidden_state)
            yield 2 + depth, model.lm_head(output.last_hidden_state)

    train(model, predict, stories)
    model.bfloat16().save_pretrained(folder)


def _soften_attention(model):
    """Start with small queries, since Gemma 4 does not scale its scores."""
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.data.fill_(0.125)


if __name__ == "__main__":
    torch.manual_seed(0)
    prompts = [json.loads(line)["prompt"] for line in (DATA / "story-prompts.jsonl").read_text().splitlines()]
    teacher = transformers.AutoModelForCausalLM.from_pretrained(DATA / "storyteller", dtype=torch.float32)
    stories = sample_stories(teacher.requires_grad_(False), prompts[:-HELD_OUT:2])
    train_assistant(train_gemma4(stories, DATA / "gemma4"), stories, DATA / "drafters" / "assistant")
    train_eagle3(teacher, stories, DATA / "drafters" / "eagle3")
