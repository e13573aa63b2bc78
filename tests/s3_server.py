"""SeaweedFS's S3 server on loopback, with made-up keys and no telemetry."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

BUCKET = "s3://runs"
_SERVICES = ("master", "volume", "filer", "s3")
_FIRST_WRITE = """
import s3fs
files = s3fs.S3FileSystem()
files.makedirs("runs", exist_ok=True)
files.pipe_file("runs/ready", bytes(1 << 16))
"""


class Server:
    def __init__(self, folder):
        with contextlib.ExitStack() as stack:
            sockets = [
                stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)
            ]
            ports = [each.getsockname()[1] for each in sockets]
        keys = {"accessKey": "made-up", "secretKey": "also-made-up"}
        identity = {"name": "tests", "credentials": [keys], "actions": ["Admin"]}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
        self._command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        self._command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256"]
        self._command += ["-volume.max=30", "-volume.minFreeSpace=0", "-volume.preStopSeconds=0"]
        self._command += ["-s3", f"-s3.config={folder / 'keys.json'}", "-s3.port.iceberg=0"]
        for name, port, grpc in zip(_SERVICES, ports[:4], ports[4:], strict=True):
            self._command += [f"-{name}.port={port}", f"-{name}.port.grpc={grpc}"]
        self._folder, self._port = folder, ports[3]
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
            "AWS_ACCESS_KEY_ID": keys["accessKey"],
            "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        """Returns once it takes writes."""
        environment, deadline = os.environ | self.environment, time.monotonic() + 180
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, cwd=self._folder, env=environment
            )
        write = [sys.executable, "-c", _FIRST_WRITE]
        while not self._listens() or subprocess.run(write, env=environment).returncode:
            assert self._process.poll() is None, (self._folder / "log").read_text()
            assert time.monotonic() < deadline, "The S3 server did not start."
            time.sleep(0.5)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def kill(self):
        self._process.kill()
        self._process.wait()


@contextlib.contextmanager
def running(folder):
    server = Server(folder)
    try:
        server.start()
        yield server
    finally:
        server.kill()
