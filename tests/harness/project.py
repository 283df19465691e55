"""A user's project, for the tests of their code."""

import os
import sys
import textwrap

from tests.harness.toy import write_pipelines


class Project:
    """A user's folder, with a module `mine` and a pipeline "it"."""

    def __init__(self, folder):
        self.folder, self._edits = folder, 0
        self._older = dict(sys.modules)

    def write(self, name, code):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(code))
        self._edits += 1  # Python tells a .pyc from its source by whole seconds
        os.utime(path, (self._edits, self._edits))
        self.forget()

    def dataset(self, body, length=8, more=""):
        """`mine:Data`, whose __getitem__(self, index) has this body."""
        self.write(
            "mine.py",
            "import random\nimport numpy as np\nimport batchwell\n"
            f"class Data:\n  def __len__(self): return {length}\n  def __getitem__(self, index):\n"
            f"{textwrap.indent(textwrap.dedent(body), '    ')}\n{textwrap.dedent(more)}",
        )

    def file(self, source=(), **entry):
        source = {"type": "python", "factory": "mine:Data", **dict(source)}
        return write_pipelines(self.folder, it={"source": source, **entry})

    def forget(self):
        """As a restart would."""
        for name, module in list(sys.modules.items()):
            if module is self._older.get(name):
                continue
            if str(vars(module).get("__file__")).startswith(str(self.folder)):
                del sys.modules[name]
