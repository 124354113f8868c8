"""Checkpoints at a URL, on a real S3 server. Those with Ray's nodes are in test_ray."""

import json
import os
import re
import signal
import sys

import pytest

from backends.kit import OnLocal
from clusters.fixtures import skip_if_unavailable
from clusters.sandbox import Sandbox
from runward import train
from runward._model.errors import StorageError, UsageError
from runward._model.retry import Backoff
from runward._store.checkpoints import bucket, transfer
from support import eventually

FINISHED = ("FINISHED", "SUCCESS")
pytestmark = pytest.mark.xdist_group("s3")


@pytest.fixture(scope="module")
def server(s3_in):
    with skip_if_unavailable(), Sandbox() as machine:
        yield s3_in(machine)


def user_of(server, site):
    site.url = server.folder()
    site.env |= server.env | {"URL": site.url}
    return site


@pytest.fixture
def site(server, lab):
    return user_of(server, OnLocal(lab, server.sandbox))


def stored(server, site, run="run"):
    """The names below the run's URL, without the tag that each attempt draws."""
    names = set(server.objects(f"{site.url}/{run}")) - {".runward"}
    inventories = {name for name in names if name.startswith("inventory/")}
    keys = {name.split("/")[1].removesuffix(".json") for name in names - inventories}
    assert {name.split("/")[1] for name in inventories} == keys
    return sorted(re.sub(r"report_0*(\d+)_[0-9a-f]{8}", r"\1", n) for n in names - inventories)


def kept(*reports):
    shards = [f"checkpoints/{report}/shard-{rank}" for report in reports for rank in (0, 1)]
    return [*shards, *(f"manifests/{report}.json" for report in reports)]


def test_every_way_to_report_ends_in_the_bucket_and_reads_back(server, site):
    site.launch("""
        import tempfile
        from pathlib import Path

        Mode = train.CheckpointUploadMode
        ODD = ["a b", "x[1].pt", "st*r?", "é/ü#%20", ".hidden"]

        def report(step, folder, mode, name=None):
            train.report({"step": step}, train.Checkpoint(folder), name, mode)

        def loop():
            save(1, validation=True)
            folder = tempfile.mkdtemp()
            for name in ODD:
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_text(name)
            train.Checkpoint(folder).set_metadata({"by": "worker"})
            report(2, folder, Mode.ASYNC, "named")
            folder = train.get_context().get_staging_dir()
            Path(folder, f"shard-{rank()}").write_text("3")
            report(3, folder, Mode.NO_UPLOAD, "named")
            report(4, train.get_checkpoint().path, Mode.NO_UPLOAD)
            report(5, tempfile.mkdtemp(), Mode.SYNC)

        class Watcher(train.UserCallback):
            def after_report(self, run_context, metrics, checkpoint):
                note("watched", shards(checkpoint))

        result = trainer(
            loop,
            validate=lambda checkpoint: {"sum": sum(shards(checkpoint))},
            storage_path=os.environ["URL"],
            callbacks=[Watcher()],
        ).fit()
        odd = result.best_checkpoints[1][0]
        odd.update_metadata({"seen": True})
        with odd.as_directory() as folder:
            note("read", json.dumps([Path(folder, name).read_text() == name for name in ODD]))
        note("read", json.dumps(odd.get_metadata()))
        note("read", os.listdir(result.checkpoint.to_directory("empty")))
        note("read", len({checkpoint.path for checkpoint, _ in result.best_checkpoints}))
        """).wait(0)
    assert site.notes("watched") == [[1, 1], [], [3, 3], [3, 3], []]
    assert site.notes("read") == [[True] * 5, {"by": "worker", "seen": True}, [], 5]
    checkpoints = site.export()["checkpoints"]
    assert checkpoints[0]["metrics"] == {"step": 1, "sum": 2}
    assert [checkpoint["name"] for checkpoint in checkpoints[1:3]] == ["named", "named-2"]
    assert not list(site.storage.rglob("shard-*"))


