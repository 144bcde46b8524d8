"""Loading the compiled n-gram drafter. auto.cpp documents its functions."""

import ctypes
from ctypes import c_char_p, c_int, c_void_p
from functools import cache
from pathlib import Path

from treespec_cpu.library import library_path

SOURCE = Path(__file__).with_name("auto.cpp")

_LOGITS = [c_char_p, c_char_p, c_int, c_int]  # ids, values, rows and width
# Each function's result and parameters.
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "treespec_feature_count": (c_int, []),
    "treespec_draft_size": (c_int, []),
    "treespec_create_tables": (c_void_p, [c_int, c_char_p, c_int, *[c_char_p] * 4]),
    "treespec_read_calibration": (None, [c_void_p, c_void_p]),
    "treespec_destroy_tables": (None, [c_void_p]),
    "treespec_create_text": (c_void_p, [c_char_p, c_int]),
    "treespec_extend_text": (None, [c_void_p, c_char_p, c_int]),
    "treespec_destroy_text": (None, [c_void_p]),
    "treespec_observe_prompt": (None, [c_void_p, c_void_p, c_int, *_LOGITS]),
    "treespec_propose": (c_int, [c_void_p, c_void_p, c_char_p, c_void_p, c_int, c_void_p]),
    "treespec_observe": (None, [c_void_p, c_void_p, c_void_p, c_int, c_char_p, c_char_p, c_int, *_LOGITS]),
}


@cache
def load_library() -> ctypes.CDLL | None:
    """Load the library, or return None if the install could not build it."""
    try:
        library = ctypes.CDLL(str(library_path(SOURCE)))
    except OSError:
        return None
    for name, (result, parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library
