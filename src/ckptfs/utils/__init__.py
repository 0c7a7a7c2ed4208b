"""The helpers of `orbax.checkpoint.utils`, on every backend.

Paths are whatever `where` takes. Results are `Location`s, which on local storage are `os.PathLike`.
"""

from ckptfs._commit.steps import NameFormat, StandardNameFormat
from ckptfs.utils._directories import (
    async_exists,
    async_makedirs,
    async_write_bytes,
    cleanup_tmp_directories,
    create_tmp_directory,
    get_tmp_directory,
    is_checkpoint_finalized,
    is_gcs_path,
    is_tmp_checkpoint,
    tmp_checkpoints,
)
from ckptfs.utils._steps import (
    any_checkpoint_step,
    are_locked,
    checkpoint_steps,
    checkpoint_steps_paths,
    get_save_directory,
    is_locked,
    lock,
    lockdir,
    step_from_checkpoint_name,
    unlock,
)
from ckptfs.utils._trees import (
    deserialize_tree,
    from_flat_dict,
    get_key_name,
    is_empty_or_leaf,
    pytree_structure,
    serialize_tree,
    to_flat_dict,
)
from ckptfs.utils._values import (
    fully_replicated_host_local_array_to_global_array,
    is_scalar,
    is_supported_aggregation_type,
    is_supported_empty_aggregation_type,
    leaf_is_placeholder,
    leaf_placeholder,
    name_from_leaf_placeholder,
    record_saved_duration,
)

__all__ = [
    "NameFormat", "StandardNameFormat", "any_checkpoint_step", "are_locked", "async_exists",
    "async_makedirs", "async_write_bytes", "checkpoint_steps", "checkpoint_steps_paths",
    "cleanup_tmp_directories", "create_tmp_directory", "deserialize_tree", "from_flat_dict",
    "fully_replicated_host_local_array_to_global_array", "get_key_name", "get_save_directory",
    "get_tmp_directory", "is_checkpoint_finalized", "is_empty_or_leaf", "is_gcs_path", "is_locked",
    "is_scalar", "is_supported_aggregation_type", "is_supported_empty_aggregation_type",
    "is_tmp_checkpoint", "leaf_is_placeholder", "leaf_placeholder", "lock", "lockdir",
    "name_from_leaf_placeholder", "pytree_structure", "record_saved_duration", "serialize_tree",
    "step_from_checkpoint_name", "tmp_checkpoints", "to_flat_dict", "unlock",
]  # fmt: skip
