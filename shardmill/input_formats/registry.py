"""The registered input formats, and the detection of an input's format."""

import functools

from shardmill import storage
from shardmill.core.crash_log import record_input_path
from shardmill.core.errors import ShardmillError, create_missing_extra_error
from shardmill.core.file_info import FileInfo
from shardmill.core.registry import Registry
from shardmill.input_formats.base import ArrayTree, create_unreadable_error
from shardmill.input_formats.built_in import BUILT_IN_FORMATS, UNMARKED_DIRECTORY_FORMAT
from shardmill.input_formats.options import DEFAULT_OPTIONS, TableOptions
from shardmill.input_formats.spec import FormatSpec as FormatSpec
from shardmill.input_formats.trees import InputHandle, has_documentation_name, open_bytes
from shardmill.input_formats.unsupported import describe_unknown_format

_BYTES_FORMAT = FormatSpec("bytes", open_bytes)

INPUT_FORMATS: Registry[FormatSpec] = Registry("shardmill.input_formats")
for _name, _spec in BUILT_IN_FORMATS.items():
    INPUT_FORMATS.register(_name)(_spec)


@functools.cache
def load_formats() -> dict[str, FormatSpec]:
    """All formats by name, the built-in ones first. Each process reads the entry points once."""
    formats = {}
    for name in INPUT_FORMATS:
        try:
            formats[name] = INPUT_FORMATS[name]
            if not isinstance(formats[name], FormatSpec):
                raise TypeError(f"expected a FormatSpec, got {formats[name]!r}")
        except Exception as error:
            raise ShardmillError(
                f"Cannot load the entry point '{name}' of shardmill.input_formats: {error}"
            ) from error
    return formats


@functools.cache
def get_directory_markers() -> dict[str, str]:
    """The name of the format that each marker file identifies."""
    return {m: name for name, spec in load_formats().items() for m in spec.directory_markers}


def is_documentation_file(path: str) -> bool:
    """Whether `path` names a file that commonly accompanies data: a table, or unclaimed text."""
    return is_table_path(path) or (has_documentation_name(path) and not has_known_suffix(path))


def has_known_suffix(path: str) -> bool:
    return any(spec.has_suffix(path) for spec in load_formats().values())


def is_table_path(path: str) -> bool:
    return path.lower().endswith(_get_table_suffixes())


@functools.cache
def _get_table_suffixes() -> tuple[str, ...]:
    return tuple(s for spec in load_formats().values() if spec.is_table for s in spec.suffixes)


def is_media_path(path: str) -> bool:
    return any(spec.is_media and spec.has_suffix(path) for spec in load_formats().values())


def identify_directory(path: str) -> str | None:
    """The format name of a directory input, or None if `path` holds no marker file."""
    for marker, name in get_directory_markers().items():
        if storage.file_exists(storage.join_path(path, marker)):
            return name
    return None


def identify_format(handle: InputHandle) -> str | None:
    """The format name, by marker file, else signature, else suffix, else `find_signature`."""
    path, formats, header = handle.info.path, load_formats(), handle.header
    if header is None:
        return identify_directory(path) or UNMARKED_DIRECTORY_FORMAT
    names = [name for name, spec in formats.items() if spec.match_header(header)]
    if len(names) == 1:
        return names[0]
    candidates = {name: formats[name] for name in names} or formats
    for name, spec in candidates.items():
        if (names or not spec.signatures) and spec.has_suffix(path):
            return name
    for name, spec in candidates.items():
        if spec.find_signature and spec.find_signature(handle.content):
            return name
    return names[0] if names else None


def open_format(spec: FormatSpec, handle: InputHandle) -> ArrayTree:
    try:
        return spec.opener(handle)
    except ModuleNotFoundError:
        if not spec.extra:
            raise
        error = create_missing_extra_error(f"it is in the {spec.title} format, which", spec.extra)
        raise create_unreadable_error(str(error)) from None


def open_input(
    info: FileInfo,
    decode: bool | None = None,
    options: TableOptions = DEFAULT_OPTIONS,
    *,
    spec: FormatSpec | None = None,
    is_companion: bool = False,
) -> tuple[FormatSpec, ArrayTree]:
    """Opens an input as `spec`, by default in its own format. `decode` is `Layout.decode`."""
    if not info.exists:
        raise create_unreadable_error("it does not exist, or is a link to nothing.")
    record_input_path(info.path)
    # Listing a damaged archive raises `Invalid` with the cause.
    if storage.is_archive_path(info.path) and not (is_companion or identify_directory(info.path)):
        if storage.find_archive(info.path):
            raise create_unreadable_error("it is an archive in an archive. Unpack the outer one.")
        raise create_unreadable_error("it is an archive beside other inputs. Give it its own glob.")
    handle = InputHandle(info, decode, options)
    try:
        spec = spec or _select_format(handle, is_companion)
        return spec, open_format(spec, handle)
    except BaseException:
        handle.cleanup.close()
        raise


def _select_format(handle: InputHandle, is_companion: bool) -> FormatSpec:
    if name := identify_format(handle):
        return load_formats()[name]
    if not has_known_suffix(handle.info.path):  # Otherwise the file is damaged.
        if is_companion:
            return _BYTES_FORMAT
        if handle.options.delimiter:
            return load_formats()["csv"]
    raise create_unreadable_error(describe_unknown_format(handle.header or b""))


def open_array_tree(info: FileInfo, decode: bool | None = None) -> ArrayTree:
    return open_input(info, decode)[1]
