"""The parameters of GEPA."""

from pydantic import Field

from optimizer.methods.base import MethodParams


class GepaParams(MethodParams):
    iterations: int = Field(16, ge=1, le=1000)
    """The maximum number of revisions that the writer is asked for."""
    minibatch: int = Field(3, ge=1, le=16)
    """The number of shareable examples of an iteration. The writer reads those that fail."""
    validation: int = Field(48, ge=1, le=200)
    """The maximum number of other training examples on which an accepted revision is scored."""
