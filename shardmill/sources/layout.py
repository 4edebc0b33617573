"""The recipe keys that define a sample and the origin of each of its features."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Discriminator, Tag, field_validator, model_validator

from shardmill.core.errors import format_suggestion
from shardmill.core.units import AnyCase, Listed
from shardmill.input_formats.options import TableOptions
from shardmill.sources import patterns

Names = Annotated[tuple[str, ...], Listed]
Sizes = Annotated[tuple[pydantic.PositiveInt, ...], Listed]
Sample = Literal["row", "file", "directory", "group", "dataset", "tile", "window"]
ImageMode = Annotated[Literal["rgb", "rgba", "gray", "index"] | None, AnyCase]
DtypeName = Annotated[
    str, pydantic.Field(pattern=r"^(string|bool|u?int(8|16|32|64)|float(16|32|64))$")
]
_AnyNan = pydantic.BeforeValidator(lambda value: "nan" if str(value).lower() == "nan" else value)


class Origin(BaseModel):
    """Where one feature comes from. A plain string stands for `path`."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    path: str = ""
    """An array, below the sample's group or, after a leading `/`, below the file's root."""
    file: str | None = None
    """The companion file that holds it, written with the parts of `Layout.pattern`."""
    attr: str | None = None
    """An attribute of `path`, in place of its values."""
    part: str | None = None
    """A part of the sample's path: a name in `Layout.pattern`, or a built-in one like `folder`."""
    listed_in: Names = ()
    """Arrays of text. The value is the name of the one that lists `part`, or empty if none does."""
    repeat: bool = False
    """The array has no row or tile axis, and every sample gets all of it."""
    read_as: Annotated[Literal["text", "number", "label"] | None, AnyCase] = None
    """Converts an attribute, a part or the text of a companion. A label is its position in `classes`."""
    classes: Names | None = None
    image_mode: ImageMode = None
    """Decodes a PNG or JPEG file to this mode, in place of `Layout.image_mode`."""
    image_mode_inferred: bool = False
    """Set when `image_mode` is that of the majority: an image that it cannot hold is invalid."""
    image_dtype: Literal["uint8", "uint16"] | None = None
    """The dtype that goes with `image_mode`, by default that of the majority."""
    units: str | None = None
    """Times are converted to this CF unit. Any other unit is taken to be that of every file."""
    calendar: str | None = None
    strict_units: bool = False
    """Set where `units` was read from the files: a unit that does not convert is invalid."""
    widen_times: bool = False
    """Set where times are converted to 64 bits. Otherwise they must fit their own dtype."""
    codes: dict[str, int] | None = None
    """The code of each name of an enum or of CF flags. Other tables are translated to it."""
    fill_value: Annotated[int | Literal["nan"] | None, _AnyNan] = None
    """What a missing integer becomes. With "nan", the feature is read as float64."""
    dtype: DtypeName | None = None
    """For a feature of `Example`s. A numeric dtype for a bytes list decodes little-endian bytes."""
    shape: tuple[pydantic.PositiveInt | None, ...] | None = None
    """For a feature of `Example`s: the shape of one sample. None is an axis that varies."""

    @model_validator(mode="before")
    @classmethod
    def _parse_path(cls, value: Any) -> Any:
        return {"path": str(value)} if isinstance(value, str | int) else value

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if not self.is_array and (self.units or self.fill_value is not None):
            raise ValueError("'units' and 'fill_value' are for arrays")
        if (self.shape or ()).count(None) > 1:
            raise ValueError("'shape' can have only one axis that varies")
        if self.part and (self.path or self.file or self.attr):
            raise ValueError("'part' cannot be combined with 'path', 'file' or 'attr'")
        if self.listed_in and not self.part:
            raise ValueError("'listed_in' needs the 'part' to look up, such as 'part: name'")
        if self.read_as and self.is_array:
            raise ValueError(
                "'read_as' is for an 'attr' or a 'part', or a text 'file'; cast an array with a step"
            )
        if self.classes is not None and self.read_as != "label":
            raise ValueError("'classes' needs 'read_as: label'")
        if self.image_mode and not self.is_array:
            raise ValueError("'image_mode' is for a PNG or JPEG file, not an 'attr' or a 'part'")
        if (self.image_mode_inferred or self.image_dtype) and not self.image_mode:
            raise ValueError("'image_mode_inferred' and 'image_dtype' need 'image_mode'")
        return self

    @property
    def is_array(self) -> bool:
        is_text_file = self.read_as and self.file and not self.path
        return self.attr is None and self.part is None and not is_text_file


