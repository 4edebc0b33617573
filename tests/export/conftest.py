import numpy as np
import pytest

import shardmill


@pytest.fixture(scope="session")
def convert_samples(tmp_path_factory):
    """Converts a list of dicts of arrays, each from a file of its own."""

    def convert(samples, **settings):
        directory = tmp_path_factory.mktemp("export")
        for index, sample in enumerate(samples):
            np.savez(directory / f"{index}.npz", **sample)
        recipe = shardmill.Recipe(input=directory / "*.npz", sample="file", **settings)
        shardmill.convert(recipe, output=directory / "2 sets", workers=1, progress=False)
        return directory / "2 sets"

    return convert
