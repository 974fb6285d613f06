"""What goes and what stays, patches, and the checks on the result."""

import codecs
import shutil

import pytest
from support.workshop import UPSTREAM, snapshot, write

DROPPED = [
    "__init__.py",
    "layers/gla.py",
    "models/gla.py",
    "ops/gla/backends/triton_ascend.py",
    "ops/gla/backends/triton_ascend/chunk.py",
    "ops/utils/triton_ascend/__init__.py",
    "modules/rotary/triton_ascend.py",
    "utils/ascend_ub_manager.py",
    "ops/kda/backends/tilelang/chunk.py",
    "ops/rwkv6/backends/tilelang.py",
    "ops/generalized_delta_rule/dplr/backends/tilelang/chunk.py",
    "ops/hc/tilelang.py",
    "ops/utils/sinkhorn/tilelang.py",
    "ops/gated_delta_rule/backends/flash_qla.py",
    "ops/kda/backends/flash_kda.py",
]
KEPT = [
    "ops/unheard_of/chunk.py",
    "ops/unheard_of/settings.json",
    "modules/new.py",
    "utils/new.py",
    "ops/common/backends/tilelang.py",
    "ops/attn/backends/tilelang/parallel.py",
    "ops/hc/gluon.py",
]
PATCH = """\
--- a/ops/gla/chunk.py
+++ b/ops/gla/chunk.py
@@ -3,3 +3,3 @@

 def chunk_gla(q, scale=None):
-    return q * SCALE
+    return q * SCALE + 1
"""


def test_each_path_goes_or_stays(shop):
    ours = snapshot(shop.package)
    files = {f"fla/{path}": f"__version__ = '9.0.0'  # {path}\n" for path in DROPPED + KEPT}
    summary = shop.run("sync", "--source", shop.checkout(files)).stdout
    tree = snapshot(shop.package)
    assert tree.items() >= ours.items()
    assert [path for path in DROPPED + KEPT if path in tree.keys() - ours.keys()] == KEPT
    assert "NPU only, 5 files" in summary and "`ops/hc/tilelang.py`" in summary


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"ops/gla/backends/cute.py": ""}, "ops/gla/backends/cute"),
        ({"ops/gla/backends/tilelang/__init__.py": ""}, "ops/gla/backends/tilelang"),
        ({"modules/cute.py": "from fla.backends import register\n"}, "modules/cute"),
        ({"ops/a/__init__.py": "if CuteBackend.is_available():\n    from . import b\n", "ops/a/b.py": ""}, "ops/a/b"),
    ],
)
def test_a_backend_that_no_rule_names_stops_the_sync(synced, files, name):
    source = synced.checkout({f"fla/{path}": text for path, text in files.items()})
    synced.refuses("sync", "--source", source, saying=rf"no \[\[rule\]\].*  {name}\n")


def test_layer_utilities_move_only_when_something_imports_them(shop):
    helpers = {"fla/layers/utils.py": "from ..utils import SCALE\nfrom fla.ops.gla import chunk_gla\npad = 1\n"}
    shop.run("sync", "--source", shop.checkout(helpers))
    assert not (shop.package / "utils/layers.py").exists()

    user = {"fla/ops/former.py": "from fla.layers.utils import pad\nfrom fla.layers import utils\n"}
    wheel = shop.release("9.1.0", user)
    shop.refuses("sync", "--source", wheel, saying="cannot download flash-linear-attention==9.1.0")
    shop.release("9.1.0", distribution="flash_linear_attention", base=helpers)
    shop.run("sync", "--source", "9.1.0", "--update-pin")
    tree = snapshot(shop.package)
    assert tree["utils/layers.py"] == b"from . import SCALE\nfrom ..ops.gla import chunk_gla\npad = 1\n"
    assert tree["ops/former.py"] == b"from ..utils.layers import pad\nfrom ..utils import layers as utils\n"
    assert "companion-sha256" in (shop.root / "upstream.toml").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("from fla.models import GLA", "x.py:2: imports fla.models.GLA, which upstream.toml neither takes"),
        ("from fla.layers import Double", "x.py:2: imports fla.layers.Double"),
        ("from fla import double", "x.py:2: imports fla.double"),
        ("from .... import x", "x.py:2: imports from above the package"),
        ("import torch; torch.npu.synchronize()", "x.py:2: NPU code remains: npu"),
        ("from fla.ops.gla.triton_ascend import fast; y = fast()", "x.py:2: fast is no longer defined"),
        ("from fla.utils import limit_of_npu; y = limit_of_npu", "x.py:2: limit_of_npu is no longer defined"),
        ("from fla.ops.gla.backends import Fast", "x.py:2: imports fla.ops.gla.backends.Fast, which is not in"),
        ("from fla.utils import IS_NPU_OR_AMD; y = IS_NPU_OR_AMD", "x.py:2: IS_NPU_OR_AMD is no longer defined"),
    ],
)
def test_what_cannot_be_vendored_is_named_with_its_line(synced, text, message):
    files = {
        "fla/ops/x.py": f"\n{text}\n",
        "fla/ops/gla/backends/__init__.py": "from .flash_qla import Fast\n",
        "fla/ops/gla/backends/flash_qla.py": "Fast = 1\n",
    }
    synced.refuses("sync", "--source", synced.checkout(files), saying=message)


