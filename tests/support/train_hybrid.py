"""Trains tests/data/hybrid, a tiny Qwen3.5 with an MTP head, on stories that the storyteller samples.

    python tests/support/train_hybrid.py [FOLDER]

At each choice in a story, every wording that the storyteller knows is equally likely. With the storyteller's own odds,
the head learns the favourite wording, its chain is almost always right, and a tree has nothing to add.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, Qwen3_5ForCausalLM, Qwen3_5TextConfig
from transformers.generation import MinPLogitsWarper
from transformers.modeling_layers import MtpLayer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer, Qwen3_5RMSNorm

DATA = Path(__file__).parents[1] / "data"
HELD_OUT = 100  # the last prompts of story-prompts.jsonl
STORIES_PER_PROMPT, LENGTH = 2, 128
STEPS, BATCH, LEARNING_RATE = 900, 8, 5e-3
MIN_P = 0.02  # a token is a known wording if it is this likely, relative to the best
MTP_DEPTHS = 2
PAD = 500

TEXT_CONFIG = {
    "model_type": "qwen3_5_text",
    "attention_bias": False,
    "attn_output_gate": True,
    "dtype": "bfloat16",
    "eos_token_id": 502,
    "full_attention_interval": 4,
    "head_dim": 64,
    "hidden_act": "silu",
    "hidden_size": 64,
    "intermediate_size": 128,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 64,
    "max_position_embeddings": 2048,
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "num_attention_heads": 4,
    "num_hidden_layers": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000,
        "rope_type": "default",
    },
    "tie_word_embeddings": True,
    "vocab_size": 512,
}
MTP_NAMES = {
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
    "mtp_block.": "mtp.layers.0.",
    "post_norm.": "mtp.norm.",
}


def sample_stories(teacher, prompts):
    """Return tokens [stories, LENGTH], padded on the right, and which of them belong to a reply."""
    tokenizer = AutoTokenizer.from_pretrained(DATA / "storyteller", padding_side="left")
    tokens = torch.full((len(prompts), LENGTH), PAD)
    is_reply = torch.zeros_like(tokens, dtype=torch.bool)
    for first in range(0, len(prompts), 100):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts[first : first + 100]]
        batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        evenly = {"logits_processor": [MinPLogitsWarper(MIN_P)], "temperature": 1000.0, "top_k": 0}
        texts = teacher.generate(**batch, max_length=LENGTH, do_sample=True, **evenly)
        for row, (text, mask) in enumerate(zip(texts, batch["attention_mask"], strict=True), first):
            text = text[text != PAD]
            tokens[row, : len(text)] = text
            is_reply[row, mask.sum() : len(text)] = True
    return tokens, is_reply


def mtp_config():
    config = Qwen3_5TextConfig(**TEXT_CONFIG | {"num_hidden_layers": 1, "layer_types": ["full_attention"]})
    config._attn_implementation = "sdpa"
    return config


def build(teacher):
    config = Qwen3_5TextConfig(**TEXT_CONFIG)
    model = Qwen3_5ForCausalLM(config).float()
    head = MtpLayer(mtp_config(), Qwen3_5DecoderLayer, Qwen3_5RMSNorm, layer_idx=0)
    with torch.no_grad():
        model.lm_head.weight.copy_(teacher.lm_head.weight)
        for layer in model.model.layers[:3]:  # By default, a state is forgotten within a token or two.
            layer.linear_attn.A_log.copy_(torch.linspace(-6, -1, config.linear_num_value_heads))
            torch.nn.init.normal_(layer.linear_attn.conv1d.weight, std=0.4)
    return model, head


def predict(model, head, tokens):
    """Yield logits for the model and then for each depth of the head. Those of depth d start at token d."""
    hidden = model.model(tokens, use_cache=False).last_hidden_state
    yield model.lm_head(hidden)
    cache, length = DynamicCache(), tokens.shape[1]
    for depth in range(1, MTP_DEPTHS + 1):
        # As in a draft, a row sees the text up to its root, and then only its own ancestors.
        rows = length - depth
        text = torch.ones(rows, length - 1, dtype=torch.bool).tril()
        ancestors = [torch.eye(rows, length - earlier, dtype=torch.bool) for earlier in range(2, depth + 1)]
        embedded = model.model.embed_tokens(tokens[:, depth:])
        rope = model.model.rotary_emb(embedded, torch.arange(depth, length).expand(3, 1, -1))
        hidden = head(embedded, hidden[:, :-1], rope, torch.cat([text, *ancestors], 1)[None, None], None, cache)
        yield model.lm_head(hidden)


def losses(model, head, tokens, is_reply):
    """Return the cross-entropy over the replies, for the model and for each depth of the head."""
    length = int(is_reply.any(0).nonzero().max())
    wanted, counted = tokens[:, 1 : length + 1], is_reply[:, 1 : length + 1]
    scored = (logits[counted[:, depth:]] for depth, logits in enumerate(predict(model, head, tokens[:, :length])))
    return torch.stack([functional.cross_entropy(logits, wanted[counted]) for logits in scored])


def train(model, head, tokens, is_reply):
    parameters = [*model.parameters(), *head.parameters()]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, betas=(0.9, 0.98), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, total_steps=STEPS, pct_start=0.05, cycle_momentum=False
    )
    for step in range(STEPS):
        rows = torch.randint(len(tokens), (BATCH,))
        loss = losses(model, head, tokens[rows], is_reply[rows])
        optimizer.zero_grad()
        (loss[0] + 0.3 * loss[1:].mean()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(step, loss.detach().numpy().round(3), flush=True)


def save(model, head, folder):
    tensors = {f"model.language_model.{name}": tensor for name, tensor in model.model.state_dict().items()}
    for name, tensor in head.state_dict().items():
        part = name[: name.index(".") + 1]
        tensors[MTP_NAMES[part] + name.removeprefix(part)] = tensor
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: t.bfloat16() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    config = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}
    config |= {"text_config": TEXT_CONFIG, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(DATA / "storyteller" / name, folder / name)


def main(folder):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    prompts = [json.loads(line)["prompt"] for line in (DATA / "story-prompts.jsonl").read_text().splitlines()]
    teacher = AutoModelForCausalLM.from_pretrained(DATA / "storyteller", dtype=torch.float32)
    model, head = build(teacher)
    train(model, head, *sample_stories(teacher, prompts[:-HELD_OUT] * STORIES_PER_PROMPT))
    save(model, head, folder)
    with torch.no_grad():
        print("held out:", losses(model, head, *sample_stories(teacher, prompts[-HELD_OUT:])).numpy())


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else DATA / "hybrid")
