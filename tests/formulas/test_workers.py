"""Formulas among threads, forks, worker processes and a notebook that reloads its modules."""

import concurrent.futures

import pytest
import torch

import torchops
from tests.support.processes import compiler, python


@pytest.mark.filterwarnings("ignore:.*runs as the plain function")
def test_threads_share_one_trace_and_one_compilation(tmp_path, monkeypatch):
    log = tmp_path / "log"
    monkeypatch.setenv("CXX", compiler(tmp_path / "c++", f"echo >> {log}; sleep 1; exit 1"))
    monkeypatch.setattr("torchops._elementwise.formula._warned", set())
    op, x = torchops.elementwise(lambda x: x * 0.1234), torch.ones(3, requires_grad=True)
    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        for result in threads.map(op, [x] * 16):
            torch.testing.assert_close(result, x * 0.1234)
    assert op._traces == 1
    assert len(log.read_text()) == 2  # the forward and the backward


FORK = """
import os, signal, sys, threading, torch, torchops
from torchops._elementwise import trace
from torchops._kernels import host

def pause(owner, name):
    '''Holds the first thread that calls it, for a second after the fork is asked for.'''
    function = getattr(owner, name)
    def paused(*args):
        setattr(owner, name, function)
        reached.set()
        threading.Event().wait(1)
        return function(*args)
    setattr(owner, name, paused)

reached = threading.Event()
pause(*{"tracing": (trace, "_checked"), "compiling": (host, "_compiler")}[sys.argv[1]])
op, x = torchops.elementwise(lambda x: x * 5.0), torch.ones(2)
thread = threading.Thread(target=op, args=(x,))
thread.start()
reached.wait()
if not (child := os.fork()):
    signal.alarm(300)
    os._exit(op(x).tolist() != [5, 5])
print(os.waitpid(child, 0)[1])
"""


@pytest.mark.parametrize("stage", ["tracing", "compiling"])
def test_a_fork_while_another_thread_is_at_work(stage):
    result = python("-c", FORK, stage)
    assert result.stdout == "0\n", result.stderr


MAIN = """
import io, pickle, joblib, torch, torchops

GAIN = 5.0

@torchops.elementwise(name="main::scale")
def scale(x, times=1):
    return scale(x, times - 1) if times > 1 else x * GAIN

def work(module):
    y = module(torch.ones(2))
    return y.tolist(), scale(y, 2).tolist(), len(torchops.explain(scale, y))

module = torchops.nn.Elementwise(scale)
print(*joblib.Parallel(2)([joblib.delayed(work)(module)]))
print(all(pickle.loads(pickle.dumps(scale, protocol)) is scale for protocol in (2, 4, 5)))
"""


@pytest.mark.slow
def test_a_formula_of_the_main_script_reaches_a_worker():
    result = python("-c", MAIN)
    assert result.stdout == "([5.0, 5.0], [25.0, 25.0], 1)\nTrue\n", result.stderr


NOTEBOOK = """
import os, pathlib, sys
from IPython import InteractiveShell

SOURCE = '''
import torchops
@torchops.elementwise
def f(x): return x * GAIN
g = torchops.elementwise(lambda x: x * GAIN)
'''

def write(gain, age):
    path = pathlib.Path(sys.argv[1], "edited.py")
    path.write_text(SOURCE.replace("GAIN", str(gain)))
    os.utime(path, (age, age))

sys.path.insert(0, sys.argv[1])
write(2.0, 1e9)
run = InteractiveShell.instance().run_cell
run("%load_ext autoreload")
run("%autoreload 2")
run("import torch, torchops; from edited import f, g; layer = torchops.nn.Elementwise(g)")
for _ in range(2):
    run("print(f(torch.ones(1)).item(), layer(torch.ones(1)).item())")
    write(5.0, 2e9)
"""


def test_autoreload_reaches_a_formula_that_is_in_use(tmp_path):
    pytest.importorskip("IPython")
    result = python("-c", NOTEBOOK, str(tmp_path), IPYTHONDIR=str(tmp_path))
    assert result.stdout == "2.0 2.0\n5.0 5.0\n", result.stderr
