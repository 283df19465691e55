"""A certificate for one host, from an authority that exists only for one test."""

from pathlib import Path
from typing import NamedTuple

import trustme


class Certificate(NamedTuple):
    authority: Path
    cert: Path
    key: Path


def write_certificate(folder, host="127.0.0.1"):
    authority = trustme.CA()
    issued = authority.issue_cert(host)
    files = Certificate(*(folder / f"{name}.pem" for name in Certificate._fields))
    authority.cert_pem.write_to_path(files.authority)
    issued.cert_chain_pems[0].write_to_path(files.cert)
    issued.private_key_pem.write_to_path(files.key)
    return files
