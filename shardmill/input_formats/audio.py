"""WAV and FLAC, decoded by libsndfile."""

import numpy as np
import soundfile

from shardmill.core.batch import Note, NoteKind
from shardmill.core.features import Array
from shardmill.input_formats.base import (
    LazyArray,
    Region,
    create_corruption_error,
    create_truncation_error,
)
from shardmill.input_formats.contiguous import ByteSource
from shardmill.input_formats.libraries import open_library_stream
from shardmill.input_formats.trees import InputHandle, MappingTree

_SUBJECT = "the audio file"
_DECODED_DTYPES = {
    "PCM_24": "int32",
    "PCM_32": "int32",
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "MPEG_LAYER_III": "float32",
}
"""All other subtypes, such as mu-law and ADPCM, decode to int16."""
_BYTE_DTYPES = {"PCM_U8": np.dtype(np.uint8), "PCM_S8": np.dtype(np.int8)}
_PLACEHOLDER_SIZES = (range(0x7FFF0000, 0x80010000), range(0xFFFF0000, 1 << 32))
"""Programs that write a WAV file to a pipe state a data size of about 2 or 4 GiB."""
_MAX_FLAC_FRAMES = 1 << 36
_TRAILING_BYTES_NOTE = Note(
    "left out bytes after the end that a WAV header states, which may be a tag or more audio",
    kind=NoteKind.OMITTED,
)


def open_audio(handle: InputHandle) -> MappingTree:
    file = handle.content
    with open_library_stream(file, _SUBJECT) as stream, _open_audio_file(stream) as audio_file:
        shape, sample_rate, subtype = (
            (audio_file.frames, audio_file.channels),
            audio_file.samplerate,
            audio_file.subtype,
        )
    decoded_dtype = _DECODED_DTYPES.get(subtype, "int16")

    def read_frames(region: Region) -> Array:
        frames, frame_count = region[0], region[0].stop - region[0].start
        with open_library_stream(file, _SUBJECT) as stream, _open_audio_file(stream) as audio_file:
            if frames.start:
                audio_file.seek(frames.start)
            values: Array = audio_file.read(frame_count, decoded_dtype, always_2d=True)
            if len(values) < frame_count:
                raise ValueError(f"it has {frames.start + len(values):,} of {shape[0]:,} frames")
        return values[:, region[1]]

    audio = LazyArray(shape, np.dtype(decoded_dtype), read_frames)
    if dtype := _BYTE_DTYPES.get(subtype):  # libsndfile scales them to signed 16 bits.
        zero_level = 128 if dtype.kind == "u" else 0
        audio = audio.map_values(dtype, lambda values: ((values >> 8) + zero_level).astype(dtype))
    if shape[0] > _MAX_FLAC_FRAMES:
        raise create_corruption_error("the header states no length. Encode the file again.")
    if (end_offset := _find_wav_data_end(file)) > file.size:  # libsndfile would shorten it.
        audio.problem = create_truncation_error(end_offset, file.size)
    elif _has_undeclared_bytes(file, end_offset, shape[0]):
        if not shape[0]:
            raise create_corruption_error(
                f"the WAV header states no frames, but the file has {file.size:,} bytes. "
                "Its writer did not close it: repair the header."
            )
        audio.notes = (_TRAILING_BYTES_NOTE,)
    rate = LazyArray.from_values(np.array(sample_rate, np.int64))
    return MappingTree(handle, {"audio": audio, "sample_rate": rate})


def _open_audio_file(stream: object) -> soundfile.SoundFile:
    try:
        return soundfile.SoundFile(stream)
    except soundfile.LibsndfileError as error:  # Its message has the address of `stream`.
        raise ValueError(error.error_string) from None


def _has_undeclared_bytes(file: ByteSource, data_end: int, frame_count: int) -> bool:
    """Whether bytes follow the samples of a WAV file, though its header says that they end it."""
    if not 0 < data_end < file.size - 1:
        return False
    header = file.read_exactly(0, 8)
    riff_size = int.from_bytes(header[4:], "big" if header.startswith(b"RIFX") else "little")
    is_recovered = riff_size == 8 and frame_count > 0  # libsndfile reads its own unclosed files.
    return 8 + riff_size <= data_end + 1 and not is_recovered


def _find_wav_data_end(file: ByteSource) -> int:
    """The offset at which the header says that the samples end. 0 if it does not say."""
    container, offset, long_size = file.read_at(0, 4), 12, 0
    while container in (b"RIFF", b"RIFX", b"RF64") and (chunk := file.read_at(offset, 24)):
        size = int.from_bytes(chunk[4:8], "big" if container == b"RIFX" else "little")
        if chunk.startswith(b"ds64"):
            long_size = int.from_bytes(chunk[16:24], "little")
        elif chunk.startswith(b"data"):
            is_placeholder = any(size in sizes for sizes in _PLACEHOLDER_SIZES)
            return offset + 8 + (long_size or size) if long_size or not is_placeholder else 0
        offset += 8 + size + size % 2
    return 0
