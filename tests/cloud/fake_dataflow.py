"""The part of Dataflow's REST API that Beam's client uses."""

import json
from urllib.parse import urlsplit

from benchmarks.stores import Handler, Server
from shardmill import storage

JOB_ID = "2027-01-01_00_00_00-1"
DATAFLOW = [
    "--runner=DataflowRunner",
    "--project=test-project",
    "--region=us-central1",
    "--temp_location=gs://test-bucket/tmp",
    "--experiments=disable_logging_submission_environment",
]


def staged(job, ending):
    """The one file that was staged for a job, and whose name ends so."""
    directory = job["environment"]["sdkPipelineOptions"]["options"]["pipelineUrl"].rpartition("/")[
        0
    ]
    (info,) = storage.match_below(directory, f"*{ending}")
    return info.path


class FakeDataflow(Server):
    def __init__(self):
        self.submitted = []
        self.polls = 0
        self.refusal = None
        self.overrides = {}
        """Fields of the answer to a submission."""
        self.work = lambda job: None
        """Runs a submitted job, and returns the text of its error if it fails."""
        self.error = None
        super().__init__(_Api)


class _Api(Handler):
    def do_POST(self):
        self.server.submitted.append(body := self.read_body())
        if self.server.refusal:
            return self._send({"error": {"code": 403, "message": self.server.refusal}}, 403)
        job = json.loads(body)
        self.server.error = self.server.work(job)
        # Beam sleeps for seconds on a running job, and reads messages only of such a one.
        state = "JOB_STATE_RUNNING" if self.server.error else "JOB_STATE_DONE"
        echo = {key: job[key] for key in ("name", "clientRequestId")}
        return self._send(echo | {"id": JOB_ID, "currentState": state} | self.server.overrides)

    def do_GET(self):
        self.server.polls += 1
        if self.server.refusal:
            return self._send({"error": {"code": 403, "message": self.server.refusal}}, 403)
        if urlsplit(self.path).path.endswith("/messages"):
            message = {"time": "2027-01-01T00:00:00Z", "messageImportance": "JOB_MESSAGE_ERROR"}
            return self._send({"jobMessages": [message | {"messageText": self.server.error}]})
        state = "JOB_STATE_FAILED" if self.server.error else "JOB_STATE_DONE"
        if self.server.error and self.server.polls == 1:
            state = "JOB_STATE_RUNNING"
        return self._send({"id": JOB_ID, "currentState": state})

    def _send(self, content, status=200):
        self.write_response(
            status, {"content-type": "application/json"}, json.dumps(content).encode()
        )
