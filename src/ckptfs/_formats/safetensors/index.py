"""The index of a sharded model, which names the file of each tensor."""

import json
from collections.abc import Mapping

from ckptfs._formats.safetensors.header import Tensor, without_repeats
from ckptfs._model.documents import expect, parsing
from ckptfs._model.limits import MAX_HEADER_BYTES
from ckptfs._storage.folder import Folder
from ckptfs._storage.keys import is_key


def read_index(folder: Folder, name: str) -> tuple[dict[str, str], bytes]:
    """Returns each tensor's file, none of which is outside the folder, and the index's bytes."""
    with parsing(folder / name):
        if folder.size(name) > MAX_HEADER_BYTES:
            raise ValueError(f"it has over {MAX_HEADER_BYTES:,} bytes")
        stored = folder.read(name)
        fields = expect(json.loads(stored, object_pairs_hook=without_repeats), dict)
        listed = expect(fields["weight_map"], dict).items()
        files = {tensor: expect(file, str).removeprefix("./") for tensor, file in listed}
        for file in files.values():
            if not is_key(file):
                raise ValueError(f"it names {file[:100]!r}, which is outside its folder")
        if not files:
            raise ValueError("it lists no tensor")
        return files, stored


def encode_index(files: Mapping[Tensor, str]) -> bytes:
    fields = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in files)},
        "weight_map": {tensor.name: file for tensor, file in files.items()},
    }
    return json.dumps(fields, indent=2).encode() + b"\n"
