"""`treespec show`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from treespec.cli.options import complete_model
from treespec.cli.terminal import format_columns, format_megabytes, progress_bars, write

if TYPE_CHECKING:
    from treespec.diagnostics.description import Description


@click.command()
@click.argument("model", shell_complete=complete_model)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def show(model: str, as_json: bool) -> None:
    """Describe a model. For one that is not cached, only its configs and tokenizer, or its header, are fetched."""
    from treespec.diagnostics.description import describe_model

    found = describe_model(model, progress_bars())
    rows = [[name, text] for name, text in _format_rows(found).items() if text]
    write((json.dumps(asdict(found)) if as_json else format_columns(rows, left_columns=2)) + "\n")


def _format_rows(found: "Description") -> dict[str, str | None]:
    """Return the text for each heading, or None to leave it out."""
    from treespec.bundle.manifest import MTP_DRAFTER

    tools = "yes" if found.tools else "described in the prompt, since its template has no place for them"
    suggestion = f". On a CPU, the catalogue suggests {found.suggested_drafter}" if found.suggested_drafter else ""
    drafter = "its own MTP head" if found.drafter == MTP_DRAFTER else found.drafter or "none"
    bundle = found.folder and f"{format_megabytes(found.bytes or 0)} in {found.folder}"
    download = f"{format_megabytes(found.download_bytes)} in " if found.download_bytes else ""
    return {
        "Model": found.model,
        "Family": (found.family or "not recorded in this bundle") + ", a diffusion model" * found.diffusion,
        "Parameters": _format_count(found.parameters),
        "Source": found.quantization and f"quantized as {found.quantization}",
        "Copy of": found.base_model,
        "Precision": found.precision + ", once it is exported" * (not found.folder),
        "Matrices": ", ".join(f"{_format_count(count)} {name}" for name, count in found.matrices.items()),
        "Context": f"{found.context:,} tokens by default, and {found.max_context:,} at most",
        "KV cache": f"{format_megabytes(found.cache_bytes)} for a conversation of {found.context:,} tokens",
        "State": f"{found.state_bytes / 1e6:.3g} MB for each conversation, beside its KV cache"
        if found.state_bytes
        else None,
        "Chat": "yes" if found.chat else "no, it has no chat template",
        "Thinking": "yes" if found.thinking else "no",
        "Tools": tools if found.chat else "no",
        "Sampling": ", ".join(f"{name} {value:g}" for name, value in found.sampling.items()) or "greedy",
        "Drafter": f"{drafter}{suggestion}",
        "Bundle": bundle or "none yet. `treespec pull` makes it",
        "Checkpoint": found.checkpoint_folder and download + found.checkpoint_folder,
        "To download": format_megabytes(found.bytes_to_download) if found.bytes_to_download else None,
    }


def _format_count(count: int) -> str:
    unit, letter = (1e9, "B") if count >= 999.5e6 else (1e6, "M")
    return f"{count / unit:.3g}{letter}"
