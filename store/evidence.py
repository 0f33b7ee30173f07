"""What a test measured. The aliases are the stored JSON keys and the API's field names."""

from pydantic import BaseModel, ConfigDict, Field


class _Record(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )


class AddedTokens(_Record):
    """The mean number of tokens that a block adds to a request."""

    cached: int
    """Tokens that the backend's prefix cache holds."""
    uncached: int
    """Tokens that the backend computes for each request."""


class ReplayCounts(_Record):
    """The result of replaying unlabelled requests."""

    replayed: int
    """Unlabelled requests that were replayed with both blocks."""
    changed: int
    """Those whose output the candidate changed."""


class PendingEstimate(_Record):
    """The inputs of the estimate of the gain on all traffic, apart from any requested labels."""

    labelled_fraction: float = Field(alias="labelled_share")
    """The fraction of traffic that has labels."""
    labelled_gain: float = Field(alias="lead")
    """The mean gain on the labels."""
    standard_error: float = Field(alias="error")
    """The standard error of that gain."""
    unlabelled: ReplayCounts
    """The replays of unlabelled requests."""


class _Evidence(_Record):
    alpha: float = Field(alias="level")
    """The significance level of the test."""
    run_id: str | None = Field(default=None, alias="run")
    """On a version: the run that validated it."""
    baseline_version: int | None = Field(default=None, alias="against")
    """On a version: the version that it was tested against."""


class GateEvidence(_Evidence):
    """The result of the paired test on held-out labels."""

    held_out_count: int = Field(alias="held_out")
    """The number of conversations that both blocks were scored on."""
    baseline_score: float
    """The baseline's mean score."""
    score: float
    """The candidate's mean score."""
    gain: float
    """The mean gain. If the labels are biased, it is the estimate on all traffic."""
    gain_interval: tuple[float, float]
    """The 95% confidence interval of the gain."""
    p_value: float
    """The p-value of the one-sided sign-flip test."""
    scorer: str
    """The name of the scorer."""
    tokens_added: AddedTokens
    """The tokens that the block adds to a request."""
    contributions: list[float | None] = Field(alias="worth")
    """The estimated gain from each fixed demonstration, or null if it was never varied."""
    improved_example_ids: list[int] = Field(alias="fixed")
    """The examples that scored higher with the candidate."""
    regressed_example_ids: list[int] = Field(alias="broken")
    """The examples that scored lower with the candidate."""
    predictor_score: float | None = None
    """The mean score of the block's predictor without the model, if it has one."""
    fully_correct: float | None = None
    """The fraction of the candidate's outputs that have the full score."""
    baseline_fully_correct: float | None = None
    """The fraction of the baseline's outputs that have the full score."""
    macro_f1: float | None = None
    """The candidate's macro F1, with the scorer `exact`."""
    baseline_macro_f1: float | None = None
    """The baseline's macro F1, with the scorer `exact`."""
    pending_estimate: PendingEstimate | None = Field(default=None, alias="doubt")
    """Present if the labels are biased."""
    requested_label_count: int = Field(default=0, alias="requested")
    """The number of labels that the run requested."""


class ABTestEvidence(_Evidence):
    """The result of an A/B test. It has scores only if both arms had enough users."""

    unit_count: int = Field(alias="rated")
    """The number of users who scored the candidate."""
    baseline_unit_count: int = Field(alias="baseline_rated")
    """The number of users who scored the baseline."""
    baseline_score: float | None = None
    """The baseline's mean score."""
    score: float | None = None
    """The candidate's mean score."""
    gain: float | None = None
    """The difference of the mean scores."""
    gain_interval: tuple[float, float] | None = None
    """The 95% confidence interval of the gain."""


class VersionOrigin(_Record):
    """Where an imported version, and so its evidence, came from."""

    task: str
    """The task on the server that exported it."""
    version: int
    """Its number there."""
    checksum: str
    """The bundle's checksum."""
    contains_shared_text: bool
    """Whether it quotes that server's shareable examples."""


Evidence = GateEvidence | ABTestEvidence
