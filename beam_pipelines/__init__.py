"""The pipelines that users run, each also as `python -m shardmill.beam_pipelines.NAME`."""
