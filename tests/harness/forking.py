"""Forks Batchwell's processes from one that has done their imports, which are most of a start.

Each is a real child of its caller, with the caller's descriptors, folder, environment and limits.
Scripts are forked only in a test that uses `preload`. Any other program, and any whose environment
might change an import, starts the ordinary way. So does everything in a test marked
`fresh_interpreters`, and everything outside Linux.
"""

import atexit
import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import importlib.util
import os
import pickle
import pkgutil
import re
import resource
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import yaml

_NAME = "test-template"
_SET_SUBREAPER, _GET_SUBREAPER = 36, 37
_HUGE_PAGE, _MADV_COLLAPSE = 2 << 20, 25
_READ_AFTER_IMPORTS = ("BATCHWELL_", "AWS_", "PYTEST_", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
_READ_AFTER_IMPORTS += ("GRPC_VERBOSITY", "TORCHINDUCTOR_CACHE_DIR")  # which imports set
_READ_AFTER_IMPORTS += ("GOOGLE_", "GCE_", "NO_GCE_", "BOTO_", "NO_PROXY", "GLOO_", "CUDA_VISIBLE")
_READ_AFTER_IMPORTS += ("NCCL_", "TOY_", "VAL_ROWS")
_READ_AFTER_IMPORTS += ("NUMBA_NUM_THREADS",)  # no kernel starts threads
_IMPORTED_LATE = ("batchwell._transport.grpc", "batchwell._transport.http", "httpcore", "uvloop")
_IMPORTED_LATE += ("pydantic.v1", "rich.cells")  # by FastAPI as it adds a route, and by a table
_LIMITS = (resource.RLIMIT_NOFILE, resource.RLIMIT_AS, resource.RLIMIT_FSIZE)
_COMMANDS = ("batchwell_service.cli.process",)  # children that are whole commands
_GROUP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_OrdinaryPopen = subprocess.Popen


class Order(NamedTuple):
    program: str  # a module, a script's path, or _NAME for a template with more imports
    arguments: list[str]
    import_path: list[str]
    folder: str
    variables: dict[str, str]
    descriptors: list[int]  # the numbers that those sent along are to have
    parent: int
    group: int
    blocked: set[int]
    cores: set[int]


class Template:
    """The caller's end of a process that forks on order."""

    def __init__(self, channel, variables):
        self._channel, self._variables = channel, variables
        self._owner, self._lock = os.getpid(), threading.Lock()

    def suits(self, variables):
        differing = {name for name, _ in variables.items() ^ self._variables.items()}
        paths = [
            each.get("PYTHONPATH", "").split(os.pathsep) for each in (variables, self._variables)
        ]
        return (
            os.getpid() == self._owner
            and all(name.startswith(_READ_AFTER_IMPORTS) for name in differing)
            and _releases(paths[0]) == _releases(paths[1])
        )

    @contextlib.contextmanager
    def with_imports(self, *modules):
        """Another template, forked from this one so that it has only these left to import."""
        ours, theirs = _channel()
        with theirs:
            pid = self.fork(_NAME, modules, {0: theirs.fileno(), 1: theirs.fileno(), 2: 2})
        with ours:
            yield Template(ours, self._variables)
            os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)

    def fork(self, program, arguments, descriptors, path=(), folder="", variables=None, group=-1):
        order = Order(
            program,
            arguments,
            path,
            folder,
            variables,
            list(descriptors),
            os.getpid(),
            os.getpgrp() if group == -1 else group,
            signal.pthread_sigmask(signal.SIG_BLOCK, ()),
            os.sched_getaffinity(0),
        )
        prctl, before = ctypes.CDLL(None).prctl, ctypes.c_int()
        with self._lock:
            # The template orphans the new process, and a subreaper adopts its descendants' orphans.
            prctl(_GET_SUBREAPER, ctypes.byref(before), 0, 0, 0)
            prctl(_SET_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(
                    self._channel, [pickle.dumps(tuple(order))], [*descriptors.values()]
                )
                return int(self._channel.recv(32))
            finally:
                prctl(_SET_SUBREAPER, before, 0, 0, 0)


class Popen(_OrdinaryPopen):
    template = None
    is_wanted = True
    forks_scripts = False

    def _execute_child(self, *given):
        command, _, prepare, _, kept, folder, variables, _, _, shell, *rest = given
        pipes, has_session, group = rest[:6], rest[-2], rest[-1]
        is_plain = (
            self.is_wanted and self.template and variables and not (prepare or shell or has_session)
        )
        if not is_plain or "PYTHONPATH" not in variables:
            return super()._execute_child(*given)
        words = list(map(os.fsdecode, command))
        variables = {name: os.fsdecode(value) for name, value in variables.items()}
        folder = os.path.abspath(folder or ".")
        match words[1:] if words[0] == sys.executable else None:
            case ["-P", "-m", program, *arguments] if program.startswith("batchwell_service."):
                first, settings = [], _settings() if program in _COMMANDS else {}
            case ["-P", "-m", "batchwell_service" as program, *arguments]:
                first, settings = [], _settings()
            case ["-m", "batchwell_service" as program, *arguments]:
                first, settings = [folder], _settings()
            case ["-u", program, *arguments] | [program, *arguments] if (
                self.forks_scripts and program.endswith(".py")
            ):
                first, settings = [str(Path(folder, program).parent)], _settings()
            case _:
                return super()._execute_child(*given)
        if not self.template.suits(settings | variables):
            return super()._execute_child(*given)
        standard = zip(range(3), (pipes[0], pipes[3], pipes[5]), strict=True)
        descriptors = {number: number if own == -1 else own for number, own in standard}
        descriptors |= {number: number for number in kept}
        path = first + variables["PYTHONPATH"].split(os.pathsep)
        self.pid = self.template.fork(
            program, arguments, descriptors, path, folder, variables, group
        )
        self._child_created = True
        return self._close_pipe_fds(*pipes)


def is_possible():
    """The tests of other versions have another Python run the service."""
    return sys.platform == "linux" and sys.executable.startswith(sys.prefix)


@contextlib.contextmanager
def running_template():
    from batchwell_service.base.processes import worker_environment

    ours, theirs = _channel()
    with theirs:
        variables = worker_environment()
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, "-P", __file__]
        # Not a file or a terminal, since Python would remember that of its standard output.
        process = _OrdinaryPopen(command, stdin=theirs, stdout=theirs, env=variables)
    with process, ours:
        yield Template(ours, variables)
        process.kill()  # a test's own fork may still hold the channel


