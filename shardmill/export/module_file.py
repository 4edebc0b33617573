"""The file in which a user defines `preprocessing_fn`. Imports TensorFlow."""

import runpy
from dataclasses import dataclass
from pathlib import Path

import tensorflow_transform as tft

from shardmill.core.errors import UsageError
from shardmill.export.raw_features import PreprocessingFn, RawFeatures
from shardmill.loaders.tensorflow import Tensors
from shardmill.recipe.loading import translate_script_errors
from shardmill.recipe.local_code import enable_sibling_imports, follow_imports, list_code_imports

_MAX_LISTED_INPUTS = 30


@dataclass(frozen=True)
class ModuleFile:
    function: PreprocessingFn
    unchanged: dict[str, str]
    """For each output that is an unmodified input, the name of that input."""
    code: bytes
    """The file, and the user's own modules that it imports."""

    @classmethod
    def from_path(cls, path: str, raw: RawFeatures) -> "ModuleFile":
        """Runs the file, and traces its function once."""
        enable_sibling_imports(Path(path))
        with translate_script_errors(path):
            function = runpy.run_path(path).get("preprocessing_fn")
        if not callable(function):
            raise UsageError(f"{path} must define a function: preprocessing_fn(inputs).")
        code = Path(path).read_bytes()
        imported = follow_imports(list_code_imports(compile(code, path, "exec"))).files
        code += b"".join(file.read_bytes() for _, file in sorted(imported.items()))
        unchanged: dict[str, str] = {}

        def trace_function(inputs: Tensors) -> Tensors:
            names = {id(inputs[name]): name for name in raw.fields}
            outputs = function(dict(inputs))
            if not isinstance(outputs, dict) or not outputs:
                raise UsageError(f"{path}: preprocessing_fn must return a dict of tensors.")
            unchanged.update({k: names[id(v)] for k, v in outputs.items() if id(v) in names})
            return outputs

        try:
            with translate_script_errors(path):
                tft.get_transform_input_columns(raw.with_doubles(trace_function), raw.type_specs)
        except UsageError as error:
            fields = raw.tensor_fields | {name: raw.fields[name] for name in raw.doubles}
            inputs = [f"'{name}' {field}" for name, field in fields.items()][:_MAX_LISTED_INPUTS]
            hint = f"The inputs, each with a batch axis first: {', '.join(inputs)}."
            raise UsageError(f"{error}\n{hint}") from None
        return cls(function, dict(sorted(unchanged.items())), code)
