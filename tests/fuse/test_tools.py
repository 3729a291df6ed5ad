"""`fuse` beside tools that wrap, copy or edit a module, and what its report says."""

import copy
import inspect
import textwrap

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from torch import nn

import torchops
from tests.support import architectures
from tests.support.architectures import SWIGLU, assert_same_step, build, fused, step
from tests.support.processes import python
from tests.support.small_modules import launched, with_linears

pytestmark = pytest.mark.usefixtures("every_site_runs")


def test_a_model_that_is_loaded_with_a_device_map(device, tmp_path):
    stock = build("llama", device, torch.float32).eval()
    stock.save_pretrained(tmp_path)
    here = 0 if device == "cuda" else "cpu"
    places = dict.fromkeys(("embed_tokens", "layers.0", "norm", "rotary_emb"), here) | {
        "layers.1": "disk"
    }
    model = transformers.AutoModel.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path
    )
    given = architectures.inputs("llama", stock)
    add_hook_to_module(model.layers[0].mlp, AlignDevicesHook(here))
    assert "forward" in vars(model.layers[1].mlp)

    def launches():
        with torch.no_grad():
            torch.testing.assert_close(model.layers[0].mlp(x), stock.layers[0].mlp(x))
            return launched(model.layers[0].mlp, x)

    x = stock.embed_tokens(given["input_ids"])
    torchops.fuse(model)
    torch.testing.assert_close(model(**given)[0], stock(**given)[0])
    found = architectures.launches(model, **given)
    # In some releases the hook of an offloaded norm asks for its class, so fuse leaves those two.
    assert found.pop("rms_norm") in (3, 5)
    assert found == {SWIGLU: 2, "rotary": 4}
    assert launches() == [SWIGLU]
    torchops.unfuse(model)
    assert not launches()
    remove_hook_from_module(model.layers[0], recurse=True)
    torchops.fuse(model)
    assert launches() == [SWIGLU]


@pytest.mark.parametrize("prepare", [lambda model: model, copy.deepcopy], ids=["fused", "copy"])
def test_a_replica_runs_its_own_layers_and_is_not_surveyed_anew(prepare, monkeypatch):
    model, x = prepare(fused("llama")).layers[0].mlp, torch.randn(3, 16, dtype=torch.float64)
    model._replicate_for_data_parallel()(x)
    monkeypatch.setattr("torchops._fuse.classes.twin_of", None)
    replica = model._replicate_for_data_parallel()
    replica.down_proj = nn.Identity()
    assert launched(replica, x) == [SWIGLU]
    assert replica(x).shape == (3, architectures.HIDDEN)


@pytest.mark.gpu
def test_data_parallel():
    model, stock = fused("timm-swiglu", "cuda"), build("timm-swiglu", "cuda")
    found = step("timm-swiglu", model, nn.DataParallel(model, device_ids=[0, 0]))
    assert_same_step(found, step("timm-swiglu", stock))


@pytest.mark.slow
def test_autoreload(tmp_path):
    source = """
        import torch.nn.functional as F
        from torch import nn

        def activate(x):
            return F.silu(x)

        class Block(nn.Module):
            def forward(self, x):
                return activate(x.cos()) * x.sin()
    """
    (tmp_path / "blocks.py").write_text(textwrap.dedent(source))
    session = f"""
        import os, pathlib, sys
        from IPython import InteractiveShell

        sys.path.insert(0, {str(tmp_path)!r})
        shell, file = InteractiveShell.instance(), pathlib.Path({str(tmp_path)!r}, "blocks.py")

        def run(cell):
            shell.run_cell(cell, store_history=True).raise_error()

        run("%load_ext autoreload\\n%autoreload 2")
        run("import torch, torchops, blocks; model, x = blocks.Block(), torch.randn(4)")
        run("report = torchops.fuse(model); y = model(x)")
        for old, new, value in (
            ("x.sin()", "x.sinh()", "blocks.F.silu(x.cos()) * x.sinh()"),
            ("silu", "gelu", "blocks.F.gelu(x.cos()) * x.sinh()"),
            ("\\nclass", "\\nSCALE = 2\\nclass", "blocks.F.gelu(x.cos()) * x.sinh()"),
        ):
            later = file.stat().st_mtime + 10
            file.write_text(file.read_text().replace(old, new))
            os.utime(file, (later, later))
            run(f"torch.testing.assert_close(model(x), {{value}})")
            run("assert len(torchops.explain(model, x)) == 1")
    """
    done = python("-c", textwrap.dedent(session), IPYTHONDIR=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr


def mlp(self, x):
    if x.dim() == 1:
        return F.relu(self.a(x) + x)
    return self.c(self.act(self.a(x)) * self.b(x))


def rows(report):
    return [line.split("  ")[-1].strip() for line in str(report).splitlines()[1:]]


def test_the_report_has_lines_and_tells_what_ran():
    _, model, report = with_linears(mlp, act=nn.SiLU(), c=nn.Linear(8, 8))
    first = inspect.getsourcelines(mlp)[1]
    places = sorted((site.file, site.line - first) for site in report.fused)
    assert places == [(__file__, 2), (__file__, 3)]
    assert rows(report) == ["fused", "fused", "2 fused, 0 skipped"]
    with model.act.register_forward_hook(lambda *_: None):
        model(torch.randn(3, 8))
    assert rows(report) == [
        "not reached",
        "skipped: one of its layers has a hook",
        "0 ran, 1 not reached, 1 skipped",
    ]
    model(torch.randn(3, 8))
    assert sorted(rows(report)) == ["1 ran, 1 not reached, 0 skipped", "not reached", "ran"]
    model.act.register_forward_hook(lambda *_: None)
    model(torch.randn(3, 8))
    assert "ran, but was last skipped: one of its layers has a hook" in rows(report)


def test_the_report_groups_like_rows():
    report = torchops.fuse(build("gpt2"))
    assert ["h.*.mlp", "2", "gelu_tanh"] in [row.split()[:3] for row in str(report).splitlines()]


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("is_fused_first", [False, True])
def test_the_report_knows_that_loras_dropout_prevents_recomputing(dropout, is_fused_first):
    _, model, report = with_linears(mlp, recompute=True, act=nn.SiLU(), c=nn.Linear(8, 8))
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["c"], lora_dropout=dropout), model)
    if is_fused_first:
        model(torch.randn(3, 8, requires_grad=True))
    else:
        report = torchops.fuse(model, recompute=True)
    (site,) = (site for site in report.sites if "recomputed" in site.pattern)
    assert (site in report.fused) == (not dropout)


def test_recompute_returns_once_a_hook_on_the_linear_is_gone():
    _, model, _ = with_linears(mlp, act=nn.SiLU(), c=nn.Linear(8, 8))
    with model.c.register_forward_hook(lambda *_: None):
        report = torchops.fuse(model, recompute=True)
        model(torch.randn(3, 8))
    assert "hook" in report.skipped[0].reason
    model(torch.randn(3, 8))
    assert not report.skipped