def test_a_kill_in_an_upload_commits_nothing_and_a_missed_commit_is_adopted(server, site):
    controller = site.launch("""
        from runward._store.checkpoints.bucket import Bucket

        def loop():
            put = Bucket.put

            def slow_put(bucket, file, name):
                if file.read_text() == "2" and rank() == 1:
                    pass_gate("upload")
                put(bucket, file, name)
                note("uploads", name)

            Bucket.put = slow_put
            for step in range(saved_step() + 1, 4):
                save(step)
                note(f"steps-{rank()}", step)
                if step == 2:
                    pass_gate("last")

        two = train.CheckpointConfig(num_to_keep=2)
        trainer(loop, storage_path=os.environ["URL"], checkpoint_config=two).fit()
        """)
    (uploader,) = site.at_gate("upload")
    eventually(lambda: len(site.lines("uploads")) == 3, "rank 0 to upload")
    assert stored(server, site) == sorted([*kept(1), "checkpoints/2/shard-0"])
    site.signal(uploader, "KILL")
    site.at_gate("upload", 2)
    assert site.checkpoints() == [(1, "COMMITTED")]

    controller.process.send_signal(signal.SIGSTOP)
    site.open_gate("upload")
    site.at_gate("last", 2)
    controller.process.kill()
    controller.wait()
    eventually(lambda: not site.leftovers(), "the workers to end")
    assert site.checkpoints() == [(1, "COMMITTED")]

    site.open_gate("last")
    site.cli("resume", "run")
    assert site.ending() == FINISHED
    assert site.notes("steps-0") == [1, 2, 3]
    assert stored(server, site) == kept(2, 3)


def test_ranks_files_are_sorted_out_in_the_bucket_and_a_person_s_are_left(server, site):
    site.launch("""
        import tempfile
        from pathlib import Path
        import fsspec

        def texts(checkpoint):
            with checkpoint.as_directory() as folder:
                files = filter(Path.is_file, Path(folder).rglob("*"))
                return {str(file.relative_to(folder)): file.read_text() for file in files}

        def loop():
            train.get_checkpoint()
            folder = tempfile.mkdtemp()
            for name, text in {"same": 1, "x[1] é*": rank(), f"only {rank()}?#%20": 1}.items():
                Path(folder, name).write_text(str(text))
            train.report({}, train.Checkpoint(folder))
            note(f"read-{rank()}", json.dumps(texts(train.get_checkpoint())))

        def fit():
            one = train.CheckpointConfig(num_to_keep=1)
            return trainer(loop, storage_path=os.environ["URL"], checkpoint_config=one).fit()

        fs = fsspec.filesystem("s3", use_listings_cache=False)
        first = fit().checkpoint.path
        fs.pipe_file(f"{first}/notes", b"mine")
        second = fit().checkpoint.path
        note("left", json.dumps(sorted(name.split("/", 5)[5] for name in fs.find(second))))
        note("left", json.dumps([os.path.basename(name) for name in fs.find(first)]))
        for name in fs.find(second):
            fs.rm_file(name)
        note("left", len(train.Result.from_path("runs/run").best_checkpoints))
        """).wait(0)
    common = {"same": "1", "only 0?#%20": "1", "only 1?#%20": "1"}
    for rank in "01":
        assert site.notes(f"read-{rank}") == [common | {"x[1] é*": rank}] * 2
    own = [".runward-ranks/1/x[1] é*", ".runward-ranks/index.json"]
    assert site.notes("left") == [sorted([*common, "x[1] é*", *own]), ["notes"], 0]


def test_the_parts_of_an_upload_that_was_cut_short_are_removed(site):
    site.launch("""
        import fsspec
        from runward._store.checkpoints.bucket import Bucket

        def s3(request, **arguments):
            return fsspec.filesystem("s3").call_s3(request, Bucket="bucket", **arguments)

        def unfinished():
            return len(s3("list_multipart_uploads").get("Uploads", ()))

        def cut_short(bucket, file, name):
            s3("create_multipart_upload", Key=f"{bucket.url}/{name}".split("/", 3)[3])
            note("unfinished", unfinished())
            raise ValueError

        def loop():
            if rank() == 0:
                Bucket.put = cut_short
            save(1)

        try:
            trainer(loop, storage_path=os.environ["URL"]).fit()
        except train.TrainingFailedError:
            note("unfinished", unfinished())
        """).wait(0)
    assert site.notes("unfinished") == [1, 0]


def test_a_refusal_ends_the_run_before_any_training(site):
    site.launch("""
        from runward import runs

        def refused(url):
            try:
                trainer(three_steps, storage_path=url).fit()
            except train.TrainingFailedError:
                note("endings", json.dumps(runs.get("run").export()["exit_code"]))

        refused("s3://mistyped/runs")
        os.environ["AWS_SECRET_ACCESS_KEY"] = "wrong"
        refused(os.environ["URL"])
        del os.environ["AWS_SECRET_ACCESS_KEY"], os.environ["AWS_ACCESS_KEY_ID"]
        refused(os.environ["URL"])
        """).wait(0)
    endings = site.notes("endings")
    assert [ending["name"] for ending in endings] == ["STORAGE_UNUSABLE"] * 3
    for ending, words in zip(endings, ["s3://mistyped", "signature", "no keys"], strict=True):
        assert words in ending["message"]
    assert not site.lines("steps-0")


