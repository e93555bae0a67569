"""Every setting that says how logs are read and split."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from pair_agent.config import Config

SKIPPED_FILE = Path("pair-skipped.jsonl")


class LogOptions(Config):
    model_config = ConfigDict(title="Reading logs")

    messages_field: str | None = None
    """The field that holds a dialogue's messages or transcript. Name a nested field with dots: chat.history."""
    response_field: str | None = None
    """The field that holds the model's reply, where each record is one call; or `none`."""
    id_field: str | None = None
    """The field that identifies a dialogue."""
    group_field: str | None = None
    """Dialogues that share this field's value stay in one split."""
    model_field: str | None = None
    """The field that names the agent's model or version; or `none`."""
    role_field: str | None = None
    """The field that says who wrote a message."""
    text_field: str | None = None
    """The field that holds a message's text."""
    turn_field: str | None = None
    """The column whose numbers order the rows of a dialogue."""
    time_field: str | None = None
    """The column whose times order the rows of a dialogue."""
    keep_row_order: bool = False
    """Take rows in the order of the file, whatever their turn and time."""
    date_order: Literal["day-first", "month-first"] | None = None
    """How to read 01/02/2024, where the file does not settle it."""
    file_is_dialogue: bool = False
    """Each file of message rows, or text file, is one dialogue."""
    where: list[str] = Field(default_factory=list)
    """Read only the records for which this holds: env=prod, score>=4, channel!=email|sms. Repeat it for several."""

    user_role: list[str] = Field(default_factory=list)
    """A further name for the user. Repeat the flag, or separate names with commas."""
    agent_role: list[str] = Field(default_factory=list)
    """A further name for the agent, whose turns are the actions."""
    staff_role: list[str] = Field(default_factory=list)
    """The role of a person who takes over from the agent. Their turns are context, not actions."""
    system_role: list[str] = Field(default_factory=list)
    """A further name for system messages."""
    tool_role: list[str] = Field(default_factory=list)
    """A further name for tool results."""
    ignore_role: list[str] = Field(default_factory=list)
    """A role whose messages are dropped, such as internal notes."""
    ignore_part: list[str] = Field(default_factory=list)
    """A type of content part that is dropped instead of refused."""
    keep_private: bool = False
    """Read messages that are marked private or internal as if the user had seen them."""

    outcome_field: str | None = None
    """The field that holds a dialogue's outcome."""
    outcome_map: list[str] = Field(default_factory=list)
    """What outcome labels are worth: solved=1,escalated=0,open=unknown. Thresholds work too: '>=4=1,<4=0'."""
    outcome_file: Path | None = None
    """A second file with the outcomes, joined by dialogue id."""
    outcome_id_field: str | None = None
    """The id column of the outcome file."""
    outcome_sheet: str | None = None
    """The sheet of the outcome file, which may be the logs' own workbook."""
    outcome_where: list[str] = Field(default_factory=list)
    """As --where, but for the outcome file alone."""
    turn_reward_field: str | None = None
    """The field or column that holds a reward for each agent turn."""
    label_field: list[str] = Field(default_factory=list)
    """A field or column that puts agent turns in classes, such as `safe` or `skill`. The model learns to predict it."""
    tool_error_pattern: str | None = None
    """A regular expression that finds errors in tool results, in place of the usual texts; or `none`."""

    file_encoding: str | None = None
    """The encoding of text files, such as cp1252, if it is not UTF-8 and has no byte-order mark."""
    delimiter: str | None = None
    """The character between a table's cells, or `tab`. Detected if not given."""
    literal_quotes: bool = False
    """Quotation marks in a table are ordinary text, as in raw TSV dumps."""
    decimal_mark: Literal["point", "comma"] | None = None
    """How to read 1,234, where the file does not settle it."""
    sheet: str | None = None
    """The sheet of a workbook to read."""
    hub_config: str | None = None
    """The configuration of a Hub dataset."""
    hub_split: str | None = None
    """Read only this split of a Hub dataset."""

    skip_bad: bool = False
    """Leave bad records out and list them in a file, instead of stopping."""
    skipped_file: Path = SKIPPED_FILE
    """Where --skip-bad lists what it left out."""
    validation_share: float = Field(default=0.1, ge=0, lt=1)
    """The share of dialogues held out for early stopping."""
    test_share: float = Field(default=0.1, ge=0, lt=1)
    """The share of dialogues held out for evaluation."""

    @property
    def named_fields(self) -> list[str]:
        """Return the names that the --...-field flags give."""
        return [value for name, value in self if name.endswith("_field") and isinstance(value, str) and value]

    @field_validator(
        *(f"{role}_role" for role in ("user", "agent", "staff", "system", "tool", "ignore")),
        "outcome_map",
        "label_field",
        "ignore_part",
        mode="before",
    )
    @classmethod
    def _split_lists(cls, value: Any) -> list[str]:
        if isinstance(value, dict):
            return [f"{label}={worth}" for label, worth in value.items()]
        items = value if isinstance(value, list | tuple) else [value]
        return [part.strip() for item in items if item is not None for part in str(item).split(",") if part.strip()]

    @field_validator("where", "outcome_where", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return [f"{field}={wanted}" for field, wanted in value.items()]
        return [value] if isinstance(value, str) else value or []

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        value = "\t" if value in ("tab", r"\t") else value
        if value is not None and (len(value) != 1 or value in '"\r\n'):
            raise ValueError("must be one character, or `tab`")
        return value

    @field_validator("tool_error_pattern")
    @classmethod
    def _valid_pattern(cls, value: str | None) -> str | None:
        try:
            re.compile(value or "")
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        return value

    @field_validator("file_encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except LookupError:
            raise ValueError("is not a text encoding; try utf-8, cp1252 or utf-16") from None
        return value

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.validation_share + self.test_share >= 1:
            raise ValueError("--validation-share and --test-share together must be below 1")
        if self.outcome_file and self.outcome_file.resolve() == self.skipped_file.resolve():
            raise ValueError("--skipped-file would replace the --outcome-file")
        return self


DEFAULTS = LogOptions()
