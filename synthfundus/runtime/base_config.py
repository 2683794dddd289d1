"""The base class of every recipe section."""

from pydantic import BaseModel, ConfigDict


class BaseConfig(BaseModel):
    """An immutable, validated config that rejects unknown keys.

    The docstring below each field becomes its description in the generated reference.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )
