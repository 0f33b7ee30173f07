"""What reading a file found, apart from its records."""

from dataclasses import dataclass, field


@dataclass
class ReadReport:
    warnings: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    """The column or key of the first row that was read as `input`, and as `output`."""
    skipped_counts: dict[str, int] = field(default_factory=dict)
    """The number of rows that the file marks as bad, by the name of the mark."""

    def add_warning(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
