"""The response models of erasure."""

from pydantic import Field

from optimizer.services.schemas.base import ResponseModel


class DeletionResponse(ResponseModel):
    """The confirmation of a deletion."""

    id: str | int
    """This identifies what was deleted."""
    is_deleted: bool = Field(serialization_alias="deleted")
    """This is always true."""


class ErasureCountsResponse(ResponseModel):
    """The number of rows that contained the erased text."""

    completion_count: int = Field(serialization_alias="completions")
    """This many completions were deleted."""
    example_count: int = Field(serialization_alias="examples")
    """This many examples were deleted."""
    version_count: int = Field(serialization_alias="versions")
    """This many versions were redacted and revoked."""


class ErasureResponse(DeletionResponse):
    """The confirmation of an erasure."""

    counts: ErasureCountsResponse = Field(serialization_alias="erased")
    """This counts the affected rows."""