class Window(BaseModel):
    """The rows of the feature `source` that one sample holds, relative to its own row."""

    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)

    source: str = pydantic.Field(alias="from")
    offsets: Annotated[tuple[int, ...], pydantic.Field(min_length=1)]

    @field_validator("offsets", mode="before")
    @classmethod
    def _parse_offsets(cls, value: Any) -> Any:
        if isinstance(value, str) and re.fullmatch(r"-?\d+:-?\d+(:[1-9]\d*)?", value):
            return range(*map(int, value.split(":")))
        if isinstance(value, str | int):  # YAML parses an unquoted 1:17 as 77.
            raise ValueError('expected a list such as [-1, 0], or a quoted range such as "0:16"')
        return value


Origins = Mapping[str, Origin]
Features = Annotated[
    Annotated[Names, Tag("list")] | Annotated[dict[str, Origin], Tag("mapping")],
    Discriminator(lambda value: "mapping" if isinstance(value, Mapping) else "list"),
]


class Layout(TableOptions):
    """How files are divided into samples. Unset keys are inferred, unless that is ambiguous."""

    sample: Annotated[Sample | None, AnyCase] = None
    """What one sample is."""
    axis: int = 0
    """The axis that rows lie along. Arrays with one axis always use that one."""
    features: Features | None = None
    """The paths of the arrays to keep, or a mapping from each feature's name to its origin."""
    within: str | None = None
    """A glob for the groups to take samples from, such as `/data/demo_*`."""
    attrs: Names = ()
    """Attributes to keep as features: `name` on the sample itself, or `path@name` below it."""
    tile: Sizes | None = None
    """The size of a tile on the leading axes. Further axes are kept whole."""
    stride: Sizes | None = None
    """The step between tiles, by default their size."""
    edge: Annotated[Literal["drop", "pad", "keep"] | None, AnyCase] = None
    """What becomes of tiles and windows that reach past the end of the array."""
    window: dict[str, Window] = {}
    """For `sample: window`, the features that get a leading axis of row offsets."""
    concat: bool = False
    """The files are one series, so a window may extend into adjacent files."""
    time_coordinate: Origin | None = None
    """The array that `concat` checks for gaps between files."""
    pattern: str | None = None
    """Names the parts at the end of an input's path. Files that do not fit are no inputs."""
    decode: bool | None = None
    """True turns images into pixels. False also leaves netCDF values packed."""
    image_mode: ImageMode = None
    """Decodes images to this mode. By default, decoded images get their feature's commonest."""
    reader: Annotated[Callable[..., Any] | None, pydantic.Field(exclude=True)] = None
    """Maps an input's local path to a dict of arrays. The compiler wraps it as an `InputFormat`."""

    _split_globs: Mapping[str, tuple[str, ...]] = pydantic.PrivateAttr(default={})

    @property
    def split_globs(self) -> Mapping[str, tuple[str, ...]]:
        """The splits that the inputs are already in, with their globs if they have their own."""
        return self._split_globs

    def with_split_globs(self, split_globs: Mapping[str, tuple[str, ...]]) -> Self:
        """A copy with `split_globs`, which is not a recipe key and only affects class inference."""
        copy = self.model_copy()
        copy._split_globs = split_globs
        return copy

    @property
    def origins(self) -> dict[str, Origin]:
        """`features` if it is a mapping, as in a resolved layout, and otherwise empty."""
        return self.features if isinstance(self.features, dict) else {}

    @property
    def window_span(self) -> range:
        """From the lowest offset of `window` to the highest, including 0."""
        offsets = {0}.union(*(window.offsets for window in self.window.values()))
        return range(min(offsets), max(offsets) + 1)

    def list_companion_templates(self) -> list[str]:
        """The patterns of the companions, in the order of `InputFile.companions`."""
        return sorted({origin.file for origin in self.origins.values() if origin.file})

    def list_parts(self) -> list[str]:
        """The parts that identify a sample of a resolved layout."""
        index = [patterns.INDEX] if self.sample in ("row", "tile", "window") else []
        pattern_parts = patterns.parse_parts(self.pattern or "")
        return [*pattern_parts, *patterns.FILE_PARTS, *patterns.get_location_parts(""), *index]

    def is_sample_index(self, origin: Origin) -> bool:
        name = patterns.INDEX
        return origin.part == name and name not in patterns.parse_parts(self.pattern or "")

    def decodes_images(self, origin: Origin) -> bool:
        return bool(self.decode or self.image_mode or origin.image_mode)

    @field_validator("reader", mode="before")
    @classmethod
    def _validate_reader(cls, reader: Any) -> Any:
        if reader is not None and not callable(reader):
            raise ValueError("expected a function, in a recipe that is written in Python")
        return reader

    @field_validator("window", mode="before")
    @classmethod
    def _parse_windows(cls, windows: Any) -> Any:
        def parse_window(name: str, value: Any) -> Any:
            if isinstance(value, Window):
                return value
            return {"from": name, **(value if isinstance(value, Mapping) else {"offsets": value})}

        if not isinstance(windows, Mapping):
            return windows
        return {name: parse_window(name, value) for name, value in windows.items()}

    @model_validator(mode="after")
    def _validate_window_keys(self) -> Self:
        if bool(self.window) != (self.sample == "window") or (self.concat and not self.window):
            raise ValueError(
                "windows need both 'sample: window' and offsets, such as 'window: {x: [-1, 0]}'"
            )
        if self.window and self.edge == "keep":
            raise ValueError("the edge of windows is drop or pad")
        if self.concat and (self.within or self.list_companion_templates()):
            raise ValueError("'concat' joins whole files, so it takes no 'within' or companions")
        if self.time_coordinate and not self.concat:
            raise ValueError("'time_coordinate' is only for 'concat: true'")
        return self

    @field_validator("features")
    @classmethod
    def _validate_feature_names(cls, features: Any) -> Any:
        if features is not None and (not features or "" in features):
            raise ValueError("name at least one feature, and give each a name")
        return features

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if self.image_mode and self.decode is False:
            remedy = "Remove one of them, or set 'image_mode' on a feature"
            raise ValueError(f"'image_mode' decodes all images, but 'decode' is false. {remedy}")
        if self.tile and self.sample not in (None, "tile"):
            raise ValueError(f"'tile' needs 'sample: tile', but sample is '{self.sample}'")
        if not self.tile and (
            self.sample == "tile" or self.stride or (self.edge and not self.window)
        ):
            raise ValueError("tiles need a size, such as --tile 64,64")
        if self.tile and self.stride and len(self.stride) not in (1, len(self.tile)):
            raise ValueError(f"'stride' needs 1 or {len(self.tile)} numbers, to go with 'tile'")
        if self.axis and (self.tile or self.sample not in (None, "row", "window")):
            raise ValueError("'axis' is only for 'sample: row' and 'sample: window'")
        return self

    @model_validator(mode="after")
    def _validate_parts(self) -> Self:
        pattern_parts = patterns.parse_parts(self.pattern or "")
        file_parts = [*pattern_parts, *patterns.FILE_PARTS]
        for name, origin in self.origins.items():
            used = {origin.part: False} if origin.part else patterns.parse_parts(origin.file or "")
            known = [*file_parts, *patterns.LOCATION_PARTS] if origin.part else file_parts
            for part, is_number in used.items():
                if part not in known:
                    problem = f"uses the part '{part}', but the parts are {', '.join(known)}."
                    raise ValueError(f"feature '{name}' {problem}{format_suggestion(part, known)}")
                if is_number and not pattern_parts.get(part):
                    raise ValueError(f"feature '{name}' needs {{{part}:d}} in 'pattern'")
            if origin.read_as and self.is_sample_index(origin):
                raise ValueError(f"feature '{name}': the part 'index' takes no 'read_as'")
            if origin.read_as == "label" and not origin.classes and origin.part not in file_parts:
                raise ValueError(f"feature '{name}' needs 'classes', the list of its values")
        return self
