"""Tokens and certificates for a server on loopback, under the names that the docs use."""

import secrets

import trustme

SERVER_SETTINGS = {"token_file": "tokens", "tls_cert": "tls.crt", "tls_key": "tls.key"}


def write_keys(folder):
    """Return the server's settings for them, and the fields of a robot's `Credentials`."""
    authority, token = trustme.CA(), secrets.token_hex(20)
    server = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.crt")
    server.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    server.private_key_pem.write_to_path(folder / "tls.key")
    (folder / "token").write_text(token)
    (folder / "tokens").write_text(f"left-arm: {token}\n")
    (folder / "operator-tokens").write_text(secrets.token_hex(20))
    settings = {name: str(folder / file) for name, file in SERVER_SETTINGS.items()}
    return settings, {"token_file": str(folder / "token"), "ca": str(folder / "ca.crt")}