def is_template(process):
    try:
        return Path(f"/proc/{process.pid}/comm").read_text().strip() == _NAME
    except OSError:
        return False


def _settings():
    """What Batchwell sets for its own children. A command does as well with it as without."""
    from batchwell_service.base.processes import worker_environment

    return dict(worker_environment().items() - os.environ.items())


def _releases(path):
    return [
        next((folder for folder in path if os.path.isdir(f"{folder}/{package}")), None)
        for package in ("batchwell", "batchwell_service")
    ]


def _channel():
    ends = socket.socketpair(type=socket.SOCK_SEQPACKET)
    for end in ends:
        end.setblocking(True)
    return ends


def _import_everything():
    import batchwell_service

    for module in pkgutil.walk_packages(batchwell_service.__path__, "batchwell_service."):
        if not module.name.endswith((".__main__", ".process")):  # these run as __main__
            importlib.import_module(module.name)
    for name in _IMPORTED_LATE:
        importlib.import_module(name)


def _prepare_commands():
    """typer would work out every command's flags again in each process."""
    import typer.main

    from batchwell_service.cli import app

    typer.main.get_command = functools.cache(typer.main.get_command)
    typer.main.get_command(app)


def _import_more(modules):
    from tests.harness.vision import import_torchvision

    for name in modules:
        importlib.import_module(name)
    if "torch" in modules and importlib.util.find_spec("torchvision"):
        import_torchvision()  # which also imports all that an optimizer would