def test_upstreams_broken_imports_are_reported_until_they_are_listed(shop):
    source = shop.checkout({"fla/ops/x.py": "from fla.utils import missing\n"})
    assert "new broken import in upstream: `ops/x.py` imports `fla.utils.missing`" in (
        shop.run("sync", "--source", source).stdout
    )
    shop.edit("upstream.toml", r"\Z", '[[broken-import]]\nfile = "ops/x.py"\nname = "fla.utils.missing"\nreason = "a"')
    assert "broken" not in shop.run("sync", "--source", source).stdout
    assert "no longer has the broken import" in shop.run("sync").stdout


@pytest.mark.parametrize("prefix", ["", "fla/", "torch-ext/fla/"])
def test_a_patch_is_applied_on_every_sync(shop, prefix):
    write(shop.root, {"patches/001-plus.patch": PATCH.replace("/ops/", f"/{prefix}ops/").replace("\n", "\r\n")})
    assert "001-plus.patch" in shop.run("sync").stdout
    shop.run("sync")
    assert (shop.package / "ops/gla/chunk.py").read_text().endswith("return q * SCALE + 1\n")


def test_a_patch_that_upstream_absorbed_or_broke(synced):
    write(synced.root, {"patches/001-plus.patch": PATCH})
    chunk = "fla/ops/gla/chunk.py"
    absorbed = synced.checkout({chunk: UPSTREAM[chunk].replace("q * SCALE", "q * SCALE + 1")})
    assert "absorbed the patch `001-plus.patch`" in synced.run("sync", "--source", absorbed).stdout
    moved = synced.checkout({chunk: UPSTREAM[chunk].replace("q * SCALE", "SCALE * q")})
    synced.refuses("sync", "--source", moved, saying="001-plus.patch no longer applies")


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        (PATCH.replace("return q * SCALE + 1", "import fla.utils"), "chunk.py:5: imports fla by its absolute name"),
        (PATCH.replace("return q * SCALE + 1", "from .gone import x"), "chunk.py:5: imports fla.ops.gla.gone.x"),
        ("--- /dev/null\n+++ b/layers.py\n@@ -0,0 +1 @@\n+x = 1\n", "would overwrite our own layers.py"),
        ("--- /dev/null\n+++ b/../outside.py\n@@ -0,0 +1 @@\n+x = 1\n", "001.patch no longer applies"),
        (PATCH.replace("q * SCALE + 1", "load('fla.utils')"), "chunk.py:5: names a module of fla in a string"),
        ("not a patch\n", "001.patch no longer applies"),
    ],
)
def test_patched_code_is_verified_too(synced, patch, message):
    write(synced.root, {"patches/001.patch": patch})
    synced.refuses("sync", saying=message)


def test_windows_files_and_accents_give_the_same_tree(shop):
    files = UPSTREAM | {"fla/ops/x.py": "é = 'naïve 線形'; from fla.utils import SCALE  # ça\n"}
    shop.run("sync", "--source", shop.checkout(files))
    expected = snapshot(shop.package)
    assert expected["ops/x.py"].decode() == "é = 'naïve 線形'; from ..utils import SCALE  # ça\n"

    def windows(text):
        return codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()

    write(shop.root, {"upstream.toml": windows("# réglé\n" + (shop.root / "upstream.toml").read_text())})
    shutil.rmtree(shop.package / "ops")
    shop.run("sync", "--source", shop.checkout({path: windows(text) for path, text in files.items()}))
    assert snapshot(shop.package) == expected


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"\[pin\]", "[pin", "upstream.toml is not valid TOML"),
        ('version = "9.0.0"', "version = 9.0", "`pin.version` should be a valid string, got 9.0"),
        ('version = "9.0.0"', 'version = "--pre"', "`pin.version` should be a version"),
        ("sha256 = .*", "", "`pin` should have `sha256` or `git`"),
        ('action = "drop"', 'action = "skip"', "`rule` no. 1 `action` should be 'keep' or 'drop', got 'skip'"),
        ('reason = "NPU only"', 'reason = " "', "`reason` should be a string that is not blank"),
        ("paths =", "path =", "`path` is an unknown key"),
        ('to = "utils/layers.py"', 'to = "../layers.py"', "`to` should be a path"),
    ],
)
def test_malformed_rules(shop, pattern, replacement, message):
    shop.edit("upstream.toml", pattern, replacement)
    shop.refuses("sync", saying=message)
