"""The five stages of a run, as plain functions. `shardmill.transforms` wires them into Beam."""
