import trustme

from tests.harness.processes import free_port


def redis_with_tls(fleet):
    """The server, which has a plain port too, and its rediss:// URL."""
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(fleet.folder / "ca.pem")
    pair = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    pair.write_to_path(fleet.folder / "r.pem")
    files = ("--tls-cert-file", "r.pem", "--tls-key-file", "r.pem", "--tls-auth-clients", "no")
    server = fleet.redis("--tls-port", port, *files)
    return server, f"rediss://127.0.0.1:{port}?ssl_ca_certs={fleet.folder}/ca.pem"
