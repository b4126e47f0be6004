"""gs:// checkpoints, from a stand-in for Cloud Storage's JSON API on loopback."""

import base64
import json
import logging
import re
import socket
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import google_crc32c
import pytest

from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.checkpoint.sources import gcs
from pi0_model.checkpoint.sources.locate import find_checkpoint
from pi0_model.errors import SetupError
from testkit import reference

FOLDER, PREFIX = reference.checkpoint("openpi_pi05_droid"), "checkpoints/pi05_droid/"
URL, STATISTICS = f"gs://openpi-assets/{PREFIX}", "assets/droid/norm_stats.json"


def files_in(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def entry_for(name, body):
    checksum = base64.b64encode(google_crc32c.Checksum(body).digest()).decode()
    return {
        "name": name,
        "size": str(len(body)),
        "generation": str(zlib.crc32(body)),
        "crc32c": checksum,
    }


class Storage(BaseHTTPRequestHandler):
    def do_GET(self):
        bucket, url = self.server, urlsplit(self.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        bucket.credentials.add(self.headers["Authorization"])
        if bucket.status != 200:
            return self.reply(bucket.status, b'{"error": {"message": "no access"}}')
        if query.get("alt") == "media":
            name = unquote(url.path.partition("/o/")[2])
            bucket.fetched.append(name)
            body = bucket.objects[name]
            assert query["generation"] == str(zlib.crc32(body))
            return self.reply(200, bucket.spoil(name, body))
        names = [
            name for name in sorted(bucket.objects) if name.startswith(query.get("prefix", ""))
        ]
        start = int(query.get("pageToken", 0))
        items = [entry_for(name, bucket.objects[name]) for name in names[start : start + 5]]
        more = {"nextPageToken": str(start + 5)} if start + 5 < len(names) else {}
        self.reply(200, json.dumps({"kind": "storage#objects", "items": items, **more}).encode())

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Storage)
    server.objects = {PREFIX + name: body for name, body in files_in(FOLDER).items()}
    server.objects |= {f"{PREFIX}train_state/d/0": b"optimiser", f"{PREFIX}assets/": b""}
    server.objects["checkpoints/pi05_droid_other/params/_METADATA"] = b"a neighbour"
    server.status, server.fetched, server.credentials = 200, [], set()
    server.spoil = lambda name, body: body
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield server
    server.shutdown()
    server.server_close()


def test_a_released_checkpoint_needs_only_its_url_and_then_works_offline(
    bucket, caplog, monkeypatch
):
    caplog.set_level(logging.INFO, "pi0_model")
    checkpoint = open_checkpoint(URL, tokenizer=str(reference.TOKENIZER))
    assert (checkpoint.recipe.action_horizon, checkpoint.recipe.control_hz) == (15, 15)
    assert files_in(checkpoint.folder) == files_in(FOLDER)
    assert bucket.credentials == {None} and "100%" in caplog.text
    fetched = len(bucket.fetched)
    assert find_checkpoint(f"{URL}params") == checkpoint.folder and len(bucket.fetched) == fetched
    bucket.status = 503
    monkeypatch.setattr(gcs, "LISTING_SECONDS", 0.2)
    assert find_checkpoint(URL) == checkpoint.folder and "the copy in the cache" in caplog.text


def test_a_folder_that_was_saved_again_is_not_served_from_the_cache(bucket):
    old = find_checkpoint(URL)
    bucket.objects[PREFIX + STATISTICS] = bucket.objects[PREFIX + STATISTICS].replace(b"1", b"2")
    assert (find_checkpoint(URL) / STATISTICS).read_bytes() == bucket.objects[PREFIX + STATISTICS]
    assert files_in(old) == files_in(FOLDER)


def test_a_failed_download_leaves_no_entry_and_is_resumed(bucket):
    bucket.spoil = lambda name, body: body[::-1] if name.endswith(STATISTICS) else body
    with pytest.raises(SetupError, match=r"cannot download.*checksum"):
        find_checkpoint(URL)
    bucket.status = 403
    with pytest.raises(SetupError, match="--bucket-credentials"):
        find_checkpoint(URL)
    bucket.status, bucket.fetched, bucket.spoil = 200, [], lambda name, body: body
    assert files_in(find_checkpoint(URL)) == files_in(FOLDER)
    assert PREFIX + STATISTICS in bucket.fetched and len(bucket.fetched) < len(files_in(FOLDER))


def test_replicas_that_share_a_cache_download_once(bucket):
    with ThreadPoolExecutor(3) as threads:
        (folder,) = set(threads.map(find_checkpoint, [URL] * 3))
    assert len(bucket.fetched) == len(files_in(folder)) == len(files_in(FOLDER))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("gs://openpi-assets/checkpoints", f"choose one of {URL[:-1]}, "),
        ("gs://openpi-assets/checkpoints/pi05", "nothing at"),
        (URL, "no path inside it"),
    ],
)
def test_what_is_no_checkpoint_is_not_downloaded(bucket, url, cause):
    bucket.objects[f"{PREFIX}../outside"] = b"?"
    with pytest.raises(SetupError, match=cause):
        find_checkpoint(url)
    assert not bucket.fetched


def test_a_proxy_is_used_and_one_that_is_down_is_not_blamed_on_credentials(bucket, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", nowhere)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", nowhere.replace("//", "//user:secret@"))
        with monkeypatch.context() as hurried, pytest.raises(SetupError, match="PROXY") as refusal:
            hurried.setattr(gcs, "LISTING_SECONDS", 0.3)
            find_checkpoint(URL)
        assert not re.search("credentials|secret", str(refusal.value))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{bucket.server_port}")
        assert files_in(find_checkpoint(URL)) == files_in(FOLDER)
