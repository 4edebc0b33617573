"""The five stages as one graph."""

import apache_beam as beam
from apache_beam.pvalue import AsList

from shardmill.engine.job_spec import JobSpec
from shardmill.engine.lease import attach_lease
from shardmill.recipe.compiler import compile_recipe
from shardmill.recipe.loading import RecipeLike, coerce_recipe
from shardmill.runners.tasks import run_publish_task
from shardmill.transforms.match import MatchFiles
from shardmill.transforms.parallel_map import ParallelMap
from shardmill.transforms.plan import PlanShards
from shardmill.transforms.scan import ScanPartitions
from shardmill.transforms.spill import SpillRecords
from shardmill.transforms.write import WriteShards


class Convert(beam.PTransform):
    """Takes a `PBegin`, writes the dataset that `recipe` describes, and outputs its `Manifest`.

    The output is empty if that dataset already exists. Any bundle may be retried.
    The job fails if another one holds the lease on the output.
    """

    def __init__(self, recipe: RecipeLike | JobSpec) -> None:
        super().__init__()
        self._job = recipe if isinstance(recipe, JobSpec) else compile_recipe(coerce_recipe(recipe))
        self._job.validate_inputs().validate_picklable()

    def expand(self, start: beam.pvalue.PBegin) -> beam.PCollection:
        job = attach_lease(self._job)
        run, tasks = start | "Match" >> MatchFiles(job)
        scans = tasks | "Scan" >> ScanPartitions(job, run)
        plans = run | "Plan" >> PlanShards(scans)
        spills = run | "Spill" >> SpillRecords(job, plans)
        shards = run | "Write" >> WriteShards(plans, spills)
        results = map(AsList, (plans.outline, spills, shards))
        return run | "Publish" >> ParallelMap(run_publish_task, *results, reshuffle=False)
