"""Teaches zarr-python bfloat16 and the other element types of `ml_dtypes`."""

import importlib
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import ml_dtypes
import numpy as np
import zarr.errors
from zarr.core.dtype.common import HasEndianness, HasItemSize
from zarr.dtype import ZDType, data_type_registry

from ckptfs._model import dtypes
from ckptfs._model.dtypes import DType

# Later releases of zarr moved this error, and warn at its old place.
_NotThisType = (
    getattr(zarr.errors, "DataTypeValidationError", None)
    or importlib.import_module("zarr.dtype").DataTypeValidationError
)


@dataclass(frozen=True, kw_only=True)
class _Extended(ZDType[Any, Any], HasItemSize):
    native: ClassVar[DType]

    @property
    def item_size(self) -> int:
        return self.native.itemsize

    @classmethod
    def from_native_dtype(cls, dtype: DType) -> Self:
        if dtype != cls.native:
            raise _NotThisType(f"{dtype} is not {cls.native}")
        return cls()

    def to_native_dtype(self) -> DType:
        is_big = isinstance(self, HasEndianness) and self.endianness == "big"
        return self.native.newbyteorder(">") if is_big else self.native

    @classmethod
    def _from_json_v2(cls, data: Any) -> Self:
        return cls._from_json_v3(data["name"])

    @classmethod
    def _from_json_v3(cls, data: Any) -> Self:
        if data != cls.native.name:
            raise _NotThisType(f"{data!r} is not {cls.native}")
        return cls()

    def to_json(self, zarr_format: Any) -> Any:
        name = self.native.name
        return name if zarr_format == 3 else {"name": name, "object_codec_id": None}

    def _check_scalar(self, data: object) -> bool:
        return isinstance(data, int | float | np.generic)

    def cast_scalar(self, data: object) -> Any:
        return np.array(data).astype(self.native)[()]

    def default_scalar(self) -> Any:
        return np.zeros((), self.native)[()]

    def from_json_scalar(self, data: Any, *, zarr_format: Any) -> Any:
        if isinstance(data, str) and data.startswith("0x"):
            return np.array(int(data, 16), f"u{self.item_size}").view(self.native)[()]
        return self.cast_scalar(float(data))

    def to_json_scalar(self, data: object, *, zarr_format: Any) -> Any:
        value = self.cast_scalar(data)
        if dtypes.is_integer(self.native):
            return int(value)
        spellings = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
        return spellings.get(repr(float(value)), float(value))


def register_extended_dtypes() -> None:
    """Leaves alone any name that zarr or another library has registered."""
    for name, kind in vars(ml_dtypes).items():
        is_scalar = isinstance(kind, type) and issubclass(kind, np.generic)
        native = dtypes.storable(np.dtype(kind)) if is_scalar else None
        if native is not None and name not in data_type_registry.contents:
            bases = (_Extended, HasEndianness) if native.itemsize > 1 else (_Extended,)
            fields = {"native": native, "dtype_cls": type(native), "_zarr_v3_name": name}
            cls: Any = dataclass(frozen=True, kw_only=True)(type(name, bases, fields))
            cls.__module__ = __name__
            globals()[name] = cls  # Where pickle looks for it.
            data_type_registry.register(name, cls)
