"""As much of a W&B server as its client needs to create, resume and finish runs."""

import gzip
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "5ec2e7" + "0" * 34


@dataclass
class Run:
    id: str
    project: str
    name: str | None = None
    group: str | None = None
    state: str = "running"
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    lines: dict = field(default_factory=dict)
    """The history, by offset. A client that doesn't resume writes over it."""

    @property
    def history(self):
        return [json.loads(self.lines[at]) for at in sorted(self.lines)]

    @property
    def settings(self):
        return {key: item["value"] for key, item in self.config.items() if key != "_wandb"}

    def curve(self, metric, axis="_step"):
        return [(row[axis], row[metric]) for row in self.history if metric in row]


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.runs, self.deleted = {}, set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"WANDB_MODE": "online", "WANDB_BASE_URL": self.url, "WANDB_API_KEY": KEY}
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def handle_error(self, *_):
        """Tests kill clients in the middle of a request."""

    def answer(self, query, variables):
        if "upsertBucket" in query:
            return self._upsert(variables)
        if "RunResumeStatus" in query:
            return {"model": {"bucket": _status(self.runs.get(variables["name"]))}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "1", "entity": "ada", "username": "ada", "flags": "{}"}}

    def _upsert(self, given):
        name = given.get("name") or given["id"]
        if name in self.deleted:
            raise LookupError(f"run {name} was previously created and deleted; try a new run id")
        run = self.runs.setdefault(name, Run(name, given.get("project")))
        run.name = given.get("displayName") or run.name
        run.group = given.get("groupName") or run.group
        run.config = json.loads(given.get("config") or "null") or run.config
        project = {"id": "1", "name": run.project, "entity": {"id": "1", "name": "ada"}}
        bucket = {"id": name, "name": name, "displayName": run.name, "project": project}
        return {"upsertBucket": {"bucket": bucket | {"config": json.dumps(run.config)}}}

    def stream(self, name, body):
        run, files = self.runs[name], body.get("files") or {}
        if history := files.get("wandb-history.jsonl"):
            run.lines |= enumerate(history["content"], history["offset"])
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        if body.get("preempting"):
            run.state = "preempting"
        if not body.get("complete"):
            run.state = "preempting" if run.state == "preempting" else "running"
        elif run.state == "preempting":
            run.state = "preempted"
        else:
            run.state = {0: "finished", 255: "killed"}.get(body["exitcode"], "failed")


def _status(run):
    return run and {
        "id": run.id,
        "name": run.id,
        "displayName": run.name,
        "summaryMetrics": json.dumps(run.summary),
        "config": json.dumps(run.config),
        "historyLineCount": len(run.lines),
        "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
        "logLineCount": 0,
        "eventsLineCount": 0,
        "eventsTail": "[]",
        "wandbConfig": '{"t": 1}',
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        is_packed = self.headers["Content-Encoding"] == "gzip"
        body, status, reply = json.loads(gzip.decompress(data) if is_packed else data), 200, {}
        if self.path.endswith("/file_stream"):
            self.server.stream(self.path.split("/")[-2], body)
        else:
            try:
                reply = {"data": self.server.answer(body["query"], body.get("variables"))}
            except LookupError as error:
                status, reply = 410, {"errors": [{"message": str(error)}]}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass
