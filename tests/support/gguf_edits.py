"""The GGUF files of the test data, and altered copies of them, written by the `gguf` package."""

from pathlib import Path

import gguf

GGUF = Path(__file__).parents[1] / "data" / "gguf"


def edited_gguf(name, path, values=(), edit_tensors=None, **writer_settings):
    """Copy tests/data/gguf/NAME.gguf to `path`, with other metadata `values`, of which None removes a key.

    `edit_tensors` may change a dict from each tensor's name to its data and type, as `gguf.GGUFReader` gives them.
    """
    reader, values = gguf.GGUFReader(GGUF / f"{name}.gguf"), dict(values)
    writer = gguf.GGUFWriter(path, "", **writer_settings)
    writer.kv_data[0].clear()
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in values:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.data_alignment = values.get("general.alignment") or writer.data_alignment
    tensors = {tensor.name: (tensor.data.copy(), tensor.tensor_type) for tensor in reader.tensors}
    if edit_tensors:
        edit_tensors(tensors)
    for tensor, (data, kind) in tensors.items():
        writer.add_tensor(tensor, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
