"""Finding the models that LM Studio has stored, as PUBLISHER/MODEL/ with GGUF files or an MLX checkpoint."""

import os
from contextlib import suppress
from pathlib import Path

from treespec.bundle.checkpoint_files import has_safetensors_model
from treespec.bundle.gguf_files import gguf_models
from treespec.errors import TreespecError
from treespec.utils.files import list_folder, read_json_object, read_text


def list_models() -> list[Path]:
    """Return a part of each GGUF model, and the folder of each other one. What cannot be read is left out."""
    stores = list(filter(os.path.isdir, _model_folders()))
    repositories = [each for store in stores for publisher in _subfolders(store) for each in _subfolders(publisher)]
    # A large model's repository has a folder for each quantization.
    found = (each for repository in repositories for each in (repository, *_subfolders(repository)))
    folders = dict.fromkeys(each.resolve() for each in found)
    return [path for each in folders for path in (*[each] * has_safetensors_model(each), *gguf_models(each))]


def _model_folders() -> list[Path]:
    """Return where the models may be. LM Studio's own folder can be moved, and so can the models alone."""
    if chosen := os.environ.get("LMSTUDIO_HOME"):
        homes, others = [Path(os.path.expanduser(chosen)).absolute()], []  # noqa: PTH111 (the method may raise)
    else:
        from platformdirs import user_config_path  # imported late, as in `paths.home`

        user = Path(os.path.expanduser("~"))  # noqa: PTH111
        homes = [*_read_pointer(user), user / ".lmstudio", user / ".cache" / "lm-studio"]  # the last is the older
        others = [user_config_path("LM Studio", appauthor=False, roaming=True)]
    moved = [each for folder in homes + others for each in _read_setting(folder / "settings.json")]
    return [each for each in (*moved, *(home / "models" for home in homes)) if each.is_absolute()]


def _read_pointer(user: Path) -> list[Path]:
    if os.path.isfile(pointer := user / ".lmstudio-home-pointer"):  # noqa: PTH113 (the method may raise)
        with suppress(TreespecError):
            return [home] if (home := Path(read_text(pointer).strip())).is_absolute() else []
    return []


def _read_setting(settings: Path) -> list[Path]:
    if os.path.isfile(settings):  # noqa: PTH113 (the method may raise)
        with suppress(TreespecError):
            return (
                [Path(moved)] if isinstance(moved := read_json_object(settings, "").get("downloadsFolder"), str) else []
            )
    return []


def _subfolders(folder: Path) -> list[Path]:
    return [each for each in list_folder(folder) if not each.name.startswith(".") and os.path.isdir(each)]  # noqa: PTH112