def _load_kernels():
    """Under a lock, or after an edit every runner and every worker would compile the same code."""
    from batchwell_service.cli.figures import write_figure_set
    from batchwell_service.pipeline import Blueprint, Pipeline
    from batchwell_service.pipeline.config import read_pipelines
    from tests.harness.toy import toy_entry

    with open(__file__) as lock, tempfile.TemporaryDirectory() as folder:
        fcntl.flock(lock, fcntl.LOCK_EX)
        file = write_figure_set(Path(folder), photos=1)
        (entry,) = yaml.safe_load(file.read_text())["pipelines"].values()
        recipes = [{"type": "openpose"}, {"type": "topdown"}, {"type": "image", "size": 8}]
        entries = {recipe["type"]: entry | {"recipe": recipe} for recipe in recipes}
        entries["toy"] = toy_entry()  # the analysis of its code is cached
        file.write_text(yaml.safe_dump({"pipelines": entries}))
        for spec in read_pipelines(file, None):
            Pipeline.open(Blueprint(spec), Path(folder)).default.maker.warm_up()


def _serve(channel):
    """Returns only in a new process."""
    Path("/proc/self/comm").write_text(_NAME)
    signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS)
    while True:
        message, descriptors, _, _ = socket.recv_fds(channel, 1 << 18, 250)
        if not message:
            os._exit(0)
        if not (middle := os.fork()):
            middle = os.getpid()
            if os.fork():
                os._exit(0)
            while os.getppid() == middle:
                time.sleep(0.0005)
            return _become(Order(*pickle.loads(message)), descriptors, channel)
        os.waitpid(middle, 0)
        for descriptor in descriptors:
            os.close(descriptor)


def _become(order, descriptors, channel):
    os.setpgid(0, order.group)
    os.sched_setaffinity(0, order.cores)
    for limit in _LIMITS:
        resource.setrlimit(limit, resource.prlimit(order.parent, limit))
    Path("/proc/self/comm").write_text("python")
    channel.send(b"%d" % os.getpid())
    channel.close()
    above = max(*order.descriptors, *descriptors) + 1
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, above) for descriptor in descriptors]
    os.closerange(3, above)
    for descriptor, number in zip(moved, order.descriptors, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    return order


def _with_own_template(order, variables):
    """A command's workers must be its children, so they need a template that descends from it."""
    while not order.program.startswith("batchwell_service.") or order.program in _COMMANDS:
        ours, theirs = _channel()
        if os.fork():
            theirs.close()
            Popen.template, subprocess.Popen = Template(ours, variables), Popen
            break
        ours.close()
        for number in range(3):  # or it would keep the command's pipes open
            os.dup2(theirs.fileno(), number)
        order = _serve(theirs)
    return order


@contextlib.contextmanager
def _for_good():
    """What a template loads stays, and a search for garbage would copy its pages in each fork."""
    gc.disable()
    yield
    gc.collect()  # or each fork would run the garbage's finalizers
    gc.freeze()
    gc.enable()
    use_huge_pages()


def use_huge_pages():
    """For this process's heap as it is now, which halves the time that a fork and its end take."""
    with contextlib.suppress(FileNotFoundError):
        madvise, areas = ctypes.CDLL(None).madvise, Path("/proc/self/maps").read_text()
        for area in re.findall(r"(?m)^(\w+)-(\w+) rw-p \w+ 00:00 0 +(?:\[heap])?$", areas):
            start, end = (int(address, 16) for address in area)
            for page in range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE):
                madvise(ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)


def _run(program):
    """Ends as Python does, but frees no module, which would copy every page of the template."""
    status = 0
    try:
        if program.endswith(".py"):
            sys.stdout.reconfigure(write_through=True, line_buffering=True)
            runpy.run_path(program, run_name="__main__")
        else:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
    except SystemExit as end:
        status = end.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except Exception:
        sys.excepthook(*sys.exc_info())
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


def main():
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # as the command does before its imports
    variables = dict(os.environ)  # imports add to them
    with _for_good():
        _import_everything()
        _prepare_commands()
        _load_kernels()
    while (order := _serve(socket.socket(fileno=os.dup(0)))).program == _NAME:
        with _for_good():
            _import_more(order.arguments)
    order = _with_own_template(order, variables)
    os.chdir(order.folder)
    os.environ.clear()
    os.environ.update(order.variables)
    own = sys.path[next(n for n, path in enumerate(sys.path) if path.endswith(".zip")) :]
    sys.path[:] = dict.fromkeys([*order.import_path, *own])
    sys.path_importer_cache.clear()
    sys.argv[1:] = order.arguments
    sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    sys.modules["numpy.random"].seed()
    signal.pthread_sigmask(signal.SIG_SETMASK, order.blocked)
    _run(order.program)


if __name__ == "__main__":
    main()