def test_a_short_outage_loses_nothing_and_a_lasting_one_pauses(server, site):
    program = site.launch("""
        def loop():
            for step in range(saved_step() + 1, 4):
                pass_gate(f"step-{step}")
                save(step)
                note(f"steps-{rank()}", step)

        trainer(loop, storage_path=os.environ["URL"]).fit()
        """)
    site.at_gate("step-1", 2)
    with server.stopped():
        site.open_gate("step-1")
        program.wait_for("s3://bucket is out of reach")
    site.at_gate("step-2", 2)
    assert not site.failures()

    with server.stopped():
        site.open_gate("step-2")
        assert "s3://bucket is out of reach" in site.until("PAUSED")["detail"]
        assert site.checkpoints() == [(1, "COMMITTED")]
    site.open_gate("step-3")
    site.cli("resume", "run")
    assert "Traceback" not in program.wait(0).output
    assert site.notes("steps-0") == [1, 2, 3]
    assert [decision for *_, decision in site.failures()] == ["pause"]
    assert stored(server, site) == kept(1, 2, 3)


def test_an_abort_does_not_sit_an_outage_out(server, site):
    program = site.launch("""
        def loop():
            save(1, validation=True)
            pass_gate("go")
            saved_step()

        def validate(checkpoint):
            pass_gate("go")
            return {"sum": sum(shards(checkpoint))}

        trainer(loop, validate=validate, storage_path=os.environ["URL"]).fit()
        """)
    site.at_gate("go", 3)
    with server.stopped():
        site.open_gate("go")
        program.wait_for("warning: s3://bucket is out of reach")
        program.wait_for("[validation 0] s3://bucket is out of reach")
        site.cli("abort", "run")
    assert site.ending() == ("ABORTED", "ABORTED")
    assert not site.failures()
    assert site.checkpoints() == [(1, "PENDING_VALIDATION")]
    assert stored(server, site) == kept(1)


def test_a_sweep_on_a_filesystem_with_folders_is_restored_by_its_url(on_local):
    site = on_local
    site.launch("""
        def trial(config):
            for step in range(saved_step() + 1, 4):
                if step == 3 and config["fails"] and not os.path.exists("mended"):
                    raise ValueError("not yet")
                save(step)
                note(f"steps-{config['fails']}", step)

        one = train.CheckpointConfig(num_to_keep=1)
        tune.Tuner(
            trial,
            param_space={"fails": tune.grid_search([False, True])},
            run_config=tune.RunConfig("r[u]n::1", "local://far", checkpoint_config=one),
        ).fit()
        note("mended", 1)
        results = tune.Tuner.restore("local://far/r[u]n::1", trial, resume_errored=True).fit()
        note("shards", [shards(result.checkpoint) for result in results])
        """).wait(0)
    assert site.notes("steps-True") == [1, 2, 3]
    assert site.notes("shards") == [[[3], [3]]]
    for trial in sorted((site.path / "far/r[u]n::1").glob("trial_*")):
        (manifest,) = (trial / "manifests").iterdir()
        assert os.listdir(trial / "checkpoints") == [manifest.stem]
        assert json.loads(manifest.read_text())["location"].startswith(f"local://{site.path}/far")


def test_workers_in_a_slurm_job_upload_too(on_slurm, s3_in):
    server = s3_in(on_slurm.sandbox)
    site = user_of(server, on_slurm)
    site.open_gate("go")
    site.launch("""
        one = train.CheckpointConfig(num_to_keep=1)
        trainer(three_steps, storage_path=os.environ["URL"], checkpoint_config=one).fit()
        """).wait(0)
    assert stored(server, site) == kept(3)


def test_an_upload_copes_with_another_rank_at_work_in_its_folder(tmp_path, monkeypatch):
    source, put = tmp_path / "shared", bucket.Bucket.put
    place = tmp_path / "far/checkpoints/report_000001_0123abcd"
    source.mkdir()
    for name in ("one.tmp", "two.tmp", "shard"):
        (source / name).write_text("half")

    def put_while_it_writes(self, file, name):
        if name.endswith(".tmp"):
            file.unlink()
        put(self, file, name)
        if file.read_text() == "half":
            file.write_text("the whole")

    monkeypatch.setattr(bucket.Bucket, "put", put_while_it_writes)
    transfer.upload(source, f"local://{place}", 0)
    assert {file.name: file.read_text() for file in place.iterdir()} == {"shard": "the whole"}
    (source / "a?versionId=1").touch()
    with pytest.raises(StorageError, match="can't have"):
        transfer.upload(source, f"local://{place}", 0)


