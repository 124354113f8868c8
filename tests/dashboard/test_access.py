import html
import re
import shutil
import signal
import socket
import sys

import psutil
import pytest

from tests.dashboard.kit import TOKEN, address_of, api, request

READS = [
    "/",
    "/runs/restarted",
    "/api/runs",
    "/api/runs/restarted",
    "/api/runs/restarted/plots",
    "/api/runs/restarted/log?log=rank-0.log",
    "/metrics",
]


@pytest.mark.parametrize("path", READS)
def test_every_route_needs_the_token(site, path):
    assert site.get(path).status == 200
    assert request(site.port, f"{path}{'&' if '?' in path else '?'}token={TOKEN}").status == 200
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é"}):
        refused = request(site.port, path, **headers)
        assert (refused.status, "restarted" in refused.text) == (401, False)


@pytest.mark.parametrize("path", READS)
def test_a_browser_without_the_token_gets_no_data_and_none_gets_a_cookie(site, path):
    assert "restarted" not in request(site.port, path, **{"Sec-Fetch-Dest": "document"}).text
    opened = request(site.port, f"{path}{'&' if '?' in path else '?'}token={TOKEN}")
    assert "Set-Cookie" not in opened.headers


def test_a_signed_link_reads_one_address_and_no_other(site):
    page = site.get("/runs/restarted").text
    export, log = map(html.unescape, re.findall(r'href="(/api/[^"]*)"', page))
    assert TOKEN not in page
    assert request(site.port, export).json["name"] == "restarted"
    assert "hello from rank 0" in request(site.port, log).text
    signature = export.partition("?")[2]
    others = [f"{path}?{signature}" for path in ("/", "/api/runs", api("sweep"), "/metrics")]
    others += [log.replace("rank-0", "rank-1"), f"{log}&log=rank-1.log"]
    assert {request(site.port, other).status for other in others} == {401}
    assert request(site.port, export, "POST").status == 401


def test_the_metrics_token_opens_only_the_metrics(lab):
    port, token = address_of(lab.start_cli("dashboard", "--port", 0, RUNWARD_METRICS_TOKEN="read"))
    bearer = {"Authorization": "Bearer read"}
    assert request(port, "/metrics", **bearer).status == 200
    assert request(port, f"/metrics?token={token}").status == 200
    assert request(port, "/metrics").status == 401
    assert {request(port, path, **bearer).status for path in READS[:-1]} == {401}
    assert request(port, api("restarted", "/abort"), "POST", **bearer).status == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # An SSH tunnel.
        ({"Host": "example.test"}, 403),
        ({"Host": "localhost.example.test"}, 403),
        ({"Origin": "http://example.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(site, headers, status):
    assert site.get("/api/runs", **headers).status == status
    assert (site.post(api("restarted", "/abort"), **headers).status == 403) == (status == 403)


def test_it_listens_on_loopback_only(site):
    sockets = psutil.Process(site.server.pid).net_connections()
    listening = [tuple(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", site.port)]


def test_no_name_leads_out_of_storage(site):
    outside = shutil.copytree(site.storage / "restarted", site.lab.path / "outside")
    (site.storage / "linked").symlink_to(outside)
    for name in ("../outside", "..%2Foutside", outside, "restarted/../../outside", "linked", "%00"):
        assert site.get(f"/runs/{name}").status == 404
        assert site.get(f"/api/runs/{name}").status == 404
    assert "linked" not in [run["name"] for run in site.get("/api/runs").json]
    assert site.get(api("restarted", "/log?log=../code")).status == 404
    assert site.get("/static/../app.py").status == 404


def test_no_link_in_a_run_leads_out_of_storage(site):
    run = shutil.copytree(site.storage / "restarted", site.storage / "with-links")
    for name in ("logs/rank-0.log", "metrics/rank-0.jsonl"):
        (run / name).symlink_to((run / name).rename(site.lab.path / name.replace("/", "-")))
    (run / "logs/rank-0.log").write_text("private")
    assert "private" not in site.get("/runs/with-links?log=rank-0.log").text
    assert site.get(api("with-links", "/log?log=rank-0.log")).status == 404
    assert all(t["role"] != "kept" for p in site.plots("with-links").values() for t in p["traces"])


def test_a_token_is_made_and_an_empty_storage_is_explained(lab, monkeypatch):
    monkeypatch.delenv("RUNWARD_DASHBOARD_TOKEN", raising=False)
    server = lab.start_cli("dashboard", "--port", "0")
    port, token = address_of(server)
    assert len(token) >= 32
    assert "No runs yet" in request(port, f"/?token={token}").text
    assert not lab.storage.exists()
    server.process.send_signal(signal.SIGINT)
    assert "Traceback" not in server.wait(130).output


def test_a_port_in_use_is_told(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = lab.cli("dashboard", "--port", taken.getsockname()[1], expect=2)
    assert "Choose another with --port" in refused.output


def test_a_missing_extra_says_what_to_install(lab):
    source = "import sys; sys.modules['uvicorn'] = None; import runward._cli as c; c.main()"
    refused = lab.start(sys.executable, "-c", source, "dashboard").wait(2)
    assert 'In your checkout of runward, run: pip install ".[dashboard]"' in refused.output
