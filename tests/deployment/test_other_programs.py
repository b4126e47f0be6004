"""The protocol, as programs that are not ours see it."""

import base64
import json
import re

import numpy as np

from pi0_client import Controller, Credentials, PolicyClient
from pi0_server.access.access import Access
from pi0_server.access.tokens import Tokens
from testkit.waiting import wait_until
from tests.deployment.tools import ROOT, free_port, is_listening, nginx_flags, run, running

TOKEN = "0123456789abcdef"


def test_the_proto_passes_buf_lint(tmp_path):
    assert run("buf", "lint", cwd=ROOT, env={"HOME": str(tmp_path)}) == ""


def test_grpcurl_gets_a_chunk_by_reflection(server, case):
    frames = [
        {
            "camera": key,
            "raw": {
                "height": 224,
                "width": 224,
                "rgb": base64.b64encode(pixels.tobytes()).decode(),
            },
        }
        for key, pixels in case.images.items()
    ]
    noise = {"rows": 50, "columns": 32, "values": case.noise.ravel().tolist()}
    request = {
        "frames": frames,
        "state": case.state.tolist(),
        "prompt": case.prompt,
        "noise": noise,
    }
    method = "pi0.v1.PolicyService/Infer"
    reply = run(
        "grpcurl", "-plaintext", "-d", "@", server.address, method, input=json.dumps(request)
    )
    assert case.error(np.reshape(json.loads(reply)["chunk"]["actions"]["values"], (50, 14))) < 1e-4


def test_streams_pass_through_the_documented_nginx_proxy(serve, policy, case, tmp_path):
    (tmp_path / "tokens").write_text(TOKEN)
    port, credentials = free_port(), Credentials(token=TOKEN)
    block = re.search(
        r"```nginx\n(.*?)```", (ROOT / "docs/deployment.md").read_text("utf-8"), re.S
    )[1]
    with serve(policy, access=Access(Tokens(tmp_path / "tokens"))) as server:
        block = block.replace("listen 50051", f"listen 127.0.0.1:{port}").replace(
            "gpu-a:50051", server.address
        )
        with running("nginx", *nginx_flags(block, tmp_path), folder=tmp_path):
            wait_until(lambda: is_listening(port))
            with PolicyClient(f"127.0.0.1:{port}", credentials=credentials) as client:
                for _ in range(4):  # past nginx's default limit on a request's body
                    assert (
                        case.error(client.infer(**case.observation, noise=case.noise).actions)
                        < 1e-4
                    )
            with Controller(
                f"127.0.0.1:{port}", credentials=credentials, stop_and_wait=True, replan_after=2
            ) as robot:
                while robot.statistics.chunks < 4:
                    if robot.step(**case.observation) is None:
                        robot.wait()
                assert robot.statistics.moves == 0
