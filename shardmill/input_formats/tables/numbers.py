"""Decides which columns of a delimited text file hold numbers, and converts them."""

from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.input_formats.tables import leaves
from shardmill.input_formats.tables.base import Profile
from shardmill.input_formats.tables.text import has_inexact_integer

NULL_TEXTS = frozenset(
    ["", "-", "--", "?", "#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "<NA>", "\\N"]
    + [
        case(t)
        for t in ("NA", "N/A", "NaN", "-NaN", "Null", "None")
        for case in (str, str.lower, str.upper)
    ]
)
"""In a column of numbers or booleans. A column of text keeps them."""

_SEPARATORS = "'\u00a0\u202f"
"""Of thousands. A plain space more often separates the items of a list."""
_MARK_NOTES = {
    ",": "read numbers with a decimal comma, or with points between thousands",
    ".": "read numbers with commas between thousands",
}
_MINUS = "\u2212"
_INTEGER = r"(0|[1-9]\d*)"
"""A leading zero makes an identifier."""


def _build_number_pattern(mark: str, separator: str) -> str:
    whole = rf"({_INTEGER}|[1-9]\d{{0,2}}([{separator}{_SEPARATORS}]\d{{3}})+)"
    return rf"[-+{_MINUS}]?(({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?|(?i:inf(inity)?))"


_PATTERNS = {
    "bool": "(?i:true|false)",
    "int64": f"[-+{_MINUS}]?{_INTEGER}",
    ".": _build_number_pattern(".", ","),
    ",": _build_number_pattern(",", "."),
}
"""A kind of column is a key, "string" or "null". The last two keys are floats, by decimal mark."""
_NULL_ARRAY = pa.array(sorted(NULL_TEXTS))
_NULL = pa.scalar(None, pa.string())


def _match_values(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, f"^({pattern})$")


def _trim_values(texts: pa.Array) -> pa.Array:
    texts = pc.utf8_trim_whitespace(texts)
    is_null = pc.is_in(texts, _NULL_ARRAY)
    return pc.if_else(is_null, _NULL, texts) if is_null.true_count else texts


def convert_texts(texts: pa.Array, kind: str) -> pa.Array:
    if kind in ("string", "null"):
        return texts if kind == "string" else pa.nulls(len(texts))
    values, data_type = _trim_values(texts), get_arrow_type(kind)
    if kind != ",":
        try:
            return values.cast(data_type)
        except pa.ArrowInvalid:
            pass
    separators = f"[{'.' if kind == ',' else ','}{_SEPARATORS}]|^[+]"
    values = pc.replace_substring_regex(values, separators, "")
    return pc.replace_substring(pc.replace_substring(values, ",", "."), _MINUS, "-").cast(data_type)


def get_arrow_type(kind: str) -> pa.DataType:
    return pa.type_for_alias("float64" if kind in ".," else kind)


@dataclass
class ColumnClassifier:
    """Collects what all the values of one column allow."""

    name: str
    kinds: list[str] = field(default_factory=lambda: list(_PATTERNS))
    profile: Profile = field(default_factory=Profile)
    value_count: int = 0
    number_count: int = 0
    starts_with_digits: bool | None = None
    """Whether the first row has any."""
    exceeds_int64: bool = False
    has_inexact_integers: bool = False
    marked_number: str | None = None
    """An example of a number with a point or a comma."""
    word: str | None = None
    """An example of a value that is neither a number nor digits."""

    def add_texts(self, texts: pa.Array) -> None:
        if self.starts_with_digits is None and len(texts):
            self.starts_with_digits = any(map(str.isdigit, texts[0].as_py()))
        values = _trim_values(texts)
        self.profile = leaves.update_profile(self.profile, values)
        if not len(values := values.drop_null()):
            return
        self.value_count += len(values)
        is_integer = _match_values(values, _PATTERNS["int64"])
        integers, others = values.filter(is_integer), values.filter(pc.invert(is_integer))
        self.number_count += len(integers)
        if len(integers) and pc.max(pc.binary_length(integers)).as_py() > 15:
            literals = (text.replace(_MINUS, "-") for text in integers.to_pylist())
            self.has_inexact_integers = self.has_inexact_integers or has_inexact_integer(literals)
            try:
                self.profile = leaves.update_profile(self.profile, convert_texts(integers, "int64"))
            except pa.ArrowInvalid:
                self.exceeds_int64 = True
        self.kinds = [
            kind
            for kind in self.kinds
            if not (kind == "bool" and len(integers))
            and not _match_values(others[:1], _PATTERNS[kind]).false_count
            and not _match_values(others, _PATTERNS[kind]).false_count
        ]
        fractions = others if {".", ","} & {*self.kinds} else others[:0]
        if not self.kinds:
            is_number = _match_values(others, f"{_PATTERNS['.']}|{_PATTERNS[',']}")
            fractions, words = others.filter(is_number), others.filter(pc.invert(is_number))
            words = words.filter(pc.invert(_match_values(words, r"0[\d.]+")))
            self.word = self.word or next(iter(words[:1].to_pylist()), None)
        self.number_count += len(fractions)
        if not self.marked_number:
            marked = fractions.filter(pc.match_substring_regex(fractions, "[.,]"))
            self.marked_number = next(iter(marked[:1].to_pylist()), None)

    def select_kind(self, marks: str, likely_mark: str | None) -> tuple[str, Profile]:
        """Chooses among the decimal `marks`. If both fit, as for 1,234, `likely_mark` decides."""
        name, kinds, profile = self.name, self.kinds, self.profile
        remedy = f"set `column_types: {{{name}: string}}` to keep its text."
        if not self.value_count:
            return "null", profile
        if {"bool", "int64"} & {*kinds} and not self.exceeds_int64:
            return kinds[0], profile
        if kinds and ("int64" in kinds or self.has_inexact_integers):
            note = f"read the column '{name}' as text, since numbers would lose digits"
            return "string", profile._replace(notes=(note,), has_large_integers=True)
        if kinds := [kind for kind in kinds if kind in marks]:
            profile = profile._replace(has_large_integers=False)
            if len(kinds) > 1 and self.marked_number and not likely_mark:
                problem = f"'{name}' holds {self.marked_number}, which may have a decimal mark or "
                problem += f"a thousands separator. Set `decimal_mark`, or {remedy}"
                return "string", profile._replace(problem=problem)
            kind = likely_mark if likely_mark in kinds else kinds[0]
            is_noted = len(marks) > 1 and "," in kind + (self.marked_number or "")
            return kind, profile._replace(notes=(_MARK_NOTES[kind],) if is_noted else ())
        is_numeric = self.number_count == self.value_count
        if 2 * self.number_count <= self.value_count or not (self.word or is_numeric):
            return "string", profile
        if not self.marked_number:
            note = f"read the column '{name}' as text, since it holds {self.word!r} among numbers"
            return "string", profile._replace(notes=(note,))
        content = f"{self.word!r} among numbers" if self.word else "conflicting decimal marks"
        problem = f"'{name}' holds {content}. Correct the file, or {remedy}"
        return "string", profile._replace(problem=problem)