def test_a_url_that_cannot_work_is_refused_at_once(lab, monkeypatch):
    def refusal(url):
        with pytest.raises(UsageError) as raised:
            train.DataParallelTrainer(lambda: 1, run_config=train.RunConfig("run", url)).fit()
        return str(raised.value)

    assert "plain URL" in refusal("s3://key:secret@bucket/runs")
    assert "plain URL" in refusal("simplecache::s3://bucket/runs")
    assert "each process has its own" in refusal("memory://runs")
    assert "not known" in refusal("mistyped://runs")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert 'pip install ".[s3]"' in refusal("s3://bucket/runs")
    assert not lab.storage.exists()


def test_an_outage_at_the_start_is_told_and_one_in_a_commit_can_be_aborted(server, site):
    with server.stopped():
        program = site.launch("""
            def loop():
                pass_gate("go")
                mine = train.Checkpoint("s3://bucket/mine")
                train.report({"step": 1}, mine, None, train.CheckpointUploadMode.NO_UPLOAD)

            trainer(loop, storage_path=os.environ["URL"]).fit()
            """)
        program.wait_for("warning: s3://bucket is out of reach")
    site.at_gate("go", 2)
    with server.stopped():
        site.open_gate("go")
        log = site.storage / "run/controller.log"  # The console has each warning only once.
        eventually(lambda: log.read_text().count("trying again") == 2, "the commit to be held")
        site.cli("abort", "run")
    assert site.ending() == ("ABORTED", "ABORTED")
    assert not site.failures()
    assert not site.checkpoints()


@pytest.mark.parametrize(("has_worked", "misses"), [(False, 2), (True, 4)])
def test_keys_that_can_t_be_had_for_a_moment_are_waited_for(
    tmp_path, monkeypatch, has_worked, misses
):
    from botocore.exceptions import NoCredentialsError
    from fsspec.implementations.local import LocalFileSystem

    monkeypatch.setattr(bucket, "_had_keys", set())
    (tmp_path / "file").write_text("data")
    stored, cat = (
        bucket.Bucket(f"local://{tmp_path}", backoff=Backoff(0, 0, 6)),
        LocalFileSystem.cat_file,
    )
    assert not has_worked or stored.read("file")
    errors = [NoCredentialsError()] * misses

    def cat_file(*arguments):
        if errors:
            raise errors.pop()
        return cat(*arguments)

    monkeypatch.setattr(LocalFileSystem, "cat_file", cat_file)
    assert stored.read("file") == b"data"


def test_gc_and_rm_delete_the_run_s_objects_and_no_others(server, site):
    site.launch("""
        def loop():
            for step in (1, 2, 3):
                save(step, score=step % 3)

        url, scored = os.environ["URL"], train.CheckpointConfig(checkpoint_score_attribute="score")
        result = trainer(loop, storage_path=url, checkpoint_config=scored).fit()
        result.checkpoint.set_metadata({"by": "me"})
        config = train.RunConfig("run2", storage_path=url, start_from=result.checkpoint)
        tuning = tune.TuneConfig(num_samples=2)
        tune.Tuner(lambda _: save(saved_step()), tune_config=tuning, run_config=config).fit()

        import fsspec
        fsspec.filesystem("s3").pipe(f"{result.best_checkpoints[0][0].path}/mine", b"mine")
        """).wait(0)
    before = server.objects(site.url)
    [mine] = [name for name in before if name.endswith("/mine")]
    with server.stopped():
        site.cli("rm", "run", "--yes", expect=1)
    assert (
        "left as it is" in site.start_cli("rm", "*", "-y", AWS_SECRET_ACCESS_KEY="x").wait().output
    )
    assert (server.objects(site.url), site.ending()) == (before, FINISHED)

    assert "1 checkpoint  0 B, and 1 at its URL" in site.cli("gc", "run", "--yes").output
    names = server.objects(f"{site.url}/run")
    assert sum("/shard-" in name for name in names) == 4
    export = json.loads(site.cli("status", "run", "--json").output)
    assert [each["metrics"]["step"] for each in export["checkpoints"]] == [2, 3]

    assert "the run, with 2 checkpoints" in site.cli("rm", "run", "--yes").output
    assert server.objects(site.url) == [x for x in before if x == mine or x.startswith("run2/")]
    site.cli("rm", "run2", "--yes")
    assert (server.objects(site.url), list(site.storage.glob("[!.]*"))) == ([mine], [])
