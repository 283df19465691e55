"""An address with a slip in it gets a clear error before anything is dialled."""

import pytest

from batchwell._transport import remote_transport
from batchwell.wire.addresses import parse_target
from batchwell.wire.errors import InvalidInput


@pytest.mark.parametrize("scheme", ["grpc", "grpcs", "http", "https"])
@pytest.mark.parametrize("host", ["a..b", ".a", ".", "a b", "a" * 64, "<host>", "$host", "a;b"])
def test_a_malformed_host_is_named(scheme, host):
    with pytest.raises(InvalidInput, match="is not a host name"):
        parse_target(f"grpc://fine,{scheme}://{host}:1")


@pytest.mark.parametrize(
    "rest", ["xn--a", "☃.example", "999.1.1.1", "::1:80", "[::1", "a:65536", "a/\x01", ":secret@a"]
)
def test_other_slips_are_no_addresses(rest):
    with pytest.raises(InvalidInput, match="is not an address"):
        remote_transport(parse_target(f"http://{rest}")[0], None)


def test_every_form_of_host_is_kept():
    hosts = ["a_b.example.", "bücher.example", "10.0.0.1", "[::1]", "[fe80::1%eth0]"]
    for port in ("", ":", ":50051"):
        given = [f"grpc://{host}{port}" for host in hosts]
        assert parse_target(given) == [f"grpc://{host}:50051" for host in hosts]
