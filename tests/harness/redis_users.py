"""Redis users with few rights, among them the one that the manual lists."""

import re
import shlex

from tests.harness.processes import ROOT

_NAME, _PASSWORD = "batchwell", "PASSWORD"


def rules_in_the_manual():
    manual = (ROOT / "docs/service.md").read_text().replace("\\\n", "")
    return shlex.split(re.search(f"^redis-cli ACL SETUSER {_NAME} (.*)", manual, re.M)[1])


def set_user(server, *rules):
    """Replaces the user on a server or on a whole cluster, and returns its URL."""
    for node in getattr(server, "nodes", [server]):
        node.client.execute_command("ACL", "SETUSER", _NAME, "reset", *rules)
    return re.sub("//(.*@)?", f"//{_NAME}:{_PASSWORD}@", server.url)


def denials(server):
    nodes = getattr(server, "nodes", [server])
    return [entry["object"] for node in nodes for entry in node.client.acl_log()]
