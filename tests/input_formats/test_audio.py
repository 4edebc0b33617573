import numpy as np
import pytest
import scipy.io.wavfile
import soundfile

from tests.input_formats.reading import (
    assert_equal,
    assert_invalid,
    assert_regions_equal,
    convert_file,
    convert_samples,
)
from tests.reference import convert

SIGNAL = np.random.default_rng(0).uniform(-1, 1, (40_000, 2))


@pytest.mark.parametrize("container", ["WAV", "WAVEX", "RF64"])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
@pytest.mark.filterwarnings("ignore::scipy.io.wavfile.WavFileWarning")
def test_wav_regions_match_scipy(tmp_path, container, subtype):
    soundfile.write(path := tmp_path / "a.wav", SIGNAL, 8000, subtype, format=container)
    assert_regions_equal(path, "audio", scipy.io.wavfile.read(path)[1])


@pytest.mark.slow
def test_flac_tiles_have_sample_rate(tmp_path):
    values = (SIGNAL * 30_000).astype(np.int16)
    soundfile.write(tmp_path / "a.flac", values, 8000)
    columns = convert_samples(tmp_path / "a.flac", tile="8000", features="audio,sample_rate")
    assert_equal(columns["audio"], values.reshape(5, 8000, 2))
    assert columns["sample_rate"] == [8000] * 5


@pytest.mark.slow
def test_wav_written_to_pipe_is_complete(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", SIGNAL, 8000)
    data = path.read_bytes()
    path.write_bytes(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    assert convert_file(path)["audio"].shape == SIGNAL.shape


@pytest.mark.slow
@pytest.mark.parametrize("size", [20, 50_000])
@pytest.mark.parametrize("container", ["WAV", "RF64", "FLAC"])
def test_truncated_file_is_invalid(tmp_path, container, size):
    soundfile.write(path := tmp_path / "a", SIGNAL, 8000, format=container)
    path.write_bytes(path.read_bytes()[:size])
    assert_invalid(path, "the audio file cannot be read|bytes, but needs")


@pytest.mark.slow
def test_damaged_flac_frame_is_invalid(tmp_path):
    soundfile.write(path := tmp_path / "a.flac", SIGNAL, 8000)
    data = bytearray(path.read_bytes())
    data[50_000] ^= 1
    path.write_bytes(data)
    assert_invalid(path, "the audio file cannot be read")


def write_wav_with_sizes(path, riff_size, data_size):
    soundfile.write(path, SIGNAL, 8000)
    data = bytearray(path.read_bytes())
    data[4:8], data[40:44] = riff_size.to_bytes(4, "little"), data_size.to_bytes(4, "little")
    path.write_bytes(data)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("riff_size", "data_size", "message"),
    [(0, 0, "no frames"), (36, 0, "no frames"), (36 + (3 << 30), 3 << 30, "bytes, but needs")],
)
def test_unclosed_or_truncated_large_wav_is_invalid(tmp_path, riff_size, data_size, message):
    assert_invalid(write_wav_with_sizes(tmp_path / "a.wav", riff_size, data_size), message)


@pytest.mark.slow
@pytest.mark.parametrize(("riff_size", "data_size", "is_noted"), [(436, 400, True), (8, 0, False)])
def test_bytes_after_stated_end_are_noted(tmp_path, riff_size, data_size, is_noted):
    path = write_wav_with_sizes(tmp_path / "a.wav", riff_size, data_size)
    notes = convert(tmp_path / "out", str(path)).notes
    assert any("WAV header" in note for note in notes) == is_noted
