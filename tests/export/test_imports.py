"""Exporting GGUF files and quantized checkpoints: as models and as drafters, and with each of the exporter's flags."""

import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

import treespec
from block_formats import MINIMA_32, export_in_formats, mixed
from checkpoints import make_checkpoint
from gguf_edits import GGUF
from quantized_checkpoints import QUANTIZED, copy_quantized
from stored_weights import edit_after_writing
from treespec import TreespecError
from treespec.bundle import resolve
from treespec.errors import ResourceError
from treespec.utils.progress import no_progress
from treespec_export import pipeline
from treespec_export.distill.target import FrozenTarget
from treespec_export.steps.preview import preview
from treespec_export.steps.sources import read_source

STORYTELLER = GGUF / "storyteller-Q4_0.gguf"
DRAFTERS = ("dflash", "dspark")
MODELS = sorted(
    path.stem for path in GGUF.glob("*-*.gguf") if not path.name.startswith(DRAFTERS) and "-0000" not in path.name
)
QUICKLY_VERIFIED = ("wide-Q4_K_M", "llama3-BF16", "experts-Q4_1")


def export(model, tmp_path, **settings):
    return pipeline.export(model, tmp_path / "bundle", **{"backends": ["cpu"], "warm_prompts": 0} | settings)


def test_a_first_use_says_the_size_and_writes_nothing_beside_the_file(tmp_path, empty_home, caplog):
    (folder := tmp_path / "models").mkdir()
    file, notices = shutil.copy(STORYTELLER, folder), []
    bundle = resolve.open_bundle(file, lambda *arguments: notices.append(list(caplog.messages)))
    size = (bundle.folder / "weights.bin").stat().st_size
    assert notices[0] == [f"The bundle of storyteller-Q4_0 will take about {size / 1e6:.1f} MB on disk."]
    assert read_source(file, None, None, None, no_progress).weights_size == size
    assert (bundle.manifest.quantization, bundle.manifest.precision) == ("Q4_0", "int4")
    assert [path.name for path in folder.iterdir()] == [STORYTELLER.name]


def test_a_first_use_does_not_load_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "overflows_cache", lambda *arguments: pytest.fail("it ran the model"))
    bundle = export(STORYTELLER, tmp_path, warm_prompts=None, on_first_use=True)[0]
    assert bundle.manifest.native_matrices


def test_a_disk_without_room_is_refused_at_once(tmp_path, monkeypatch):
    size = read_source(STORYTELLER, None, None, None, no_progress).weights_size
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size - 1))
    with pytest.raises(ResourceError, match=f"it needs {size:,} bytes"):
        export(STORYTELLER, tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "drafter", "encodings"),
    [
        ("gguf/storyteller-Q8_0.gguf", "drafters/domino", ("int8", "int4")),
        ("storyteller", "gguf/dspark-Q8_0.gguf", ("int4", "int8")),
        ("gguf/split-Q4_0-00002-of-00003.gguf", "gguf/dflash-Q4_0.gguf", ("int4", "int4")),
    ],
)
def test_a_block_drafter_speeds_up_any_copy_of_its_model(data, tmp_path, stories, model, drafter, encodings):
    bundle = export(data / model, tmp_path, drafter=data / drafter)[0]
    assert tuple(bundle.manifest.tensors[f"{part}layers.0.up"].encoding for part in ("", "drafter.")) == encodings
    with treespec.load(bundle.folder) as loaded:
        plain, drafted = (loaded.generate(stories[0]["prompt"], tree=tree, max_tokens=40) for tree in ("off", "chain"))
    assert drafted.text == plain.text and len(drafted.accepted) < 0.8 * len(plain.accepted)


def test_a_gguf_file_is_a_draft_model(data, tmp_path, caplog):
    bundle = export(data / "storyteller", tmp_path, drafter=STORYTELLER)[0]
    assert bundle.manifest.draft_model == "storyteller-Q4_0" and "will take" in caplog.text


@pytest.mark.parametrize(("name", "precision"), [("Q4_0", "int4"), ("Q8_0", "int8"), ("BF16", "int4")])
def test_a_preview_has_the_precision_of_the_export(name, precision):
    found = preview(str(GGUF / f"storyteller-{name}.gguf"))
    assert (found.model, found.precision, found.chat) == (f"storyteller-{name}", precision, True)


def test_calibration_is_refused_unless_the_weights_are_the_original_ones(tmp_path):
    with pytest.raises(TreespecError, match="quantized already, as Q4_0"):
        export(STORYTELLER, tmp_path, calibrate=True)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", [name if name in QUICKLY_VERIFIED else pytest.param(name, marks=pytest.mark.large) for name in MODELS]
)
def test_verify_compares_with_the_files_own_weights(tmp_path, name):
    precision = "fp32" if name.endswith("BF16") else None
    assert export(GGUF / f"{name}.gguf", tmp_path, precision=precision, verify=True)[1].divergence < (
        1e-6 if precision else 0.1
    )


def test_verify_accepts_kept_integers_and_notices_one_that_changed(tmp_path, monkeypatch):
    folder = make_checkpoint(tmp_path / "model", "qwen2")
    export_in_formats(folder, mixed, verify=True)
    edit_after_writing(monkeypatch, lambda integers, scales: np.copyto(integers[:1], integers[:1] ^ 1))
    with pytest.raises(TreespecError, match=r"layers\.1\.up is .* rounding steps"):
        export_in_formats(folder, MINIMA_32, verify=True)


@pytest.mark.parametrize(
    "name",
    [
        "awq",
        *(
            pytest.param(each.name, marks=pytest.mark.large)
            for each in sorted(QUANTIZED.iterdir())
            if each.name != "awq"
        ),
    ],
)
def test_verify_takes_quantized_safetensors(tmp_path, name):
    bundle, agreement = export(copy_quantized(name, tmp_path), tmp_path, verify=True)
    assert bundle.manifest.quantization and agreement.divergence < 0.1


def test_distillation_learns_from_the_files_own_weights():
    source = read_source(STORYTELLER, None, "fp32", None, no_progress)
    target = FrozenTarget(source, torch.device("cpu"), torch.float32)
    stored = next(each for each in gguf.GGUFReader(STORYTELLER).tensors if each.name == "token_embd.weight")
    assert np.array_equal(target.embedding.numpy(), gguf.dequantize(stored.data, stored.tensor_type))
