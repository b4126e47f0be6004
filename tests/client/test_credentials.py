"""A client and a server that disagree on TLS."""

import pytest
import trustme

from pi0_client import Credentials, PolicyClient, ServerUnavailable
from pi0_client.commands import ctl
from tests.server.access.test_access import access_for


def test_each_side_of_the_mistake_is_told_its_likely_cause(serve, policy, server, tmp_path, capsys):
    leaf, files = trustme.CA().issue_cert("localhost"), (tmp_path / "cert", tmp_path / "key")
    leaf.cert_chain_pems[0].write_to_path(files[0])
    leaf.private_key_pem.write_to_path(files[1])
    with serve(policy, access=access_for(tls_cert=files[0], tls_key=files[1])) as secure:
        with PolicyClient(secure.address, timeout=1) as client:
            with pytest.raises(ServerUnavailable, match="If the server uses TLS"):
                client.describe()
        assert ctl.main(["robots", secure.address]) == 1
        assert "If the server uses TLS" in capsys.readouterr().err
    with PolicyClient(server.address, credentials=Credentials(tls=True), timeout=1) as client:
        with pytest.raises(ServerUnavailable, match="may not use TLS"):
            client.describe()
    with PolicyClient(secure.address, timeout=0.3) as client:  # nothing listens there now
        with pytest.raises(ServerUnavailable) as raised:
            client.describe()
        assert "TLS" not in str(raised.value)
