import os
import subprocess
import sys

import numpy as np
import pytest
import tifffile

from shardmill.cli.commands.inspect import main
from shardmill.core.errors import ShardmillError
from shardmill.input_formats.contiguous import ByteSource
from shardmill.input_formats.libraries import open_library_stream
from tests.input_formats.reading import assert_invalid


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "description"),
    [(b"GRIB", "a GRIB file"), (b"SIMPLE  =", "a FITS file"), (b"\1\2\3", "format")],
)
def test_unsupported_format_is_named_with_reader_advice(tmp_path, header, description):
    (path := tmp_path / "a.dat").write_bytes(header + b"\7" * 99)
    assert_invalid(path, message := rf"{description}.*Recipe\(reader=function\)")
    with pytest.raises(ShardmillError, match=message):
        main([str(path)])


@pytest.mark.slow
def test_missing_library_is_reported_with_format_and_extra(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((2, 2), "u1"))
    code = (
        "import sys; sys.modules['tifffile'] = None; from shardmill.cli import main; exit(main())"
    )
    arguments = [sys.executable, "-c", code, "inspect", tmp_path / "a.tif"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 1
    assert "TIFF format, which needs the [formats] extra. Run: pip install" in result.stderr


def test_io_error_is_not_reported_as_corruption():
    def fail_to_read(offset, size):
        raise OSError(5, os.strerror(5))

    file = ByteSource(fail_to_read, 1 << 20)
    with pytest.raises(OSError, match="Errno 5"), open_library_stream(file, "a file") as stream:
        tifffile.TiffFile(stream)
