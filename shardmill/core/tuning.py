"""Sizes and thresholds that trade speed against memory. None changes a sample's values."""

from dataclasses import dataclass


@dataclass(slots=True)
class TuningOptions:
    partition_bytes: int = 8 << 20
    """The decoded size of a partition, unless one chunk row or sample is larger."""
    file_range_location_count: int = 1000
    """A file with more groups or datasets than this is divided into file ranges."""
    max_assembled_bytes: int = 32 << 20
    """A row of chunks up to this size is assembled at once, and batches are views of it."""
    stream_partition_bytes: int = 120 << 20
    """Large, because every partition of a compressed stream but the first is spilled."""
    stream_partition_rows: int = 1 << 19
    chunk_cache_bytes: int = 64 << 20
    """Decoded chunks that one array keeps in memory. The rest goes to a temporary file."""
    slab_bytes: int = 512 << 10
    """Small chunks are concatenated up to this size, which fits the CPU cache."""
    min_direct_read_bytes: int = 16 << 10
    """Below this size, HDF5 reads a local dataset faster than its chunks can be listed."""
    repeated_chunk_ratio: float = 32
    """Chunks that compress by this factor tend to repeat, and are inflated once."""
    max_unvectorized_chunks: int = 16
    """The byte ranges of up to this many chunks are merged in Python, and of more by numpy."""
    inflate_buffer_bytes: int = 4 << 20
    text_block_bytes: int = 1 << 20
    """The part of a CSV or JSON Lines file that is parsed at a time."""
    trial_partition_count: int = 32
    """How many partitions `--preflight` converts."""
    step_cache_overhead_seconds: float = 0.02
    """The fixed cost of saving and loading the results of Python steps."""
    large_sample_bytes: int = 1 << 20
    """Samples of this size are shuffled by random access, without spill files."""
    local_spill_limits: tuple[int, int] = (128 << 20, 256)
    """The maximum size and number of a shuffle's spill files. More take a merge round."""
    remote_spill_limits: tuple[int, int] = (512 << 20, 64)
    small_partition_bytes: int = 64 << 10
    """Below this mean size, spilling costs less than reading a file once for each split."""
    min_encode_bytes: int = 256 << 10
    """Smaller batches are concatenated, because encoding has a fixed cost for each."""
    encode_bytes: int = 2 << 20
    """The records of one batch, which stay in the CPU cache until they are compressed."""
    block_bytes: int = 128 << 10
    """The maximum uncompressed size of a block of several records."""
    read_chunk_bytes: int = 2 << 20
    """What a reader thread inflates and parses at a time."""
    shuffle_window_bytes: int = 128 << 20
    """The size of the randomly chosen blocks whose records a loader permutes together."""
    max_reader_threads: int = 8
    leak_buffer_entries: int = 1 << 19
    """The approximate number of record digests in memory."""
    comparison_pass_records: int = 1 << 22
    """Checksums in memory at a time. A shuffled dataset is read once for each pass."""
    report_sample_bytes: int = 512_000_000
    """What `report` measures of each split without `--all`."""
    retry_delays_seconds: tuple[float, ...] = (0.1, 0.2, 0.5, 1, 2, 4, 8, 16, 32)
    min_parallel_preprocess_bytes: int = 100_000_000
    """A smaller dataset is done before worker processes could import TensorFlow."""

    # One switch for each optimisation of array reads. The docstring names its module.
    read_chunks_directly: bool = True
    """`hdf5.direct_chunks`: inflates chunks outside the HDF5 library."""
    cache_repeated_chunks: bool = True
    """`hdf5.direct_chunks`: inflates identical chunks of one read once."""
    cache_chunk_tables: bool = True
    """`hdf5.direct_chunks`: lists the chunks of a dataset once for all of its partitions."""
    read_contiguous_directly: bool = True
    """`input_formats.contiguous`: reads unchunked HDF5 datasets by byte ranges."""
    assemble_slabs: bool = True
    """`input_formats.chunks`: copies many small chunks with one numpy call."""
    cache_group_layouts: bool = True
    """`hdf5.group_cache`: reuses the layout of a group for groups with equal metadata."""
    cache_file_layouts: bool = True
    """`sources.layout_cache`: reuses the layout of a small file for files with equal metadata."""
    read_by_address: bool = True
    """`sources.addressed`: reads small samples without opening their file's format library."""


TUNING = TuningOptions()
"""The options of this process and its forked workers. Tests set small sizes here."""
